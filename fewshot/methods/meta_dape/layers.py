"""How supports steer the decoder and name its predictions.

Shapes: B images, N queries, C their channels, W ways an episode, F a support's channels.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dape_d2.modeling.layers import LayerNorm, attention, xavier_linear
from dape_d2.utils.precision import autocast, widen
from dape_d2.utils.structures import Predictions


class SupportAttention(nn.Module):
    """Equation 24, followed by a residual and a norm.

    A query that resembles no support can attend to a learned background key, whose value is zero.
    """

    def __init__(self, dim: int, support_dim: int, num_heads: int) -> None:
        super().__init__()
        self.num_heads = num_heads
        self.query = xavier_linear(dim, dim)
        self.key_value = xavier_linear(support_dim, 2 * dim)
        self.background_key = nn.Parameter(torch.zeros(dim))
        self.output = xavier_linear(dim, dim)
        self.norm = LayerNorm(dim)

    def forward(self, x: Tensor, supports: Tensor) -> Tensor:
        """(B, N, C) queries and (B, W, F) supports, in any order -> (B, N, C)."""
        key, value = self.key_value(supports).chunk(2, dim=-1)
        key = torch.cat([key, self.background_key.to(key).expand(len(key), 1, -1)], dim=1)
        query, key, value = (
            part.unflatten(2, (self.num_heads, -1)).transpose(1, 2)
            for part in (self.query(x), key, F.pad(value, (0, 0, 0, 1)))
        )
        return self.norm(x + self.output(attention(query, key, value).transpose(1, 2).flatten(2)))


class QuerySimilarity(nn.Module):
    """Adds the scaled cosine of a query and each support to its class-agnostic logit."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.query = xavier_linear(dim, dim)
        self.support = xavier_linear(dim, dim)
        self.log_scale = nn.Parameter(torch.tensor(math.log(10)))

    def forward(self, predictions: Predictions, supports: Tensor) -> Predictions:
        """(..., B, N, 1) logits become (..., B, N, W)."""
        assert predictions.features is not None
        with autocast("fp32", supports.device):
            queries = F.normalize(self.query(widen(predictions.features)), dim=-1)
            cosines = queries @ F.normalize(self.support(supports), dim=-1).mT
        return predictions._replace(logits=predictions.logits + self.log_scale.exp() * cosines)


class TokenSimilarity(nn.Module):
    """For the pooled classifier: each backbone token's extent along each support's direction.

    It learns only the centre of the feature space and a scale, so nothing is particular to the
    base classes.
    """

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.centre = nn.Parameter(torch.zeros(dim))
        # Tokens are about sqrt(dim) long, so this too starts as ten times a cosine.
        self.log_scale = nn.Parameter(torch.tensor(math.log(10 / math.sqrt(dim))))

    def forward(self, tokens: Tensor, supports: Tensor) -> Tensor:
        """(B, H, W', F) tokens and (B, W, F) supports -> (B, H, W', W) logits."""
        directions = self.log_scale.exp() * F.normalize(supports - self.centre, dim=-1)
        logits = widen(tokens.flatten(1, 2) @ directions.mT.to(tokens))
        return (logits - (directions * self.centre).sum(-1)[:, None]).unflatten(
            1, tokens.shape[1:3]
        )
