"""The deformable encoder."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from ..precision import narrow, widen
from .chunking import by_rows, is_large, recomputed
from .deformable_attention import DeformableAttention
from .layers import MLP, LayerNorm, sine_embedding
from .pyramid import Pyramid


@dataclass(frozen=True, kw_only=True)
class LayerShape:
    """The sizes that encoder and decoder layers share."""

    dim: int
    ffn_dim: int
    num_heads: int
    num_levels: int
    num_points: int


class DeformableLayer(nn.Module):
    """Deformable attention, then a feed-forward network, each with a residual and a norm."""

    def __init__(self, shape: LayerShape) -> None:
        super().__init__()
        self.ffn_dim = shape.ffn_dim
        self.attention = DeformableAttention(
            shape.dim, shape.num_heads, shape.num_levels, shape.num_points
        )
        self.attention_norm = LayerNorm(shape.dim)
        self.ffn = MLP(shape.dim, shape.ffn_dim, shape.dim)
        self.ffn_norm = LayerNorm(shape.dim)

    def forward(
        self, x: Tensor, position: Tensor, references: Tensor, memory: Tensor, pyramid: Pyramid
    ) -> Tensor:
        """Update (B, N, C) tokens or queries `x` from (B, S, C) `memory`."""
        sampled = self.attention(narrow(x + position), references, memory, pyramid)
        update = partial(self._update, recompute=is_large(x, self.ffn_dim))
        return by_rows(update, x, sampled, width=self.ffn_dim)

    def _update(self, x: Tensor, sampled: Tensor, recompute: bool) -> Tensor:
        hidden = self.attention_norm(widen(x) + self.attention.output_proj(sampled))
        # On a CPU, the wide layer costs as much to repeat as to fetch fresh memory for.
        change = recomputed(self.ffn, narrow(hidden)) if recompute else self.ffn(hidden)
        return self.ffn_norm(hidden + change).to(x.dtype)


class Encoder(nn.Module):
    """Turns (B, S, C) tokens into the memory, which fuses the input and every layer's output."""

    def __init__(self, shape: LayerShape, num_layers: int) -> None:
        super().__init__()
        self.level_embedding = nn.Embedding(shape.num_levels, shape.dim)
        self.layers = nn.ModuleList(DeformableLayer(shape) for _ in range(num_layers))
        self.fusion = MLP((num_layers + 1) * shape.dim, shape.dim, shape.dim)
        self.fusion_norm = LayerNorm(shape.dim)

    def forward(self, tokens: Tensor, pyramid: Pyramid) -> Tensor:
        """Under mixed precision, tokens pass from layer to layer in 16 bits."""
        position = sine_embedding(pyramid.centres.flip(-1), tokens.shape[-1] // 2)
        position = narrow(position + self.level_embedding(pyramid.levels))
        references = pyramid.to_levels(pyramid.centres)
        stages = [narrow(tokens)]
        for layer in self.layers:
            stages.append(layer(stages[-1], position, references, stages[-1], pyramid))
        return by_rows(self._fuse, *stages, width=len(stages) * tokens.shape[-1])

    def _fuse(self, *stages: Tensor) -> Tensor:
        return narrow(self.fusion_norm(self.fusion(torch.cat(stages, dim=-1))))
