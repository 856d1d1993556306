"""Content queries for the decoder: the Shifted Query Sampler and the baseline it replaces."""

import torch
from torch import Tensor, nn

from ..ops import deform_attn
from ..utils.precision import widen
from .layers import xavier_linear
from .pyramid import Pyramid


class LearnedQueries(nn.Module):
    """One embedding for each proposal rank, whatever the image shows."""

    def __init__(self, dim: int, num_queries: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(num_queries, dim)

    def forward(self, memory: Tensor, pyramid: Pyramid, proposals: Tensor) -> Tensor:
        """(B, S, C) memory and (B, N, 4) normalised cxcywh proposals -> (B, N, C) queries."""
        ranks = torch.arange(proposals.shape[1], device=proposals.device)
        return self.embedding(ranks).expand(len(proposals), -1, -1)


class ShiftedQuerySampler(LearnedQueries):
    """Reads each content query where its proposal points, not where its token lay.

    The spatial shift (equation 2) moves the sample to the refined box's centre, and the
    cross-scale shift (equation 4) repeats it on every level. Equation 5 adds the embedding.
    """

    def __init__(self, dim: int, num_queries: int, num_levels: int) -> None:
        super().__init__(dim, num_queries)
        # The per-level matrices W_l side by side.
        self.level_projection = xavier_linear(num_levels * dim, dim)
        self.embedding_projection = xavier_linear(dim, dim)

    def forward(self, memory: Tensor, pyramid: Pyramid, proposals: Tensor) -> Tensor:
        centres = pyramid.to_levels(proposals[..., :2])  # (B, N, L, 2)
        batch, count, levels = centres.shape[:3]
        # As deformable attention: one query for each proposal and level, weighing that level alone.
        layout = (batch, count * levels, 1, levels, 1)
        locations = centres.repeat_interleave(levels, dim=1).view(*layout, 2)
        weights = torch.eye(levels, device=memory.device).repeat(batch * count, 1).view(layout)
        value = pyramid.zero_padding(memory)[:, :, None]
        samples = deform_attn(value, pyramid.shapes, locations, weights)
        content = self.level_projection(samples.reshape(batch, count, -1))
        embedding = self.embedding_projection(super().forward(memory, pyramid, proposals))
        return widen(content) + embedding
