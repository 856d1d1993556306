"""One head of Sparse R-CNN.

Shapes: B images, N proposals, C channels, R cells of a pooled box. Boxes are normalised cxcywh.
"""

import math

import torch
from torch import Tensor, nn

from dape_d2.modeling.decoder import SelfAttention
from dape_d2.modeling.layers import MLP, ClassHead, LayerNorm, xavier_linear
from dape_d2.modeling.position_encoder import AttentionBias
from dape_d2.utils.precision import widen
from dape_d2.utils.structures import Predictions

MAX_LOG_SCALE = math.log(100_000 / 16)


class DynamicInteraction(nn.Module):
    """Each proposal's encoding yields two matrices, which filter the features in its box."""

    def __init__(self, dim: int, dynamic_dim: int, cells: int) -> None:
        super().__init__()
        self.filters = xavier_linear(dim, 2 * dim * dynamic_dim)
        self.first_norm = LayerNorm(dynamic_dim)
        self.second_norm = LayerNorm(dim)
        self.output = xavier_linear(cells * dim, dim)
        self.output_norm = LayerNorm(dim)

    def forward(self, x: Tensor, pooled: Tensor) -> Tensor:
        """(B, N, C) encodings and (B, N, R, C) box features -> (B, N, C)."""
        first, second = self.filters(x).chunk(2, dim=-1)
        pooled = self.first_norm(pooled @ first.unflatten(-1, (x.shape[-1], -1))).relu()
        pooled = self.second_norm(pooled @ second.unflatten(-1, (-1, x.shape[-1]))).relu()
        return self.output_norm(self.output(pooled.flatten(2))).relu()


def _tower(dim: int, depth: int) -> nn.Sequential:
    tower = nn.Sequential()
    for _ in range(depth):
        linear = nn.Linear(dim, dim, bias=False)
        nn.init.xavier_uniform_(linear.weight)
        tower.extend([linear, LayerNorm(dim), nn.ReLU()])
    return tower


def apply_deltas(boxes: Tensor, deltas: Tensor) -> Tensor:
    """R-CNN's box transform with weights (2, 2, 1, 1)."""
    (centres, sides), (shifts, log_scales) = boxes.chunk(2, -1), deltas.chunk(2, -1)
    scales = log_scales.clamp(max=MAX_LOG_SCALE).exp()
    return torch.cat([centres + shifts / 2 * sides, sides * scales], dim=-1)


class Head(nn.Module):
    def __init__(
        self,
        *,
        dim: int,
        dynamic_dim: int,
        ffn_dim: int,
        attention_heads: int,
        cells: int,
        num_classes: int,
    ) -> None:
        super().__init__()
        self.self_attention = SelfAttention(dim, attention_heads)
        self.interaction = DynamicInteraction(dim, dynamic_dim, cells)
        self.interaction_norm = LayerNorm(dim)
        self.ffn = MLP(dim, ffn_dim, dim)
        self.ffn_norm = LayerNorm(dim)
        self.class_tower = _tower(dim, 1)
        self.box_tower = _tower(dim, 3)
        self.class_head = ClassHead(dim, num_classes)
        self.box_head = xavier_linear(dim, 4)
        # Proposals start unchanged; random steps would compound from head to head.
        nn.init.zeros_(self.box_head.weight)

    def forward(self, x: Tensor, boxes: Tensor, pooled: Tensor) -> Predictions:
        """Refine (B, N, C) encodings and their boxes; the new encodings are the `features`."""
        x = self.self_attention(x, x.new_zeros(()), AttentionBias(), None)
        x = self.interaction_norm(x + self.interaction(x, pooled))
        x = self.ffn_norm(x + self.ffn(x))
        boxes = apply_deltas(boxes, widen(self.box_head(self.box_tower(x))))
        return Predictions(self.class_head(self.class_tower(x)), boxes, features=x)
