"""Labels for the objects that the shots' images show beside the shots.

A user who marks ten apples leaves sixty unmarked. Left so, they teach that apples are background.
"""

import logging
from dataclasses import replace

import torch
from detectron2.config import CfgNode
from detectron2.modeling import build_model
from detectron2.structures import Instances, pairwise_ioa, pairwise_iou

from dape_d2.data.dataset import Dataset, Record, make_annotation
from dape_d2.data.loader import NEGATIVE
from dape_d2.data.mapper import Mapper, ground_truth
from dape_d2.predict.tiling import Tiling
from dape_d2.utils.progress import track

from .mosaics import is_tiled

# A detection is an object that has a box already if they overlap this much, or if they are of one
# class and this much of either lies in the other.
SAME_IOU, SAME_INSIDE = 0.4, 0.6

logger = logging.getLogger(__name__)


@torch.no_grad()
def with_self_labels(shots: Dataset, cfg: CfgNode, min_score: float) -> Dataset:
    """Add what the saved model of `cfg` finds. Like copies, those boxes have a "source"."""
    model, mapper = build_model(cfg).eval(), Mapper.from_config(cfg, is_train=False)
    tiling, records = Tiling.for_training(cfg), list[Record]()
    for record in track(shots.records, "Unlabelled objects"):
        boxes = record["annotations"]
        if not (record.get(NEGATIVE) or is_tiled(record, tiling)):
            found = model.detect([mapper(record)])[0].to("cpu")
            found = new_objects(found[found.scores >= min_score], ground_truth(record))
            boxes = boxes + [
                make_annotation(box, label, source=record["image_id"])
                for box, label in zip(found.pred_boxes.tensor.tolist(), found.pred_classes.tolist())
            ]
        records.append(record | {"annotations": boxes})
    result = replace(shots, records=records)
    added = sum(result.counts().values()) - sum(shots.counts().values())
    logger.info("Unlabelled objects found in these images, to learn from too: %d", added)
    return result


def new_objects(found: Instances, truth: Instances) -> Instances:
    """The sorted detections that repeat neither a label nor a better detection."""
    boxes = found.pred_boxes.cat([truth.gt_boxes, found.pred_boxes])
    classes = torch.cat([truth.gt_classes, found.pred_classes])
    inside = pairwise_ioa(boxes, boxes)
    nested = (torch.maximum(inside, inside.T) > SAME_INSIDE) & (classes[:, None] == classes)
    repeats = (nested | (pairwise_iou(boxes, boxes) > SAME_IOU)).triu(1).any(0)
    return found[~repeats[len(truth) :]]
