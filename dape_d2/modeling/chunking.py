"""Row-wise work in pieces that fit a CPU's cache, and recomputation in place of storage."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..utils.tracing import is_exporting

# Larger tensors leave the CPU's cache, and the allocator maps and zeroes fresh pages for each.
MAX_CPU_ACTIVATIONS = 2**22


def is_large(x: Tensor, width: int) -> bool:
    """Whether `by_rows` would split a (..., C) tensor."""
    return x.is_cpu and not is_exporting() and x.shape[:-1].numel() * width > MAX_CPU_ACTIVATIONS


def by_rows(function: Callable[..., Tensor], *tensors: Tensor, width: int) -> Tensor:
    """`function(*tensors)`, for a function that treats each row of (..., C) tensors alone.

    `width` is that of its widest intermediate result.
    """
    if not is_large(tensors[0], width):
        return function(*tensors)
    rows = max(1, MAX_CPU_ACTIVATIONS // width)
    chunks = zip(*(x.flatten(0, -2).split(rows) for x in tensors))
    return torch.cat([function(*chunk) for chunk in chunks]).unflatten(0, tensors[0].shape[:-1])


def recomputed(function: Callable[..., Tensor], *args: Any) -> Tensor:
    """`function(*args)`, keeping only the arguments for the backward pass. It must not be random.

    The repeat stops at the last tensor that backward needs, so a final linear layer runs once.
    """
    if not torch.is_grad_enabled():
        return function(*args)
    return checkpoint(function, *args, use_reentrant=False, preserve_rng_state=False)
