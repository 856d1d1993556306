"""Pictures of detections. Pillow draws them: Detectron2's Visualizer takes longer than a model."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import torch
from detectron2.structures import Boxes, Instances
from PIL import Image, ImageDraw
from torchvision.ops import nms

from ..data.dataset import Dataset
from ..data.mapper import read_image
from ..evaluation import Detections
from .fields import patches_of
from .labels import colour, draw_labels

# A benchmark's small images are enlarged to this long side, so that labels stay legible.
MIN_PICTURE_SIDE = 480
# Boxes that overlap this much look like one, which gets only its best label.
SAME_BOX_IOU = 0.8
MASK_OPACITY = 110
JPEG_QUALITY = 90


def draw_instances(image: np.ndarray, instances: Instances, classes: Sequence[str]) -> Image.Image:
    """An RGB image with named boxes, and masks if there are any.

    Labels keep clear of the boxes and of each other. If one finds no place, a legend appears.
    """
    # The best come last, and so lie on top.
    shown = instances[nms(instances.pred_boxes.tensor, instances.scores, SAME_BOX_IOU).flip(0)]
    boxes, labels = shown.pred_boxes.tensor.round().int().tolist(), shown.pred_classes.tolist()
    picture = Image.fromarray(image)
    for patch, label in zip(patches_of(shown), labels):
        opacity = Image.fromarray(patch.pixels() * np.uint8(MASK_OPACITY))
        picture.paste(colour(label), (patch.columns.start, patch.rows.start), opacity)
    canvas, side = ImageDraw.Draw(picture), math.sqrt(picture.width * picture.height)
    for box, label in zip(boxes, labels):
        canvas.rectangle(box, outline=colour(label), width=max(2, round(side / 400)))
    size, scores = max(11, round(side / 70)), shown.scores.tolist()
    draw_labels(picture, boxes[::-1], labels[::-1], scores[::-1], classes, size)
    return picture


def draw_detections(
    dataset: Dataset, detections: Detections, images: Iterable[int], folder: Path, min_score: float
) -> None:
    """Write one JPEG with named boxes for each index into `dataset.records`."""
    folder.mkdir(parents=True, exist_ok=True)
    for index in images:
        record = dataset.records[index]
        image = Image.fromarray(read_image(record))
        scale = max(1.0, MIN_PICTURE_SIDE / max(image.size))
        image = image.resize((round(image.width * scale), round(image.height * scale)))
        shown = (detections.images == index) & (detections.scores >= min_score)
        instances = Instances(
            image.size[::-1],
            pred_boxes=Boxes(torch.tensor(detections.boxes[shown] * scale)),
            scores=torch.tensor(detections.scores[shown], dtype=torch.float32),
            pred_classes=torch.tensor(detections.classes[shown]),
        )
        picture = draw_instances(np.asarray(image), instances, dataset.classes)
        picture.save(folder / f"{Path(record['file_name']).stem}.jpg", quality=JPEG_QUALITY)
