"""Masks as products of embeddings with a feature map, whole or at points.

Shapes: D channels, P points. Points are (x, y), normalised over the unpadded image.
"""

from typing import NamedTuple

from torch import Tensor
from torch.nn import functional as F


class MaskFeatures(NamedTuple):
    """One image's F_mask.

    Attributes:
        values: (h, w, D), padded.
        extent: (2,) the share of its width and height that the image covers.
    """

    values: Tensor
    extent: Tensor

    def logits(self, embeddings: Tensor) -> Tensor:
        """Equation 23: (n, D) -> (n, 1, h, w)."""
        height, width, _ = self.values.shape
        return (embeddings @ self.values.flatten(0, 1).T).view(len(embeddings), 1, height, width)

    def at(self, points: Tensor) -> Tensor:
        """(D, P) features at (1, P, 2) points. Sampling is linear, so the product may follow it."""
        return sample_points(self.values.permute(2, 0, 1)[None], points * self.extent)[0]


def sample_points(maps: Tensor, points: Tensor) -> Tensor:
    """Bilinear samples of (n, C, h, w) maps at (n, P, 2) points in [0, 1]: (n, C, P)."""
    grid = 2 * points[:, None] - 1
    return F.grid_sample(maps, grid, padding_mode="border", align_corners=False)[:, :, 0]
