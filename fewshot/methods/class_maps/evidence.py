"""What the detector is shown of a class: similarities, which look the same for every class."""

from dataclasses import dataclass
from functools import cached_property

import torch
from detectron2.config import CfgNode
from torch import Tensor

from dape_d2.utils.precision import narrow, widen

from .geometry import log_sizes
from .refiner import CROP_SCALE, CUE_CELLS
from .space import Prototypes, unit
from .windows import crop_axis, gaussian

MAP_CHANNELS = 8


def crop_channels(cells: int) -> int:
    return 2 * cells**2 + 2 * cells + 4


@dataclass(frozen=True)
class Evidence:
    """A batch's similarities to all its classes.

    Attributes:
        tokens: (B, S, F) unit tokens, zero in the padding.
        prototypes: (B, K, ...).
        options: the config's `CLASS_MAPS` node.
    """

    tokens: Tensor
    grid: tuple[int, int]
    prototypes: Prototypes
    whitener: Tensor
    options: CfgNode

    def _against_tokens(self, vectors: Tensor) -> Tensor:
        """(B, n, F) -> (B, n, S)."""
        return widen(narrow(vectors) @ self.tokens.mT)

    @cached_property
    def maps(self) -> Tensor:
        """(B, K, S) class maps."""
        return self._against_tokens(self.prototypes.probes)

    def presence(self) -> Tensor:
        """(B, K) how likely each class is to be in the image, on the maps' scale."""
        return self.maps.amax(-1)

    def asked_maps(self, classes: Tensor) -> Tensor:
        """(B, W, S), of the (B, W) classes."""
        return self.maps.gather(1, classes[..., None].expand(-1, -1, self.maps.shape[-1]))

    def channels(self, classes: Tensor) -> Tensor:
        """(B, W, S, MAP_CHANNELS) for the (B, W) classes."""
        own, asked = self.asked_maps(classes), self.prototypes.take(classes)
        best = self.maps.amax(1, keepdim=True).clamp(min=0)
        second = (self.maps * (self.maps < best)).amax(1, keepdim=True).clamp(min=0)
        rival, peak = torch.where(own < best, best, second), own.amax(-1, keepdim=True)
        sharpness, floor = self.options.SHARPNESS, self.options.RIVAL_FLOOR
        # The image's own best tokens match the rest of their object better than supports do.
        self_support = unit(narrow((sharpness * own).softmax(-1)) @ self.tokens)
        channels = (
            own,
            rival,
            self._against_tokens(asked.directions @ self.whitener),
            self._against_tokens(self_support),
            own / peak.clamp(min=0.1),
            (sharpness * (own - rival.clamp(min=floor))).sigmoid(),
            peak.expand_as(own),
            asked.noise[..., None].expand_as(own),
        )
        return torch.stack([g * x for g, x in zip(self.options.MAP_GAINS, channels)], dim=-1)

    def crops(self, classes: Tensor, boxes: Tensor) -> Tensor:
        """(P, N, crop_channels) for (P, N, 4) boxes: is each a whole instance of its pair's class?

        It holds crops of the class map and of the likeness to the box's own content, where the
        image ends, the box's cosine with its class and with the best other one, and its size.
        """
        options = self.options
        content, maps, visible = self._around(
            classes, boxes, options.CROP_CELLS, options.CROP_SCALE
        )
        cosines = widen(unit(content @ self.whitener) @ self.prototypes.directions.mT)
        cosines = cosines.unflatten(1, (classes.shape[1], -1))  # (B, W, N, K)
        asked = classes[..., None, None] == torch.arange(cosines.shape[-1], device=boxes.device)
        contrast = torch.stack([(cosines * asked).sum(-1), (cosines * ~asked).amax(-1)], dim=-1)
        contrast = options.CROP_GAINS[2] * contrast.flatten(0, 1) - options.COSINE_OFFSET
        sizes = log_sizes(boxes, self.grid, options.ANCHOR_SIDE)
        return torch.cat([maps.flatten(2), visible, contrast, sizes], dim=-1)

    def cues(self, classes: Tensor, boxes: Tensor) -> Tensor:
        """The refiner's (B * N, 2, CUE_CELLS, CUE_CELLS), for (B, N) classes and their boxes."""
        maps = self._around(classes, boxes.flatten(0, 1)[:, None], CUE_CELLS, CROP_SCALE)[1]
        return maps[:, 0].unflatten(1, (2, CUE_CELLS))

    def _around(
        self, classes: Tensor, boxes: Tensor, cells: int, scale: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Each box's unit content, (B, W * N, F); its crops of the likeness to that and of the
        class map, (P, N, 2 * cells, cells); and how much of each column and row is in the image.
        """
        (height, width), own = self.grid, self.asked_maps(classes).flatten(0, 1)
        likeness_gain, map_gain, _ = self.options.CROP_GAINS
        # What is like the class counts more, so a box latches on to the object that it half holds.
        window = gaussian(boxes, self.grid, self.options.CONTENT_SIGMA)
        window = window * (own[:, None].clamp(min=0) + 0.05)
        content = unit(narrow(window).reshape(len(classes), -1, height * width) @ self.tokens)
        likeness = self._against_tokens(content).reshape(*boxes.shape[:2], height, width)

        across, visible_x = crop_axis(boxes, 0, width, cells, scale)
        down, visible_y = crop_axis(boxes, 1, height, cells, scale)
        with torch.autocast(boxes.device.type, enabled=False):  # too small to gain from 16 bits
            rows = (down.flatten(1, 2) @ own.unflatten(1, self.grid)).unflatten(1, down.shape[1:3])
            maps = torch.cat([likeness_gain * down @ likeness, map_gain * rows], dim=2) @ across.mT
        return content, maps, torch.cat([visible_x, visible_y], dim=-1)
