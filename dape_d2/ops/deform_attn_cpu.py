"""Fused, threaded CPU kernels for deformable attention. `deform_attn.py` defines the shapes.

Each output element is written by one thread in a fixed order, so results do not depend on the
number of threads.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from .levels import level_table

# PyTorch's OpenMP threads spin between ops; a second thread pool would fight them for the cores.
numba.config.THREADING_LAYER_PRIORITY = ["omp", "tbb", "workqueue"]  # type: ignore[attr-defined]

# Everything but the assumption that no NaN or infinity occurs: locations become indices.
FAST_MATH = {"contract", "reassoc", "nsz", "arcp"}


@numba.njit(inline="always")
def _neighbours(coordinate: Any, size: Any) -> tuple[Any, Any, Any, Any, Any, Any]:
    """The two pixels around a normalised coordinate on one axis.

    Returns their indices, clamped into the map, their interpolation weights, and the weights'
    derivatives by the coordinate. Weight and derivative are zero for a pixel outside the map.
    """
    zero, one, length = np.float32(0), np.float32(1), np.float32(size)
    position = coordinate * length - np.float32(0.5)
    # Far-off and NaN positions go to a pixel outside the map.
    low = math.floor(position) if -2 < position < size else -2
    fraction = position - np.float32(low)
    low_inside = one if low >= 0 else zero
    high_inside = one if -1 <= low < size - 1 else zero
    return (
        max(low, 0),
        min(max(low + 1, 0), size - 1),
        (one - fraction) * low_inside,
        fraction * high_inside,
        -length * low_inside,
        length * high_inside,
    )


@functools.cache
def _kernels(dim: int) -> tuple[Callable[..., None], Callable[..., None]]:
    """Kernels for heads of `dim` channels; a constant trip count lets LLVM unroll and vectorise."""
    jit = numba.njit(parallel=True, fastmath=FAST_MATH, cache=True, error_model="numpy")

    def forward(value: Any, levels: Any, locations: Any, weights: Any, out: Any) -> None:
        batch, queries, heads, num_levels, points = weights.shape
        for job in numba.prange(batch * heads * queries):
            image_head, q = divmod(np.int64(job), queries)
            b, m = divmod(image_head, heads)
            for level in range(num_levels):
                height, width, start = levels[level, 0], levels[level, 1], levels[level, 2]
                for p in range(points):
                    x0, x1, left, right, _, _ = _neighbours(locations[b, q, m, level, p, 0], width)
                    y0, y1, top, bottom, _, _ = _neighbours(locations[b, q, m, level, p, 1], height)
                    top *= weights[b, q, m, level, p]
                    bottom *= weights[b, q, m, level, p]
                    row0, row1 = start + y0 * width, start + y1 * width
                    for d in range(dim):
                        out[b, q, m, d] += top * (
                            left * value[b, row0 + x0, m, d] + right * value[b, row0 + x1, m, d]
                        ) + bottom * (
                            left * value[b, row1 + x0, m, d] + right * value[b, row1 + x1, m, d]
                        )

    def backward(
        grad: Any,
        value: Any,
        levels: Any,
        locations: Any,
        weights: Any,
        grad_value: Any,
        grad_locations: Any,
        grad_weights: Any,
    ) -> None:
        batch, queries, heads, num_levels, points = weights.shape
        # A thread owns one head of one image, so the scattered sums need no atomics.
        for job in numba.prange(batch * heads):
            b, m = divmod(np.int64(job), heads)
            for q in range(queries):
                for level in range(num_levels):
                    height, width, start = levels[level, 0], levels[level, 1], levels[level, 2]
                    for p in range(points):
                        x = _neighbours(locations[b, q, m, level, p, 0], width)
                        y = _neighbours(locations[b, q, m, level, p, 1], height)
                        weight = weights[b, q, m, level, p]
                        by_weight = by_x = by_y = value.dtype.type(0)
                        for row, y_weight, y_slope in ((y[0], y[2], y[4]), (y[1], y[3], y[5])):
                            for col, x_weight, x_slope in ((x[0], x[2], x[4]), (x[1], x[3], x[5])):
                                token = start + row * width + col
                                share = weight * x_weight * y_weight
                                dot = value.dtype.type(0)
                                for d in range(dim):
                                    dot += grad[b, q, m, d] * value[b, token, m, d]
                                    grad_value[b, token, m, d] += share * grad[b, q, m, d]
                                by_weight += dot * x_weight * y_weight
                                by_x += dot * x_slope * y_weight
                                by_y += dot * x_weight * y_slope
                        grad_weights[b, q, m, level, p] = by_weight
                        grad_locations[b, q, m, level, p, 0] = weight * by_x
                        grad_locations[b, q, m, level, p, 1] = weight * by_y

    return jit(forward), jit(backward)


def _run(kernel: Callable[..., None], *tensors: Tensor) -> None:
    threads = torch.get_num_threads()
    numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))  # type: ignore[attr-defined]
    kernel(*(tensor.detach().contiguous().numpy() for tensor in tensors))
    # Numba's start-up resets the thread count of the OpenMP runtime that it shares with PyTorch.
    if torch.get_num_threads() != threads:
        torch.set_num_threads(threads)


def forward(value: Tensor, sides: Sequence[int], locations: Tensor, weights: Tensor) -> Tensor:
    out = value.new_zeros(*weights.shape[:3], value.shape[3])
    _run(
        _kernels(value.shape[3])[0],
        value,
        level_table(tuple(sides), value.device),
        locations,
        weights,
        out,
    )
    return out.flatten(2)


def backward(
    grad: Tensor, value: Tensor, sides: Sequence[int], locations: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    grads = (
        value.new_zeros(value.shape),
        locations.new_empty(locations.shape),
        weights.new_empty(weights.shape),
    )
    grad = grad.unflatten(2, value.shape[2:])
    _run(
        _kernels(value.shape[3])[1],
        grad,
        value,
        level_table(tuple(sides), value.device),
        locations,
        weights,
        *grads,
    )
    return grads
