"""Detections as `predictions.json` holds them, and back."""

from collections.abc import Sequence
from typing import Any

import torch
from detectron2.structures import Boxes, Instances
from pycocotools import mask as mask_util

from ..data.dataset import Record
from ..data.masks import encode
from .fields import Column, Patch, patches_of


def to_rows(found: Instances) -> list[list[Any]]:
    """[name, score, x, y, width, height] of each detection, rounded as the file has them."""
    columns = (found.pred_names, found.scores.tolist(), found.pred_boxes.tensor.tolist())
    return [
        [name, round(score, 8), *(round(value, 2) for value in (x0, y0, x1 - x0, y1 - y0))]
        for name, score, (x0, y0, x1, y1) in zip(*columns)
    ]


def describe(shown: Instances, class_ids: Sequence[int | str]) -> Record:
    """An image's size and detections."""
    height, width = shown.image_size
    detections = [
        {"category_id": class_ids[label], "name": name, "score": score, "bbox": box}
        for label, (name, score, *box) in zip(shown.pred_classes.tolist(), to_rows(shown))
    ]
    for detection, patch in zip(detections, patches_of(shown)):
        code = encode(patch.mask(shown.image_size))
        detection["segmentation"] = code | {"counts": code["counts"].decode()}
    return {"width": width, "height": height, "detections": detections}


def to_instances(entry: Record, classes: Sequence[str]) -> Instances:
    """What `describe` was given, to the precision that it keeps."""
    detections, height, width = entry["detections"], entry["height"], entry["width"]
    boxes = torch.tensor([d["bbox"] for d in detections]).view(-1, 4)
    shown = Instances(
        (height, width),
        pred_boxes=Boxes(torch.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])),
        scores=torch.tensor([d["score"] for d in detections]),
        pred_classes=torch.tensor([classes.index(d["name"]) for d in detections], dtype=torch.long),
    )
    if detections and "segmentation" in detections[0]:
        masks = (mask_util.decode(d["segmentation"]).astype(bool, order="C") for d in detections)
        shown.pred_patches = Column(Patch.of(mask, (0, 0, width, height)) for mask in masks)
    return shown
