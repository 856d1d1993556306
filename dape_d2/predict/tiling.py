"""Detection in a large image through overlapping windows."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.structures import Instances

from .fields import Column

# (x0, y0, x1, y1) in the image's pixels.
Window = tuple[int, int, int, int]
PROBES = 2


@dataclass(frozen=True, kw_only=True)
class Tiling:
    """`TEST.TILE_SIZE` and the keys of `TEST.TILES`, which the config's defaults describe."""

    size: int
    min_across: float
    max_count: int
    overlap: float
    level_step: int
    edge: float
    duplicate_iou: float
    fragment_inside: float
    always: bool
    min_gain: float
    min_increase: float

    @classmethod
    def from_config(cls, cfg: CfgNode) -> "Tiling":
        options = {key.lower(): value for key, value in cfg.TEST.TILES.items()}
        options["always"] &= cfg.TEST.TILE_SIZE > 0
        return cls(size=cfg.TEST.TILE_SIZE or cfg.INPUT.MAX_SIZE_TEST, **options)

    @classmethod
    def for_training(cls, cfg: CfgNode) -> "Tiling":
        """Only the tiles that prediction always uses."""
        tiling = cls.from_config(cfg)
        return tiling if tiling.always else replace(tiling, size=0)

    def search(
        self,
        height: int,
        width: int,
        detect: Callable[[Window], Instances],
        threshold: float,
        each: Callable[..., Iterable[Instances]] = map,
    ) -> Instances:
        """An image's detections, from those of its windows.

        A large image may be a wider scene than those that the model learned from, or the same
        scene in more pixels. It is taken at the scale at which its objects are clearer.

        Args:
            each: how to `map` over many windows.
        """
        windows, detect = self.windows(height, width), functools.cache(detect)
        whole, *tiles = windows
        if not tiles:
            return detect(whole)
        if not self.always:
            found = detect(whole)
            # If the whole shows something, a closer look at just that tells.
            probes = _around(found, tiles) if (found.scores >= threshold).any() else tiles
            if not self._show_more(dict(zip(probes, each(detect, probes))), found, threshold):
                return found
        return self.merge([*each(detect, windows)], windows)

    def _show_more(
        self, by_tile: Mapping[Window, Instances], found: Instances, threshold: float
    ) -> bool:
        """Whether tiles show objects more clearly than the whole image, or far more as clearly."""
        height, width = found.image_size
        views = _clear_views(np.array([(0, 0, width, height), *by_tile], float), self.edge)[1:]
        uncut = [
            own.scores.numpy()[_within(own.pred_boxes.tensor.numpy(), view[None])]
            for own, view in zip(by_tile.values(), views)
        ]
        scores = np.concatenate(uncut)
        gain = scores.max(initial=0) - found.scores.numpy().max(initial=0)
        centres = found.pred_boxes.get_centers()[found.scores >= threshold].numpy()
        there = sum(_within(np.tile(centres, 2), view[None]).sum() for view in views)
        more = (scores >= threshold).sum() > self.min_increase * (there + 1)
        return bool(gain > self.min_gain or (more and gain > -self.min_gain))

    def windows(self, height: int, width: int) -> list[Window]:
        """The whole image, and then its tiles if it is large enough to need any."""
        windows, long_side, size = [(0, 0, width, height)], max(height, width), self.size
        if not size or long_side <= self.min_across * size:
            return windows
        while self._count(height, size) * self._count(width, size) > self.max_count:
            size = math.ceil(1.05 * size)
        while long_side > 1.5 * size:
            spans = product(self._spans(height, size), self._spans(width, size))
            windows += [(x0, y0, x1, y1) for (y0, y1), (x0, x1) in spans]
            size *= self.level_step
        return windows

    def merge(self, found: Sequence[Instances], windows: Sequence[Window]) -> Instances:
        """One detection an object, best first.

        Args:
            found: each of the `windows`' detections, in the image's pixels.
        """
        merged = Instances.cat(list(found))
        if merged.has("pred_patches"):
            merged.pred_patches = Column(merged.pred_patches)
        boxes, classes = merged.pred_boxes.tensor.numpy(), merged.pred_classes.numpy()
        sources = np.repeat(np.arange(len(found)), [len(part) for part in found])
        views = _clear_views(np.array(windows, float), self.edge)[sources]
        order = np.argsort(-merged.scores.numpy(), kind="stable")
        order = order[_within(boxes, views)[order]]
        kept = np.zeros(len(boxes), bool)
        for label in np.unique(classes):
            rest = order[classes[order] == label]
            while len(rest):
                best, rest = rest[0], rest[1:]
                kept[best] = True
                repeats = self._repeats(boxes[best], boxes[rest], views[rest])
                # What overlaps within one window is the model's own business, as without tiles.
                rest = rest[~repeats | (sources[rest] == sources[best])]
        return merged[torch.from_numpy(order[kept[order]])]

    def _count(self, side: int, size: int) -> int:
        return 1 + max(0, math.ceil((side - size) / (size * (1 - self.overlap))))

    def _spans(self, side: int, tile_size: int) -> list[tuple[int, int]]:
        size = min(side, tile_size)
        starts = np.linspace(0, side - size, self._count(side, tile_size)).round().astype(int)
        return [(start, start + size) for start in starts.tolist()]

    def _repeats(self, box: np.ndarray, others: np.ndarray, views: np.ndarray) -> np.ndarray:
        """Which others are the box again, or a part of it seen by a window too small for it."""
        sides = np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2])
        shared, areas = sides.clip(0).prod(1), (others[:, 2:] - others[:, :2]).prod(1)
        duplicates = shared > self.duplicate_iou * ((box[2:] - box[:2]).prod() + areas - shared)
        return duplicates | (shared > self.fragment_inside * areas) & ~_within(box, views)


def _around(found: Instances, tiles: Sequence[Window]) -> list[Window]:
    """The smallest tiles on the best few detections."""
    corners = np.array(tiles, float).reshape(-1, 2, 2)
    sides = np.ptp(corners, axis=1).max(1)
    centres = found.pred_boxes.get_centers()[:PROBES, None].numpy()
    distances = np.abs(centres - corners.mean(1)).max(-1)
    return [tiles[i] for i in np.where(sides == sides.min(), distances, np.inf).argmin(1)]


def _clear_views(windows: np.ndarray, edge: float) -> np.ndarray:
    """Where in each window an object is surely not cut. The image's own edges cut nothing."""
    margins = edge * (windows[:, 2:] - windows[:, :2]).max(1, keepdims=True)
    inwards = np.array([1, 1, -1, -1])
    return np.where(windows == windows[0], -np.inf * inwards, windows + margins * inwards)


def _within(boxes: np.ndarray, views: np.ndarray) -> np.ndarray:
    return ((boxes[..., :2] >= views[:, :2]) & (boxes[..., 2:] <= views[:, 2:])).all(1)
