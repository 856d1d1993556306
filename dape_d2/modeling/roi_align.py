"""RoIAlign over a feature pyramid, on the deformable attention kernels.

It equals Detectron2's `ROIPooler` with "ROIAlignV2" and a sampling ratio of 2. On a CPU that one
runs on a single thread, channel by channel, in 32 bits only.
"""

import math
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn import functional as F

from ..ops import deform_attn
from .detector import FeatureMaps

SAMPLING_RATIO = 2
# FPN's rule: a box of this side belongs to the level of this stride.
CANONICAL_SIDE, CANONICAL_STRIDE = 224, 16


class RoIAlign:
    """Pools boxes from maps whose strides double from one to the next."""

    def __init__(self, features: FeatureMaps, resolution: int) -> None:
        maps, sizes, canvas = features
        self.resolution = resolution
        # The levels lie below one another in a single map, so each sample reads only its own.
        heights, width = [x.shape[2] for x in maps], maps[0].shape[3]
        self.shape = (sum(heights), width)
        padded = [F.pad(x.permute(0, 2, 3, 1), (0, 0, 0, width - x.shape[3])) for x in maps]
        self.value = torch.cat(padded, dim=1).flatten(1, 2)[:, :, None]
        self.finest_stride = canvas[1] / width
        tops = accumulate(heights, initial=0)
        # Each level's width, height, left and top.
        table = [[x.shape[3], x.shape[2], 0, top] for x, top in zip(maps, tops)]
        self.levels = torch.tensor(table, device=self.value.device)
        self.sizes = torch.tensor([size[::-1] for size in sizes], device=self.value.device)

    def __call__(self, boxes: Tensor) -> Tensor:
        """(B, N, 4) normalised cxcywh -> (B, N, resolution ** 2, C), without gradient to boxes."""
        centres, sides = (part * self.sizes[:, None] for part in boxes.detach().chunk(2, dim=-1))
        octaves = torch.log2(sides.prod(-1).abs().sqrt() / CANONICAL_SIDE + 1e-8)
        level = (octaves + math.log2(CANONICAL_STRIDE / self.finest_stride)).floor()
        level = level.nan_to_num().clamp(0, len(self.levels) - 1)
        limits, origins = self.levels[level.long()][..., None].chunk(2, dim=-2)

        count = self.resolution * SAMPLING_RATIO
        steps = (torch.arange(count, device=boxes.device, dtype=boxes.dtype) + 0.5) / count - 0.5
        strides = self.finest_stride * 2 ** level[..., None, None]
        positions = (
            centres[..., None] + sides[..., None] * steps
        ) / strides - 0.5  # (B, N, 2, count)
        # Up to a pixel beyond the map a sample reads the edge, and further out zero.
        inside = ((positions >= -1) & (positions <= limits)).to(boxes) / SAMPLING_RATIO
        positions = positions.clamp(min=0).minimum(limits - 1) + 0.5 + origins
        x, y = self._grid(positions[:, :, 0] / self.shape[1], positions[:, :, 1] / self.shape[0])
        across, down = self._grid(*inside.unbind(2))
        pooled = deform_attn(self.value, [self.shape], torch.stack([x, y], dim=-1), across * down)
        return pooled.unflatten(1, (boxes.shape[1], -1))

    def _grid(self, x: Tensor, y: Tensor) -> list[Tensor]:
        """(B, N, count) values along each axis -> (B, N * bins, 1, 1, samples) for the kernel."""
        x = x.unflatten(2, (1, self.resolution, 1, SAMPLING_RATIO))
        y = y.unflatten(2, (self.resolution, 1, SAMPLING_RATIO, 1))
        shape = (len(x), -1, 1, 1, SAMPLING_RATIO**2)
        return [values.reshape(shape) for values in torch.broadcast_tensors(x, y)]
