import torch
from torch import Tensor

from ..utils.structures import cxcywh_to_xyxy

EPS = 1e-9


def l1_distance(first: Tensor, second: Tensor, on_corners: bool) -> Tensor:
    """Between (..., 4) cxcywh boxes, in that form or as corners."""
    difference = first - second
    return (cxcywh_to_xyxy(difference) if on_corners else difference).abs().sum(-1)


def iou_and_giou(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """IoU and generalised IoU of (..., 4) cxcywh boxes.

    Unlike torchvision's, this broadcasts: one call serves all layers and images, as pairs or as
    matrices.
    """
    intersection, hull = torch.ones(()), torch.ones(())
    for axis in (0, 1):
        a, b = first[..., axis + 2], second[..., axis + 2]
        span = torch.maximum(
            (first[..., axis] - second[..., axis]).abs() + (a + b) / 2, a.maximum(b)
        )
        intersection = intersection * (a + b - span).clamp(min=0)
        hull = hull * span
    union = first[..., 2] * first[..., 3] + second[..., 2] * second[..., 3] - intersection
    iou = intersection / union.clamp(min=EPS)
    return iou, iou - (hull - union) / hull.clamp(min=EPS)
