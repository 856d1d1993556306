"""The deformable encoder."""

import torch
from torch import Tensor, nn

from ..utils.precision import narrow
from .chunking import by_rows
from .deformable_layer import DeformableLayer, LayerShape
from .layers import MLP, LayerNorm, sine_embedding
from .pyramid import Pyramid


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
