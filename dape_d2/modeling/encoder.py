"""The deformable encoder."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from .deformable_attention import DeformableAttention
from .layers import MLP, sine_embedding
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
        self.attention = DeformableAttention(
            shape.dim, shape.num_heads, shape.num_levels, shape.num_points
        )
        self.attention_norm = nn.LayerNorm(shape.dim)
        self.ffn = MLP(shape.dim, shape.ffn_dim, shape.dim)
        self.ffn_norm = nn.LayerNorm(shape.dim)

    def forward(
        self, x: Tensor, position: Tensor, references: Tensor, memory: Tensor, pyramid: Pyramid
    ) -> Tensor:
        """Update (B, N, C) tokens or queries `x` from (B, S, C) `memory`."""
        x = self.attention_norm(x + self.attention(x + position, references, memory, pyramid))
        return self.ffn_norm(x + self.ffn(x))


class Encoder(nn.Module):
    """Turns (B, S, C) tokens into the memory, which fuses the input and every layer's output."""

    def __init__(self, shape: LayerShape, num_layers: int) -> None:
        super().__init__()
        self.level_embedding = nn.Embedding(shape.num_levels, shape.dim)
        self.layers = nn.ModuleList(DeformableLayer(shape) for _ in range(num_layers))
        self.fusion = MLP((num_layers + 1) * shape.dim, shape.dim, shape.dim)
        self.fusion_norm = nn.LayerNorm(shape.dim)

    def forward(self, tokens: Tensor, pyramid: Pyramid) -> Tensor:
        position = sine_embedding(pyramid.centres.flip(-1), tokens.shape[-1] // 2)
        position = position + self.level_embedding(pyramid.levels)
        references = pyramid.to_levels(pyramid.centres)
        stages = [tokens]
        for layer in self.layers:
            stages.append(layer(stages[-1], position, references, stages[-1], pyramid))
        return self.fusion_norm(self.fusion(torch.cat(stages, dim=-1)).to(tokens.dtype))
