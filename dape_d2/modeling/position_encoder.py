"""Biases on the decoder's self-attention logits, from the geometry of pairs of boxes.

Shapes: B images, N queries, M heads, R the rank. Boxes are normalised cxcywh and carry no
gradient. `rows` are the boxes of the attending queries, `columns` of those attended to.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..utils.precision import autocast
from .layers import sine_embedding, sine_frequencies

# d_re and s of equations 6 and 7.
CHANNELS_PER_COORDINATE = 16
SCALE = 100.0
CHANNELS = 4 * CHANNELS_PER_COORDINATE
EPS = 1e-5


class AttentionBias(NamedTuple):
    """R of equation 9, as `dense + frozen_term(*frozen) + factors[0] @ factors[1].mT`.

    Attributes:
        dense: (B, M, N, N).
        frozen: row and column boxes. Attention expands them itself, so that it need not store
            the N x N result.
        factors: row and column factors, each (B, M, N, R).
    """

    dense: Tensor | None = None
    frozen: tuple[Tensor, Tensor] | None = None
    factors: tuple[Tensor, Tensor] | None = None


def embed(geometry: Tensor) -> Tensor:
    """Equations 6 and 7: (..., 4) -> (..., 64)."""
    return sine_embedding(geometry, CHANNELS_PER_COORDINATE, SCALE)


def _centre_distances(rows: Tensor, columns: Tensor, axis: int) -> Tensor:
    """(B, N, N): log(1 + |centre difference| / the row box's side) along one axis."""
    distances = (rows[:, :, None, axis] - columns[:, None, :, axis]).abs()
    return torch.log1p(distances / (rows[:, :, None, axis + 2] + EPS))


def _log_sizes(boxes: Tensor) -> Tensor:
    return torch.log(boxes[..., 2:] + EPS)


def relative_geometry(rows: Tensor, columns: Tensor) -> Tensor:
    """G: (B, N, N, 4) centre distances and log size ratios."""
    distances = torch.stack([_centre_distances(rows, columns, axis) for axis in (0, 1)], dim=-1)
    return torch.cat([distances, _log_sizes(rows)[:, :, None] - _log_sizes(columns)[:, None]], -1)


def frozen_term(rows: Tensor, columns: Tensor) -> Tensor:
    """Ê of equation 10: `embed(relative_geometry(...)).mean(-1)` without the N x N x 64 tensor."""
    # sin(a) + cos(a) = sqrt(2) sin(a + pi/4), so each frequency costs one sine.
    frequencies = sine_frequencies(CHANNELS_PER_COORDINATE, SCALE, rows)
    # Size ratios are differences, and sin(a - b) factorises as in equations 14 and 15.
    a = (_log_sizes(rows)[..., None] * frequencies).flatten(2) + math.pi / 4
    b = (_log_sizes(columns)[..., None] * frequencies).flatten(2)
    with autocast("fp32", rows.device):
        total = torch.cat([a.sin(), -a.cos()], -1) @ torch.cat([b.cos(), b.sin()], -1).mT
    for axis in (0, 1):
        distances = _centre_distances(rows, columns, axis)
        for frequency in frequencies:
            total += (distances * frequency).add_(math.pi / 4).sin_()
    return total.mul_(math.sqrt(2) / CHANNELS)


class RelationEncoder(nn.Module):
    """The full encoding of Relation-DETR (equation 8), which keeps N x N x 64 values a layer."""

    def __init__(self, num_heads: int) -> None:
        super().__init__()
        self.projection = nn.Linear(CHANNELS, num_heads)

    def forward(self, rows: Tensor, columns: Tensor) -> AttentionBias:
        bias = self.projection(embed(relative_geometry(rows, columns))).relu()
        return AttentionBias(dense=bias.permute(0, 3, 1, 2))


class _Factor(nn.Module):
    """W E of equation 19 for one side: (B, N, 4) boxes -> (B, M, N, R)."""

    def __init__(self, num_heads: int, rank: int) -> None:
        super().__init__()
        self.num_heads = num_heads
        self.geometry = nn.Linear(4, 4)
        self.projection = nn.Linear(CHANNELS, num_heads * rank, bias=False)
        # Coordinates are positive, so starting at the identity leaves no unit of g dead.
        nn.init.eye_(self.geometry.weight)
        nn.init.zeros_(self.geometry.bias)

    def forward(self, boxes: Tensor) -> Tensor:
        # Angles reach 100 radians, which 16 bits cannot resolve.
        with autocast("fp32", boxes.device):
            factors = self.projection(embed(self.geometry(boxes).relu()))
        return factors.unflatten(2, (self.num_heads, -1)).transpose(1, 2)


class LowRankPositionEncoder(nn.Module):
    """LRPE (equations 10 and 19): a learned rank-R bias a head, plus a frozen term for all."""

    def __init__(self, num_heads: int, rank: int, use_frozen_term: bool = True) -> None:
        super().__init__()
        self.use_frozen_term = use_frozen_term
        self.row_factor = _Factor(num_heads, rank)
        self.column_factor = _Factor(num_heads, rank)
        # As in LoRA, the learned term starts at zero.
        nn.init.zeros_(self.column_factor.projection.weight)

    def forward(self, rows: Tensor, columns: Tensor) -> AttentionBias:
        return AttentionBias(
            frozen=(rows, columns) if self.use_frozen_term else None,
            factors=(self.row_factor(rows), self.column_factor(columns)),
        )
