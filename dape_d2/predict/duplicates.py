"""One detection an object, also where several classes claim it."""

from collections.abc import Sequence

import torch
from detectron2.config import CfgNode
from detectron2.structures import Instances
from torch import Tensor
from torchvision.ops import box_iou

# The overlaps of this many detections with all others are held at a time.
BLOCK = 1024


def rival_classes(cfg: CfgNode, classes: Sequence[str]) -> Tensor:
    """(K, K): whether two classes cannot both be right about one box."""
    rivals = ~torch.eye(len(classes), dtype=torch.bool)
    for pair in cfg.TEST.COINCIDING_CLASSES:
        if {*pair} <= {*classes}:
            first, second = map(classes.index, pair)
            rivals[first, second] = rivals[second, first] = False
    return rivals


def runners_up(found: Instances, rivals: Tensor, threshold: float) -> Tensor:
    """(n,): which of the detections, best first, lose in greedy NMS between rival classes."""
    boxes, classes = found.pred_boxes.tensor, found.pred_classes
    kept = torch.ones(len(found), dtype=torch.bool).numpy()
    for start in range(0, len(found), BLOCK):
        block = slice(start, start + BLOCK)
        same = (box_iou(boxes[block], boxes) > threshold) & rivals[classes[block, None], classes]
        beaten = same.triu(start + 1).numpy()
        for row in beaten.any(1).nonzero()[0]:
            if kept[start + row]:
                kept &= ~beaten[row]
    return torch.from_numpy(~kept)


def reported(found: Instances, threshold: float) -> Tensor:
    """(n,): which of `Predictor.detect`'s detections a user gets at this threshold."""
    return (found.scores >= threshold) & ~found.runner_up
