"""The one-to-one decoder with iterative box refinement."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..utils.structures import Predictions
from .chunking import recomputed
from .deformable_layer import DeformableLayer, LayerShape
from .denoising import PUBLIC
from .layers import (
    MLP,
    BoxHead,
    ClassHead,
    LayerNorm,
    attention,
    inverse_sigmoid,
    sine_embedding,
    xavier_linear,
)
from .position_encoder import AttentionBias, frozen_term
from .pyramid import Pyramid

# Updates the (B, N, C) queries at their (B, N, 4) boxes, after the given layer's self-attention.
Context = Callable[[int, Tensor, Tensor], Tensor]


def _in_logit_space(boxes: Tensor, deltas: Tensor) -> Tensor:
    """Equation 22."""
    return (deltas + inverse_sigmoid(boxes)).sigmoid()


def _biased_attention(
    query: Tensor, key: Tensor, value: Tensor, bias: AttentionBias, groups: Tensor | None
) -> Tensor:
    """The only place where N x N tensors are made from boxes and groups."""
    dense = bias.dense if bias.frozen is None else frozen_term(*bias.frozen)[:, None]
    if groups is not None:
        blocked = (groups != PUBLIC) & (groups[:, None] != groups)
        dense = torch.where(blocked, -torch.inf, query.new_zeros(()) if dense is None else dense)
    return attention(query, key, value, dense, scale=1.0)


class SelfAttention(nn.Module):
    """Equation 9, followed by a residual and a norm."""

    def __init__(self, dim: int, num_heads: int) -> None:
        super().__init__()
        self.num_heads = num_heads
        self.query_key = xavier_linear(dim, 2 * dim)
        self.value = xavier_linear(dim, dim)
        self.output = xavier_linear(dim, dim)
        self.norm = LayerNorm(dim)

    def forward(
        self, x: Tensor, position: Tensor, bias: AttentionBias, groups: Tensor | None
    ) -> Tensor:
        """`x` and `position` are (B, N, C); `groups` is as in `Decoder.forward`."""
        query, key, value = (
            part.unflatten(2, (self.num_heads, -1)).transpose(1, 2)
            for part in (*self.query_key(x + position).chunk(2, dim=-1), self.value(x))
        )
        head_dim = query.shape[-1]
        query = query * head_dim**-0.5
        if bias.factors is not None:
            # Extra channels add the factors' product to the logits without it ever being stored.
            # Fused kernels want the values just as wide.
            query, key = (torch.cat(pair, dim=-1) for pair in zip((query, key), bias.factors))
            value = F.pad(value, (0, query.shape[-1] - head_dim))
        inputs = (query, key, value, bias, groups)
        # Recomputed in the backward pass, so that stored memory stays linear in N.
        linear = bias.dense is None
        mixed = recomputed(_biased_attention, *inputs) if linear else _biased_attention(*inputs)
        return self.norm(x + self.output(mixed[..., :head_dim].transpose(1, 2).flatten(2)))


class DecoderLayer(nn.Module):
    """The parts that layers do not share."""

    def __init__(self, shape: LayerShape, num_classes: int) -> None:
        super().__init__()
        self.self_attention = SelfAttention(shape.dim, shape.num_heads)
        self.cross = DeformableLayer(shape)
        self.class_head = ClassHead(shape.dim, num_classes)
        self.box_head = BoxHead(shape.dim)


class Decoder(nn.Module):
    def __init__(
        self,
        shape: LayerShape,
        num_layers: int,
        num_classes: int,
        position_encoder: nn.Module | None = None,
        refine: Callable[[Tensor, Tensor], Tensor] = _in_logit_space,
    ) -> None:
        """`refine` applies a box head's output to boxes."""
        super().__init__()
        self.refine = refine
        dim = shape.dim
        self.layers = nn.ModuleList(DecoderLayer(shape, num_classes) for _ in range(num_layers))
        self.position_mlp = MLP(2 * dim, dim, dim)
        self.position_scale = MLP(dim, dim, dim)
        self.position_encoder = position_encoder
        self.norm = LayerNorm(dim)

    def forward(
        self,
        queries: Tensor,
        boxes: Tensor,
        memory: Tensor,
        pyramid: Pyramid,
        groups: Tensor | None = None,
        context: Context | None = None,
    ) -> Predictions:
        """
        Args:
            queries: (B, N, C) content queries.
            boxes: (B, N, 4) normalised cxcywh starting boxes, without gradient.
            groups: (N,) labels. Unless it is `PUBLIC`, only its own group attends to a query.

        Returns:
            Every layer's predictions, stacked on a new first axis.
        """
        logits, features, stages = [], [], [boxes]
        for index, layer in enumerate(self.layers):
            assert isinstance(layer, DecoderLayer)
            references = pyramid.to_levels(boxes.detach())
            # Equation 3, on (y, x, w, h).
            code = sine_embedding(references[:, :, 0, [1, 0, 2, 3]], queries.shape[-1] // 2)
            position, bias = self.position_mlp(code), AttentionBias()
            if index > 0:
                position = position * self.position_scale(queries)
                if self.position_encoder is not None:
                    bias = self.position_encoder(stages[-2].detach(), stages[-1].detach())
            queries = layer.self_attention(queries, position, bias, groups)
            if context:
                queries = context(index, queries, boxes.detach())
            queries = layer.cross(queries, position, references, memory, pyramid)

            # Equations 21 and 22. `boxes` keeps its gradient here, so that a layer's loss also
            # trains the refinement before it ("look forward twice").
            normed = self.norm(queries)
            features.append(normed)
            logits.append(layer.class_head(normed))
            stages.append(self.refine(boxes, layer.box_head(normed)))
            if index + 1 < len(self.layers):
                boxes = self.refine(boxes.detach(), layer.box_head(queries))
        return Predictions(
            torch.stack(logits), torch.stack(stages[1:]), features=torch.stack(features)
        )
