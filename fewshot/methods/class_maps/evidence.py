"""What the detector is shown of a class: similarities, which look the same for every class."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from dape_d2.utils.precision import narrow, widen

from .space import Prototypes, unit
from .windows import crop_axis, gaussian

MAP_CHANNELS = 8
CROP_CELLS = 10
CROP_CHANNELS = 2 * CROP_CELLS**2 + 2 * CROP_CELLS + 4


@dataclass(frozen=True)
class Evidence:
    """A batch's similarities to all its classes. Constant factors bring each to about unit size.

    Attributes:
        tokens: (B, S, F) unit tokens, zero in the padding.
        prototypes: (B, K, ...).
    """

    tokens: Tensor
    grid: tuple[int, int]
    prototypes: Prototypes
    whitener: Tensor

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
        # The image's own best tokens match the rest of their object better than supports do.
        echo = self._against_tokens(unit(narrow((20 * own).softmax(-1)) @ self.tokens))
        channels = (
            5 * own,
            5 * rival,
            4.5 * self._against_tokens(asked.directions @ self.whitener),
            3 * echo,
            2 * own / peak.clamp(min=0.1),
            2 * (20 * (own - rival.clamp(min=0.15))).sigmoid(),
            5 * peak.expand_as(own),
            asked.noise[..., None].expand_as(own),
        )
        return torch.stack(channels, dim=-1)

    def crops(self, classes: Tensor, boxes: Tensor) -> Tensor:
        """(P, N, CROP_CHANNELS) for (P, N, 4) boxes: is each a whole instance of its pair's class?

        It holds crops of the class map and of the likeness to the box's own content, where the
        image ends, the box's cosine with its class and with the best other one, and its size.
        """
        (height, width), (images, ways) = self.grid, classes.shape
        own = self.asked_maps(classes).flatten(0, 1)
        # What is like the class counts more, so a box latches on to the object that it half holds.
        window = gaussian(boxes, self.grid, 0.25) * (own[:, None].clamp(min=0) + 0.05)
        content = unit(narrow(window).reshape(images, -1, height * width) @ self.tokens)
        likeness = self._against_tokens(content).reshape(*boxes.shape[:2], height, width)

        cosines = widen(unit(content @ self.whitener) @ self.prototypes.directions.mT)
        cosines = cosines.unflatten(1, (ways, -1))  # (B, W, N, K)
        asked = classes[..., None, None] == torch.arange(cosines.shape[-1], device=boxes.device)
        verdict = torch.stack([(cosines * asked).sum(-1), (cosines * ~asked).amax(-1)], dim=-1)

        across, visible_x = crop_axis(boxes, 0, width, CROP_CELLS)
        down, visible_y = crop_axis(boxes, 1, height, CROP_CELLS)
        with torch.autocast(boxes.device.type, enabled=False):  # too small to gain from 16 bits
            rows = (down.flatten(1, 2) @ own.unflatten(1, self.grid)).unflatten(1, down.shape[1:3])
            crops = torch.cat([2 * down @ likeness, 3 * rows], dim=2) @ across.mT
        sizes = torch.stack([boxes[..., 2] * width, boxes[..., 3] * height], dim=-1)
        parts = (visible_x, visible_y, 10 * verdict.flatten(0, 1) - 4, (sizes / 6).log())
        return torch.cat([crops.flatten(2), *parts], dim=-1)
