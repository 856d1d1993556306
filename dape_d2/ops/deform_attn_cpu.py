"""Fused, threaded CPU kernels for deformable attention. `deform_attn.py` defines the shapes.

Each output element is written by one thread in a fixed order, so results do not depend on the
number of threads.
"""

import functools
import pickle
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from .levels import level_table
from .simd import add_scaled, dot, load, store, zeros

# PyTorch's OpenMP threads spin between ops; a second thread pool would fight them for the cores.
numba.config.THREADING_LAYER_PRIORITY = ["omp", "tbb", "workqueue"]  # type: ignore[attr-defined]

# The last of those pools aborts the process if two threads use it at once.
_one_at_a_time = threading.Lock()


@numba.njit(inline="always")
def _neighbours(coordinate: Any, size: Any) -> tuple[Any, Any, Any, Any, Any, Any]:
    """The two pixels around a normalised coordinate on one axis.

    Returns their indices, clamped into the map, their interpolation weights, and the weights'
    derivatives by the coordinate. Weight and derivative are zero for a pixel outside the map.
    """
    zero, one, length = np.float32(0), np.float32(1), np.float32(size)
    position = coordinate * length - np.float32(0.5)
    # Far-off and NaN positions go to a pixel outside the map.
    position = position if -2 < position < length else np.float32(-2)
    floor = np.floor(position)
    low, fraction = int(floor), position - floor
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
    """Kernels for heads of `dim` channels, each of which is one vector."""
    # No fastmath: with it, a freshly compiled kernel rounds differently from its cached copy.
    jit = numba.njit(parallel=True, cache=True, error_model="numpy")

    def forward(value: Any, levels: Any, locations: Any, weights: Any, out: Any) -> None:
        batch, queries, heads, num_levels, points = weights.shape
        step = heads * dim
        for job in numba.prange(batch * queries):
            b, q = divmod(np.int64(job), queries)
            for m in range(heads):
                total = zeros(out, dim)
                for level in range(num_levels):
                    height, width = levels[level, 0], levels[level, 1]
                    start = (b * value.shape[1] + levels[level, 2]) * step + m * dim
                    for p in range(points):
                        x = _neighbours(locations[b, q, m, level, p, 0], width)
                        y = _neighbours(locations[b, q, m, level, p, 1], height)
                        sample = zeros(out, dim)
                        for row, y_weight in ((y[0], y[2]), (y[1], y[3])):
                            for col, x_weight in ((x[0], x[2]), (x[1], x[3])):
                                pixel = load(value, start + (row * width + col) * step, dim)
                                sample = add_scaled(sample, y_weight * x_weight, pixel)
                        total = add_scaled(total, weights[b, q, m, level, p], sample)
                store(out, (b * queries + q) * step + m * dim, total)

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
        tokens, step = value.shape[1], heads * dim
        # A thread owns one head of one image, so the scattered sums need no atomics.
        for job in numba.prange(batch * heads):
            b, m = divmod(np.int64(job), heads)
            for q in range(queries):
                upstream = load(grad, (b * queries + q) * step + m * dim, dim)
                for level in range(num_levels):
                    height, width, first = levels[level, 0], levels[level, 1], levels[level, 2]
                    for p in range(points):
                        x = _neighbours(locations[b, q, m, level, p, 0], width)
                        y = _neighbours(locations[b, q, m, level, p, 1], height)
                        weight = weights[b, q, m, level, p]
                        sample = by_x = by_y = zeros(grad_value, dim)
                        for row, y_weight, y_slope in ((y[0], y[2], y[4]), (y[1], y[3], y[5])):
                            for col, x_weight, x_slope in ((x[0], x[2], x[4]), (x[1], x[3], x[5])):
                                token, share = first + row * width + col, y_weight * x_weight
                                pixel = load(value, (b * tokens + token) * step + m * dim, dim)
                                sample = add_scaled(sample, share, pixel)
                                by_x = add_scaled(by_x, y_weight * x_slope, pixel)
                                by_y = add_scaled(by_y, y_slope * x_weight, pixel)
                                at = ((b * heads + m) * tokens + token) * dim
                                so_far = load(grad_value, at, dim)
                                store(grad_value, at, add_scaled(so_far, weight * share, upstream))
                        grad_weights[b, q, m, level, p] = dot(upstream, sample)
                        grad_locations[b, q, m, level, p, 0] = weight * dot(upstream, by_x)
                        grad_locations[b, q, m, level, p, 1] = weight * dot(upstream, by_y)

    return jit(forward), jit(backward)


def _array(tensor: Tensor) -> np.ndarray:
    tensor = tensor.detach().contiguous()
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.uint16).numpy()
    return (tensor.float() if tensor.dtype == torch.float16 else tensor).numpy()


def _run(kernel: Any, *tensors: Tensor) -> None:
    threads = torch.get_num_threads()
    numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))  # type: ignore[attr-defined]
    with _one_at_a_time:
        try:
            kernel(*map(_array, tensors))
        except (EOFError, pickle.UnpicklingError):  # a truncated file in Numba's cache
            kernel.recompile()
            kernel(*map(_array, tensors))
    # Numba's start-up resets the thread count of the OpenMP runtime that it shares with PyTorch.
    if torch.get_num_threads() != threads:
        torch.set_num_threads(threads)


def forward(value: Tensor, sides: Sequence[int], locations: Tensor, weights: Tensor) -> Tensor:
    heads, dim = value.shape[2:]
    out = weights.new_empty(*weights.shape[:2], heads * dim)
    _run(_kernels(dim)[0], value, level_table(tuple(sides), value.device), locations, weights, out)
    return out


def backward(
    grad: Tensor, value: Tensor, sides: Sequence[int], locations: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    batch, tokens, heads, dim = value.shape
    # Head by head, so that the sums of one thread lie together in its cache.
    sums = weights.new_zeros(batch, heads, tokens, dim)
    grads = (locations.new_empty(locations.shape), weights.new_empty(weights.shape))
    levels = level_table(tuple(sides), value.device)
    _run(_kernels(dim)[1], grad, value, levels, locations, weights, sums, *grads)
    return value.new_empty(value.shape).copy_(sums.transpose(1, 2)), *grads
