"""Multi-scale deformable attention: the custom op and its plain reference.

Shapes: B images, S tokens over all L levels, M heads of D channels, Q queries, P points a level.
"""

import importlib.util
import os
import shutil
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ..utils.precision import autocast, widen
from ..utils.tracing import is_exporting


def _numba_kernels() -> ModuleType:
    from . import deform_attn_cpu

    return deform_attn_cpu


def _triton_kernels() -> ModuleType:
    from . import deform_attn_triton

    return deform_attn_triton


# By device type. Each is imported on first use, since both libraries load slowly.
KERNELS = {"cpu": _numba_kernels}
# Triton compiles its launcher with the machine's C compiler.
if importlib.util.find_spec("triton") and any(
    map(shutil.which, [os.environ.get("CC", "gcc"), "clang"])
):
    KERNELS["cuda"] = _triton_kernels


def deform_attn(
    value: Tensor, shapes: Sequence[tuple[int, int]], locations: Tensor, weights: Tensor
) -> Tensor:
    """For each query and head, a weighted sum of bilinear samples of `value`.

    Args:
        value: (B, S, M, D), the levels flattened row by row and concatenated.
        shapes: each level's (height, width).
        locations: (B, Q, M, L, P, 2) as (x, y), where 0 and 1 are the outer edges of a level.
            Pixel centres lie at half-integers, and everything outside a level reads as zero.
        weights: (B, Q, M, L, P).

    Returns:
        (B, Q, M * D), in at least 32 bits.
    """
    exact = torch.promote_types(value.dtype, torch.float32)
    locations, weights = locations.to(exact), weights.to(exact)
    has_kernel = value.device.type in KERNELS and not (value.is_cuda and exact == torch.float64)
    if not has_kernel or is_exporting():
        with autocast("fp32", value.device):
            return deform_attn_reference(widen(value), shapes, locations, weights)
    return _fused(value, [side for shape in shapes for side in shape], locations, weights)


def deform_attn_reference(
    value: Tensor, shapes: Sequence[tuple[int, int]], locations: Tensor, weights: Tensor
) -> Tensor:
    """`deform_attn` on `grid_sample`, for any device."""
    batch, _, heads, _ = value.shape
    grids = (2 * locations - 1).transpose(1, 2).flatten(0, 1)  # (B * M, Q, L, P, 2)
    weights = weights.transpose(1, 2).flatten(0, 1)[:, None]  # (B * M, 1, Q, L, P)
    maps = value.permute(0, 2, 3, 1).flatten(0, 1).split([h * w for h, w in shapes], dim=2)
    sums = []
    for level, (tokens, shape) in enumerate(zip(maps, shapes)):
        samples = F.grid_sample(tokens.unflatten(2, shape), grids[:, :, level], align_corners=False)
        sums.append((samples * weights[..., level, :]).sum(-1))  # (B * M, D, Q)
    return torch.stack(sums).sum(0).unflatten(0, (batch, heads)).flatten(1, 2).transpose(1, 2)


def _check_shapes(value: Tensor, sides: Sequence[int], locations: Tensor, weights: Tensor) -> None:
    # The kernels do not check bounds.
    batch, tokens, heads, _ = value.shape
    expected = (batch, weights.shape[1], heads, len(sides) // 2, weights.shape[-1])
    if (
        weights.shape != expected
        or locations.shape != (*expected, 2)
        or tokens != sum(h * w for h, w in zip(sides[::2], sides[1::2]))
    ):
        raise ValueError(
            f"Level sides {list(sides)}, value {tuple(value.shape)}, locations "
            f"{tuple(locations.shape)} and weights {tuple(weights.shape)} do not fit together."
        )


@torch.library.custom_op("dape::deform_attn", mutates_args=())
def _fused(value: Tensor, sides: Sequence[int], locations: Tensor, weights: Tensor) -> Tensor:
    _check_shapes(value, sides, locations, weights)
    return KERNELS[value.device.type]().forward(value, sides, locations, weights)


@torch.library.custom_op("dape::deform_attn_backward", mutates_args=())
def _fused_backward(
    grad: Tensor, value: Tensor, sides: Sequence[int], locations: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    return KERNELS[value.device.type]().backward(grad, value, sides, locations, weights)


@_fused.register_fake
def _(value: Tensor, sides: Sequence[int], locations: Tensor, weights: Tensor) -> Tensor:
    return weights.new_empty(*weights.shape[:2], value.shape[2] * value.shape[3])


@_fused_backward.register_fake
def _(
    grad: Tensor, value: Tensor, sides: Sequence[int], locations: Tensor, weights: Tensor
) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape) for x in (value, locations, weights))


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    value, ctx.sides, locations, weights = inputs
    ctx.save_for_backward(value, locations, weights)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, Tensor, Tensor]:
    value, locations, weights = ctx.saved_tensors
    grad_value, grad_locations, grad_weights = _fused_backward(
        grad, value, ctx.sides, locations, weights
    )
    return grad_value, None, grad_locations, grad_weights


_fused.register_autograd(_backward, setup_context=_save_inputs)
