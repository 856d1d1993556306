"""Class evidence read straight from a frozen backbone. This is our addition to the paper.

A narrow head trained on base classes discards much of what tells novel classes apart. With this
classifier, the detector's own heads give one class-agnostic logit (is this a whole object, and not
a duplicate?), and a linear probe on the backbone's features inside the box adds the class.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..utils.precision import autocast, widen
from ..utils.structures import Predictions
from ..utils.tracing import is_exporting
from .pyramid import Pyramid

PIECE_SIZE = 2**18


class PooledClassifier(nn.Linear):
    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, features: Tensor) -> Tensor:
        """(B, C, H, W) features -> (B, H, W, K) logits. Being linear, it commutes with pooling."""
        return widen(super().forward(normalised_tokens(features)))


def normalised_tokens(features: Tensor) -> Tensor:
    """(B, C, H, W) -> (B, H, W, C), each token with zero mean and unit variance."""
    return F.layer_norm(features.permute(0, 2, 3, 1), features.shape[1:2])


def add_pooled_logits(
    predictions: Predictions, class_map: Tensor, pyramid: Pyramid, sigma: float
) -> Predictions:
    """Add to (..., B, N, 1) logits the mean of the (B, H, W, K) `class_map` over each box."""
    pooled = pool_boxes(class_map, predictions.boxes.detach(), pyramid, sigma)
    return predictions._replace(logits=predictions.logits + pooled)


def pool_boxes(values: Tensor, boxes: Tensor, pyramid: Pyramid, sigma: float) -> Tensor:
    """(..., B, N, K) Gaussian-weighted means over (..., B, N, 4) normalised cxcywh boxes.

    `values` is (B, H, W, K), on the grid of the pyramid's first level. `sigma` is a fraction of
    a box's side.
    """
    height, width, channels = values.shape[1:]
    valid_x, valid_y = pyramid.valid_ratios[:, 0].unbind(-1)
    across = _window(boxes[..., 0], boxes[..., 2], width, valid_x, sigma)
    down = _window(boxes[..., 1], boxes[..., 3], height, valid_y, sigma)
    parts = [(across, down)]
    # In pieces that stay in the cache; the first stage has a box for every token.
    if boxes.is_cpu and not is_exporting():
        step = max(1, PIECE_SIZE * boxes.shape[-2] // (across.numel() * channels))
        parts = [*zip(across.split(step, -2), down.split(step, -2))]
    with autocast("fp32", boxes.device):
        pieces = [
            x[..., None, :] @ (y @ values.flatten(2)).unflatten(-1, (width, channels))
            for x, y in parts
        ]
    return torch.cat(pieces, dim=-3).squeeze(-2)


def _window(
    centres: Tensor, sides: Tensor, size: int, valid_ratios: Tensor, sigma: float
) -> Tensor:
    """(..., B, N, size) weights along one axis that sum to 1 and are zero in the padding."""
    cells = (size * valid_ratios)[:, None, None]
    positions = (torch.arange(size, device=cells.device) + 0.5) / cells
    # No narrower than a quarter of a cell, so that tiny boxes interpolate between neighbours.
    spread = sigma * torch.maximum(sides[..., None], 1 / cells)
    # Clamped, since weights that underflow to denormal numbers are very slow on a CPU.
    exponents = (-0.5 * ((positions - centres[..., None]) / spread) ** 2).clamp(min=-16)
    return exponents.masked_fill(positions > 1, -torch.inf).softmax(-1)
