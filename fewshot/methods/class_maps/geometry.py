"""What the sizes of a class's supports say about its other objects."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from dape_d2.modeling.layers import MLP


def log_sizes(boxes: Tensor, grid: Sequence[int], unit_side: float) -> Tensor:
    """The (..., 2) log widths and heights of normalised cxcywh boxes, in `unit_side` tokens."""
    return (torch.stack([boxes[..., 2] * grid[1], boxes[..., 3] * grid[0]], -1) / unit_side).log()


class Geometry(nn.Module):
    """Terms for each stage, from `Prototypes.shapes`. They all begin at zero."""

    def __init__(self, stem_dim: int, dim: int) -> None:
        super().__init__()
        self.for_encoder = nn.Linear(4, stem_dim, bias=False)
        self.for_anchors = nn.Linear(4, 2, bias=False)
        self.for_queries = MLP(4, dim, dim)
        for part in (self.for_encoder, self.for_anchors, self.for_queries.layers[-1]):
            for parameter in part.parameters():
                nn.init.zeros_(parameter)

    def compare(self, sizes: Tensor, shapes: Tensor) -> Tensor:
        """(P, N, C), from the queries' (P, N, 2) `log_sizes` and their classes' (P, 4) shapes."""
        usual, spread = shapes[:, None].expand(-1, sizes.shape[1], -1).chunk(2, dim=-1)
        return self.for_queries(2 * torch.cat([sizes - usual, spread], dim=-1))
