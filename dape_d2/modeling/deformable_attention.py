import math

import torch
from torch import Tensor, nn

from ..ops import deform_attn
from ..utils.precision import widen
from .layers import xavier_linear
from .pyramid import Pyramid


class DeformableAttention(nn.Module):
    """Each head of each query reads a few points a level, placed around the query's reference."""

    def __init__(self, dim: int, num_heads: int, num_levels: int, num_points: int) -> None:
        super().__init__()
        self.layout = (num_heads, num_levels, num_points)
        self.sampling_offsets = nn.Linear(dim, math.prod(self.layout) * 2)
        self.attention_weights = nn.Linear(dim, math.prod(self.layout))
        self.value_proj = xavier_linear(dim, dim)
        self.output_proj = xavier_linear(dim, dim)

        # Each head starts out looking along its own ray, at 1 to P pixels.
        angles = torch.arange(num_heads) * (2 * math.pi / num_heads)
        rays = torch.stack([angles.cos(), angles.sin()], dim=-1)
        rays = rays / rays.abs().amax(-1, keepdim=True)
        offsets = rays[:, None, None] * torch.arange(1, num_points + 1)[:, None]
        with torch.no_grad():
            self.sampling_offsets.bias.copy_(offsets.expand(*self.layout, 2).flatten())
            self.sampling_offsets.weight.zero_()
            self.attention_weights.weight.zero_()
            self.attention_weights.bias.zero_()

    def forward(
        self, queries: Tensor, references: Tensor, memory: Tensor, pyramid: Pyramid
    ) -> Tensor:
        """
        Args:
            queries: (B, N, C), position code included.
            references: from `Pyramid.to_levels`. With (B, N, L, 2) points, offsets count pixels;
                with (B, N, L, 4) cxcywh boxes, an offset of P reaches the box's edge.
            memory: (B, S, C).

        Returns:
            (B, N, C). The caller applies `output_proj`, along with its other row-wise work.
        """
        num_heads, _, num_points = self.layout
        value = pyramid.zero_padding(self.value_proj(memory)).unflatten(2, (num_heads, -1))
        weights = _softmax(widen(self.attention_weights(queries)).unflatten(2, (num_heads, -1)))
        if references.shape[-1] == 2:
            unit = pyramid.pixel_sizes[None, None]
        else:
            unit = references[..., 2:] / (2 * num_points)
        # Broadcasting along whole (L, P, 2) rows is far faster than along an innermost axis of 2.
        centre, unit = (
            x.repeat(1, 1, 1, num_points).flatten(2)[:, :, None]
            for x in (references[..., :2], unit)
        )
        offsets = widen(self.sampling_offsets(queries)).unflatten(2, (num_heads, -1))
        locations = torch.addcmul(centre, offsets, unit)
        shape = (*queries.shape[:2], *self.layout)
        return deform_attn(value, pyramid.shapes, locations.view(*shape, 2), weights.view(shape))


def _softmax(logits: Tensor) -> Tensor:
    # PyTorch's CPU kernel is eight times slower than this on rows shorter than a vector register.
    if logits.is_cpu and logits.shape[-1] < 16:
        powers = (logits - logits.detach().amax(-1, keepdim=True)).exp()
        return powers / powers.sum(-1, keepdim=True)
    return logits.softmax(-1)
