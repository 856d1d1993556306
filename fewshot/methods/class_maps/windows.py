"""Weights over a token grid from (..., 4) cxcywh boxes, normalised by that grid."""

import torch
from torch import Tensor


def _positions(size: int, like: Tensor) -> Tensor:
    return (torch.arange(size, device=like.device).to(like) + 0.5) / size


def _offsets(boxes: Tensor, axis: int, size: int) -> Tensor:
    """(..., size) distances from the centre in sides, where no side is less than 1.2 tokens."""
    distances = _positions(size, boxes) - boxes[..., axis, None]
    return distances * size / (size * boxes[..., axis + 2, None]).clamp(min=1.2)


def _outer(down: Tensor, across: Tensor) -> Tensor:
    return (down[..., :, None] * across[..., None, :]).flatten(-2)


def gaussian(boxes: Tensor, grid: tuple[int, int], sigma: float) -> Tensor:
    """(..., S) weights that sum to 1. `sigma` is a share of the box's side."""
    # Clamped, since weights that underflow to denormal numbers are very slow on a CPU.
    down, across = (
        (-0.5 * (_offsets(boxes, axis, size) / sigma) ** 2).clamp(min=-16).softmax(-1)
        for axis, size in zip((1, 0), grid)
    )
    return _outer(down, across)


def inside(boxes: Tensor, grid: tuple[int, int]) -> Tensor:
    """(..., S): whether each token's centre is in the box."""
    return _outer(*(_offsets(boxes, axis, size).abs() < 0.5 for axis, size in zip((1, 0), grid)))


def crop_axis(
    boxes: Tensor, axis: int, size: int, cells: int, scale: float
) -> tuple[Tensor, Tensor]:
    """Anti-aliased resampling along one axis into the cells of a crop, `scale` times the box.

    Returns:
        (..., cells, size) weights, and the (..., cells) share of each cell that is in the image.
    """
    step = boxes[..., axis + 2, None] * (scale / cells)
    centres = boxes[..., axis, None] + step * cells * (_positions(cells, boxes) - 0.5)
    visible = (torch.minimum(centres, 1 - centres) / step + 0.5).clamp(0, 1)
    reach = (size * step).clamp(min=1)[..., None] / size
    weights = (1 - (_positions(size, boxes) - centres[..., None]).abs() / reach).clamp(min=0)
    return weights * (visible / weights.sum(-1).clamp(min=1e-3))[..., None], visible
