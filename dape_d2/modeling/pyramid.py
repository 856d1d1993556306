"""The geometry of padded, flattened multi-scale features.

Shapes: B images, L levels, S tokens over all levels, C channels.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from ..utils.distributed import pad_like_others
from ..utils.tracing import is_exporting, to_tensor


@dataclass(frozen=True)
class Pyramid:
    """Where each token lies. Normalised coordinates run from 0 to 1 over the *unpadded* image.

    Attributes:
        shapes: each level's padded (height, width).
        levels: (S,) each token's level.
        centres: (B, S, 2) normalised (x, y) of each token's centre.
        padding: (B, S) true for tokens beyond the image, or None if there are none.
        valid_ratios: (B, L, 2) the share of each level's (width, height) that the image covers.
        pixel_sizes: (L, 2) one token's (width, height), as a share of its padded level.
    """

    shapes: list[tuple[int, int]]
    levels: Tensor
    centres: Tensor
    padding: Tensor | None
    valid_ratios: Tensor
    pixel_sizes: Tensor

    @classmethod
    def of(
        cls,
        shapes: Sequence[tuple[int, int]],
        image_sizes: Sequence[Sequence[int]],
        canvas: Sequence[int],
        like: Tensor,
    ) -> "Pyramid":
        """Lay out levels of the given shapes over (height, width) images padded to `canvas`."""
        level_sizes = to_tensor(shapes).flip(-1)  # (L, 2) as (x, y)
        sizes, canvas_size = to_tensor(image_sizes).flip(-1), to_tensor(canvas).flip(-1)
        # A token counts as image if its top-left corner does: a nearest-resized padding mask.
        valid = (sizes[:, None] * level_sizes + canvas_size - 1) // canvas_size  # (B, L, 2)
        cells, levels = _cells(shapes)
        padding = (cells >= valid[:, levels]).any(-1)
        valid = valid.to(like)
        return cls(
            shapes=list(shapes),
            levels=levels.to(like.device),
            centres=(cells.to(like) + 0.5) / valid[:, levels],
            padding=padding.to(like.device) if is_exporting() or padding.any() else None,
            valid_ratios=valid / level_sizes.to(like),
            pixel_sizes=1 / level_sizes.to(like),
        )

    @classmethod
    def unpadded(cls, shapes: Sequence[tuple[int, int]], like: Tensor) -> "Pyramid":
        """For any number of images that fill their levels."""
        (cells, levels), sizes = _cells(shapes), to_tensor(shapes).flip(-1).to(like)
        levels = levels.to(like.device)
        return cls(
            shapes=list(shapes),
            levels=levels,
            centres=((cells.to(like) + 0.5) / sizes[levels])[None],
            padding=None,
            valid_ratios=like.new_ones(1, len(shapes), 2),
            pixel_sizes=1 / sizes,
        )

    def to_levels(self, coordinates: Tensor) -> Tensor:
        """(B, N, 2 or 4) normalised points or boxes -> (B, N, L, 2 or 4) on the padded levels."""
        ratios = self.valid_ratios.repeat(1, 1, coordinates.shape[-1] // 2)
        return coordinates[:, :, None] * ratios[:, None]

    def zero_padding(self, tokens: Tensor) -> Tensor:
        """Zero the padded ones of (B, S, C) tokens."""
        # A product is several times faster than masked_fill, whose CPU kernel is not vectorised.
        return tokens if self.padding is None else tokens * (~self.padding[..., None]).to(tokens)

    def finest(self, tokens: Tensor) -> Tensor:
        """(B, S, C) tokens -> the first level's (B, C, H, W) map."""
        height, width = self.shapes[0]
        return tokens[:, : height * width].unflatten(1, (height, width)).permute(0, 3, 1, 2)


def _cells(shapes: Sequence[tuple[int, int]]) -> tuple[Tensor, Tensor]:
    """Each token's (S, 2) column and row, and its (S,) level."""
    grids = (torch.meshgrid(*map(torch.arange, shape), indexing="ij") for shape in shapes)
    cells = [torch.stack([x, y], dim=-1).flatten(0, 1) for y, x in grids]
    return torch.cat(cells), torch.cat([torch.full_like(x[:, 0], i) for i, x in enumerate(cells)])


def pad_maps(maps: Sequence[Tensor], training: bool) -> Tensor:
    """Zero-pad (h, w, C) maps at the bottom and right into one channels-last (B, C, H, W)."""
    height, width = (max(x.shape[axis] for x in maps) for axis in (0, 1))
    padded = [F.pad(x, (0, 0, 0, width - x.shape[1], 0, height - x.shape[0])) for x in maps]
    batch = torch.stack(padded).permute(0, 3, 1, 2)
    return pad_like_others(batch) if training else batch
