"""Assignment of objects to predictions. `structures.py` defines the shapes.

A matcher returns (..., B, N): for each prediction, its object's slot or `BACKGROUND`.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ..utils.structures import BACKGROUND, Predictions, Targets
from .criterion import GAMMA, GIOU_WEIGHT, L1_WEIGHT
from .overlap import iou_and_giou, l1_distance

CLASS_WEIGHT, FOCAL_ALPHA = 2.0, 0.25


def _object_logits(predictions: Predictions, targets: Targets) -> Tensor:
    """(..., B, G, N): each prediction's logit for each object's class."""
    logits = predictions.logits.mT
    return logits.gather(
        -2, targets.classes[..., None].expand(*logits.shape[:-2], -1, logits.shape[-1])
    )


def box_pairs(predictions: Predictions, targets: Targets) -> tuple[Tensor, Tensor]:
    """Boxes that broadcast to (..., B, G, N, 4)."""
    return predictions.boxes.unsqueeze(-3), targets.boxes.unsqueeze(-2)


@dataclass(frozen=True, kw_only=True)
class HungarianMatcher:
    """The one-to-one assignment of least focal, L1 and GIoU cost, for each layer and image."""

    l1_on_corners: bool = False

    def cost(self, predictions: Predictions, targets: Targets) -> Tensor:
        """(..., B, G, N)."""
        logits = _object_logits(predictions, targets)
        p = logits.sigmoid()
        positive = FOCAL_ALPHA * (1 - p) ** GAMMA * F.softplus(-logits)
        negative = (1 - FOCAL_ALPHA) * p**GAMMA * F.softplus(logits)
        boxes, objects = box_pairs(predictions, targets)
        return (
            CLASS_WEIGHT * (positive - negative)
            + L1_WEIGHT * l1_distance(boxes, objects, self.l1_on_corners)
            - GIOU_WEIGHT * iou_and_giou(boxes, objects)[1]
        )

    @torch.no_grad()
    def __call__(
        self, predictions: Predictions, targets: Targets, extra_cost: Tensor | None = None
    ) -> Tensor:
        from scipy.optimize import linear_sum_assignment  # slow to load, and only for training

        cost = self.cost(predictions, targets) + (0 if extra_cost is None else extra_cost)
        # A diverged model must get as far as the loss, where the trainer reports it.
        costs = cost.nan_to_num(0, 0, 0).cpu().numpy()
        counts = targets.valid.sum(1).tolist()
        assignment = np.full(predictions.logits.shape[:-1], BACKGROUND)
        for index in np.ndindex(costs.shape[:-2]):
            objects, matches = linear_sum_assignment(costs[index][: counts[index[-1]]])
            assignment[index][matches] = objects
        return torch.from_numpy(assignment).to(predictions.logits.device)


@dataclass(frozen=True, kw_only=True)
class OneToManyMatcher:
    """Equation 20: score = alpha * class probability + (1 - alpha) * IoU.

    A prediction can only join the object that it scores best with. It does so if that score is
    above `threshold`, or if it is some object's best prediction. Each object then keeps its
    `top_k` best.
    """

    alpha: float = 0.3
    threshold: float = 0.4
    top_k: int = 6

    @torch.no_grad()
    def __call__(self, predictions: Predictions, targets: Targets) -> Tensor:
        iou, _ = iou_and_giou(*box_pairs(predictions, targets))
        scores = (
            self.alpha * _object_logits(predictions, targets).sigmoid() + (1 - self.alpha) * iou
        )
        allowed = targets.valid[..., None]
        if predictions.valid is not None:
            allowed = allowed & predictions.valid[:, None]
        scores = scores.masked_fill(~allowed, -1)  # (..., B, G, N)

        best_score, best_object = scores.max(-2, keepdim=True)
        favourite = ((scores == scores.amax(-1, keepdim=True)) & allowed).any(-2, keepdim=True)
        slots = torch.arange(scores.shape[-2], device=scores.device)[:, None]
        joined = (best_object == slots) & ((best_score > self.threshold) | favourite)
        top = scores.masked_fill(~joined, -1).topk(min(self.top_k, scores.shape[-1])).indices
        kept = torch.zeros_like(joined).scatter_(-1, top, True) & joined
        return torch.where(kept.any(-2), best_object.squeeze(-2), BACKGROUND)
