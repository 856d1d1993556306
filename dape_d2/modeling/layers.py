"""Small building blocks shared by the encoder and the decoder."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..utils.precision import autocast, widen

SINE_TEMPERATURE = 10_000


def xavier_linear(in_dim: int, out_dim: int) -> nn.Linear:
    layer = nn.Linear(in_dim, out_dim)
    nn.init.xavier_uniform_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


class MLP(nn.Module):
    """Linear layers of the given widths with ReLUs between them."""

    def __init__(self, *dims: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(xavier_linear(*pair) for pair in pairwise(dims))

    def forward(self, x: Tensor) -> Tensor:
        # With more axes a layer returns a view, and changing that in place costs three copies.
        rows = x.flatten(0, -2)
        for index, layer in enumerate(self.layers):
            rows = layer(rows.relu_() if index else rows)
        return rows.unflatten(0, x.shape[:-1])


class LayerNorm(nn.LayerNorm):
    """Always in 32 bits: on a CPU, PyTorch would sum its parameters' gradients in 16."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(widen(x))


class BoxHead(MLP):
    """Predicts (cx, cy, w, h) corrections in logit space (equations 1 and 22), starting at zero."""

    def __init__(self, dim: int) -> None:
        super().__init__(dim, dim, dim, 4)
        nn.init.zeros_(self.get_parameter("layers.2.weight"))


class ClassHead(nn.Linear):
    """Per-class logits (equation 21), starting at a probability of 0.01."""

    def reset_parameters(self) -> None:
        super().reset_parameters()
        nn.init.constant_(self.bias, -math.log(99))

    def forward(self, x: Tensor) -> Tensor:
        # Logits are ranked, and 16 bits would tie thousands of them.
        with autocast("fp32", x.device):
            return super().forward(widen(x))


def inverse_sigmoid(x: Tensor, eps: float = 1e-3) -> Tensor:
    return torch.log(x.clamp(min=eps) / (1 - x).clamp(min=eps))


def sine_frequencies(dim: int, scale: float, like: Tensor) -> Tensor:
    """The dim / 2 angular frequencies s / T^(2k / dim) of equations 6 and 7."""
    exponents = torch.arange(0, dim, 2, dtype=like.dtype, device=like.device) / dim
    return scale / SINE_TEMPERATURE**exponents


def sine_embedding(x: Tensor, dim: int, scale: float = 2 * math.pi) -> Tensor:
    """Embed (..., n) coordinates as (..., n * dim) interleaved sines and cosines."""
    angles = x[..., None] * sine_frequencies(dim, scale, x)
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(-3)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None = None,
    scale: float | None = None,
) -> Tensor:
    """Fused softmax attention on (batch, heads, tokens, channels) tensors."""
    if not query.is_cpu:
        return F.scaled_dot_product_attention(query, key, value, bias, scale=scale)
    # On a CPU, the backward pass over few tokens is several times slower in bf16 than in fp32.
    with autocast("fp32", query.device):
        bias = None if bias is None else widen(bias)
        return F.scaled_dot_product_attention(
            widen(query), widen(key), widen(value), bias, scale=scale
        )
