"""Which object encodings enter the contrastive loss.

Shapes: H heads, B images, N proposals, G object slots. An assignment is (H, B, N), and holds each
prediction's object slot or `BACKGROUND`.
"""

import torch
from torch import Tensor

from dape_d2.losses.matchers import box_pairs
from dape_d2.losses.overlap import iou_and_giou
from dape_d2.utils.structures import BACKGROUND, Predictions, Targets

BACKGROUND_IOU = 0.3


def cost_change(assignment: Tensor, cost: Tensor) -> Tensor:
    """(H - 1, B, N): how much each head adds to the (H, B, G, N) cost of the match before it."""
    return cost.diff(dim=0).gather(2, assignment[:-1, :, None].clamp(min=0))[:, :, 0]


def later_positives(assignment: Tensor, cost: Tensor | None = None) -> Tensor:
    """(H - 1, B, N): the object of each positive from the second head on, else `BACKGROUND`.

    A positive keeps its match from the head before (equation 2). With the matching
    `cost`, so does a prediction that lost its match to no other object while it got closer to the
    old one (equation 3).
    """
    before, after = assignment[:-1], assignment[1:]
    kept = after == before
    if cost is not None:
        kept |= (after == BACKGROUND) & (cost_change(assignment, cost) < 0)
    return torch.where(kept, before, BACKGROUND)


def first_positives(assignment: Tensor, targets: Targets, proposal_classes: Tensor) -> Tensor:
    """(B, N): a first-head match counts if its proposal had its class's encoding, of (N,)."""
    classes = targets.classes.gather(1, assignment[0].clamp(min=0))
    return torch.where(classes == proposal_classes, assignment[0], BACKGROUND)


def background(last: Predictions, assignment: Tensor, targets: Targets, count: int) -> Tensor:
    """(B, N): true for up to `count` unmatched, lowest-scoring predictions far from all objects."""
    overlaps = iou_and_giou(*box_pairs(last, targets))[0] * targets.valid[..., None]
    far = (overlaps.amax(1) < BACKGROUND_IOU) & (assignment[-1] == BACKGROUND)
    scores = last.logits.amax(-1).masked_fill(~far, torch.inf)
    lowest = scores.topk(min(count, scores.shape[1]), largest=False).indices
    return torch.zeros_like(far).scatter_(1, lowest, True) & far
