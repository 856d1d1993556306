"""The set-prediction loss. `structures.py` defines the shapes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from detectron2.utils import comm
from torch import Tensor
from torch.nn import functional as F
from torchvision.ops import sigmoid_focal_loss

from ..utils.structures import BACKGROUND, Predictions, Targets
from .overlap import iou_and_giou, l1_distance

# The matching cost has the same.
L1_WEIGHT, GIOU_WEIGHT, GAMMA = 5.0, 2.0, 2.0


def count_objects(inputs: Sequence[dict[str, Any]]) -> float:
    """The losses' divisor: a process's share of the joint batch's objects, or of 1."""
    counts = comm.all_gather(sum(len(image["instances"]) for image in inputs))
    return max(sum(counts), 1) / len(counts)


@dataclass(frozen=True, kw_only=True)
class SetCriterion:
    """Varifocal classification, L1 and GIoU losses.

    A matched prediction's class has its box's IoU as both target and weight. Every other logit
    has target 0 and weight alpha * p^GAMMA. Neither weight carries a gradient.

    With `focal`, classification is by the plain focal loss instead.
    """

    class_weight: float = 1.0
    alpha: float = 0.75
    focal: bool = False
    l1_on_corners: bool = False

    def __call__(
        self, predictions: Predictions, targets: Targets, assignment: Tensor
    ) -> dict[str, Tensor]:
        """Weighted sums over all layers and images, for an assignment of shape (..., B, N)."""
        logits = predictions.logits
        assignment = assignment.expand(logits.shape[:-1])
        matched = (assignment != BACKGROUND).nonzero(as_tuple=True)
        objects = (matched[-2], assignment[matched])
        boxes, gt_boxes = predictions.boxes[matched], targets.boxes[objects]
        iou, giou = iou_and_giou(boxes, gt_boxes)

        target, positives = torch.zeros_like(logits), (*matched, targets.classes[objects])
        if self.focal:
            target[positives] = 1
            by_class = sigmoid_focal_loss(logits, target, self.alpha, GAMMA, "sum")
        else:
            weight = self.alpha * logits.detach().sigmoid() ** GAMMA
            if predictions.valid is not None:
                weight *= predictions.valid[..., None]
            target[positives] = weight[positives] = iou.detach()
            by_class = F.binary_cross_entropy_with_logits(logits, target, weight, reduction="sum")
        return {
            "loss_class": self.class_weight * by_class,
            "loss_l1": L1_WEIGHT * l1_distance(boxes, gt_boxes, self.l1_on_corners).sum(),
            "loss_giou": GIOU_WEIGHT * (1 - giou).sum(),
        }
