"""Triton kernels for deformable attention. `deform_attn.py` defines the shapes.

Values may be fp32, bf16 or fp16. Locations, weights and all sums are fp32.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .levels import level_table

# Queries x channels of a program. With more, the backward pass spills out of its registers.
TILE_SIZE = 1024
MAX_QUERIES = 32


@triton.jit
def _split(coordinate, size):  # type: ignore[no-untyped-def]
    """The pixel at or before a normalised coordinate, and the fraction of the way to the next."""
    position = coordinate * size - 0.5
    # Far-off and NaN positions go to a pixel outside the map.
    position = tl.where((position > -2) & (position < size), position, -2.0)
    low = tl.floor(position)
    return low.to(tl.int32), position - low


@triton.jit
def _kernel(  # type: ignore[no-untyped-def]
    value,
    levels,
    locations,
    weights,
    out,
    grad_value,
    grad_locations,
    grad_weights,
    queries,
    tokens,
    HEADS: tl.constexpr,
    LEVELS: tl.constexpr,
    POINTS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BACKWARD: tl.constexpr,
):
    """One block of queries of one head. Forward writes `out`; backward reads its gradient there."""
    q = tl.program_id(0) * BLOCK_Q + tl.arange(0, BLOCK_Q)
    head, image = tl.program_id(1), tl.program_id(2).to(tl.int64)
    d = tl.arange(0, BLOCK_D)[None, :]
    live = q < queries
    tile = live[:, None] & (d < DIM)
    row = (image * queries + q) * HEADS + head
    if BACKWARD:
        grad = tl.load(out + row[:, None] * DIM + d, tile, other=0.0)
    total = tl.zeros((BLOCK_Q, BLOCK_D), tl.float32)

    for level in range(LEVELS):
        height = tl.load(levels + 3 * level).to(tl.int32)
        width = tl.load(levels + 3 * level + 1).to(tl.int32)
        start = image * tokens + tl.load(levels + 3 * level + 2)
        for point in range(POINTS):
            sample = (row * LEVELS + level) * POINTS + point
            x, right = _split(tl.load(locations + 2 * sample, live, other=0.0), width)
            y, below = _split(tl.load(locations + 2 * sample + 1, live, other=0.0), height)
            weight = tl.load(weights + sample, live, other=0.0)
            by_weight = tl.zeros((BLOCK_Q,), tl.float32)
            by_x = tl.zeros((BLOCK_Q,), tl.float32)
            by_y = tl.zeros((BLOCK_Q,), tl.float32)
            for dy in tl.static_range(2):
                for dx in tl.static_range(2):
                    x_weight = right if dx else 1 - right
                    y_weight = below if dy else 1 - below
                    inside = (x + dx >= 0) & (x + dx < width) & (y + dy >= 0) & (y + dy < height)
                    mask = tile & inside[:, None]
                    offsets = ((start + (y + dy) * width + x + dx) * HEADS + head)[
                        :, None
                    ] * DIM + d
                    pixel = tl.load(value + offsets, mask, other=0.0).to(tl.float32)
                    share = (weight * x_weight * y_weight)[:, None]
                    if BACKWARD:
                        tl.atomic_add(grad_value + offsets, share * grad, mask, sem="relaxed")
                        dot = tl.sum(pixel * grad, axis=1)
                        by_weight += dot * x_weight * y_weight
                        by_x += dot * y_weight * (2 * dx - 1)
                        by_y += dot * x_weight * (2 * dy - 1)
                    else:
                        total += share * pixel
            if BACKWARD:
                tl.store(grad_weights + sample, by_weight, live)
                tl.store(grad_locations + 2 * sample, weight * by_x * width, live)
                tl.store(grad_locations + 2 * sample + 1, weight * by_y * height, live)
    if not BACKWARD:
        tl.store(out + row[:, None] * DIM + d, total, tile)


def _constants(value: Tensor, weights: Tensor, backward: bool) -> dict[str, Any]:
    channels = triton.next_power_of_2(value.shape[3])
    return {
        "HEADS": weights.shape[2],
        "LEVELS": weights.shape[3],
        "POINTS": weights.shape[4],
        "DIM": value.shape[3],
        "BLOCK_Q": max(1, min(MAX_QUERIES, TILE_SIZE // channels)),
        "BLOCK_D": channels,
        "BACKWARD": backward,
    }


def _launch(
    value: Tensor,
    sides: Sequence[int],
    locations: Tensor,
    weights: Tensor,
    out: Tensor,
    grads: Sequence[Tensor] = (),
) -> None:
    batch, queries, heads = weights.shape[:3]
    constants = _constants(value, weights, backward=bool(grads))
    with torch.cuda.device_of(value):
        _kernel[triton.cdiv(queries, constants["BLOCK_Q"]), heads, batch](
            value.contiguous(),
            level_table(tuple(sides), value.device),
            locations.contiguous(),
            weights.contiguous(),
            out.contiguous(),
            *(grads or [out] * 3),  # unused in the forward pass
            queries,
            value.shape[1],
            **constants,
        )


def forward(value: Tensor, sides: Sequence[int], locations: Tensor, weights: Tensor) -> Tensor:
    out = weights.new_empty(*weights.shape[:2], value.shape[2] * value.shape[3])
    _launch(value, sides, locations, weights, out)
    return out


def backward(
    grad: Tensor, value: Tensor, sides: Sequence[int], locations: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    grads = (
        weights.new_zeros(value.shape),
        weights.new_empty(locations.shape),
        weights.new_empty(weights.shape),
    )
    _launch(value, sides, locations, weights, grad, grads)
    return grads[0].to(value.dtype), grads[1], grads[2]
