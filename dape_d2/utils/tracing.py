"""For code that is also traced into an exported graph, where an image's sizes are tensors."""

from typing import Any

import torch
from torch import Tensor


def is_exporting() -> bool:
    return torch.jit.is_tracing()


def smaller(first: Any, second: Any) -> Any:
    """`min` of two sizes."""
    return second + (first - second) * (first < second) if is_exporting() else min(first, second)


def larger(first: Any, second: Any) -> Any:
    return first + second - smaller(first, second)


def to_tensor(sizes: Any) -> Tensor:
    """`torch.tensor` of nested sizes."""
    if is_exporting() and isinstance(sizes, list | tuple):
        return torch.stack([*map(to_tensor, sizes)])
    return torch.as_tensor(sizes)


def best_first(scores: Tensor, count: int) -> Tensor:
    """The indices of each row's `count` highest scores. Equal ones keep their order."""
    if is_exporting():  # ONNX's TopK is stable
        return scores.topk(smaller(count, scores.shape[-1])).indices
    return scores.argsort(dim=-1, descending=True, stable=True)[..., :count]
