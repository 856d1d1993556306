"""The layer that the encoder and the decoder are both built on."""

from dataclasses import dataclass
from functools import partial

from torch import Tensor, nn

from ..utils.precision import narrow, widen
from .chunking import by_rows, is_large, recomputed
from .deformable_attention import DeformableAttention
from .layers import MLP, LayerNorm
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
