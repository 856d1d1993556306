"""Detection in a large image through overlapping windows."""

import math
from collections.abc import Sequence
from itertools import product

import numpy as np
import torch
from detectron2.structures import Instances

from .fields import Column

# (x0, y0, x1, y1) in the image's pixels.
Window = tuple[int, int, int, int]

# An image is tiled if its long side exceeds this many tiles.
MIN_TILES_ACROSS = 2.5
# Tiles grow until there are no more than this.
MAX_TILES = 48
# So every object of up to this fraction of a tile is whole in one of them.
OVERLAP = 0.25
# Larger objects are left to tiles this many times the size, and in the end to the whole image.
LEVEL_STEP = 3
# A box that ends within this fraction of a tile from its edge is taken as cut by it.
EDGE = 0.015
DUPLICATE_IOU = 0.5
FRAGMENT_INSIDE = 0.8


def plan_windows(height: int, width: int, tile_size: int) -> list[Window]:
    """The whole image, and then its tiles if it is large enough to need any."""
    windows, long_side = [(0, 0, width, height)], max(height, width)
    if long_side <= MIN_TILES_ACROSS * tile_size:
        return windows
    while _count(height, tile_size) * _count(width, tile_size) > MAX_TILES:
        tile_size = math.ceil(1.05 * tile_size)
    while long_side > 1.5 * tile_size:
        spans = product(_spans(height, tile_size), _spans(width, tile_size))
        windows += [(x0, y0, x1, y1) for (y0, y1), (x0, x1) in spans]
        tile_size *= LEVEL_STEP
    return windows


def _count(side: int, tile_size: int) -> int:
    return 1 + max(0, math.ceil((side - tile_size) / (tile_size * (1 - OVERLAP))))


def _spans(side: int, tile_size: int) -> list[tuple[int, int]]:
    size = min(side, tile_size)
    starts = np.linspace(0, side - size, _count(side, tile_size)).round().astype(int)
    return [(start, start + size) for start in starts.tolist()]


def merge(found: Sequence[Instances], windows: Sequence[Window]) -> Instances:
    """One detection an object, best first.

    Args:
        found: each window's detections, in the image's pixels.
        windows: as `plan_windows` gives them.
    """
    if len(found) == 1:
        return found[0]
    merged = Instances.cat(list(found))
    if merged.has("pred_patches"):
        merged.pred_patches = Column(merged.pred_patches)
    boxes, classes = merged.pred_boxes.tensor.numpy(), merged.pred_classes.numpy()
    sources = np.repeat(np.arange(len(found)), [len(part) for part in found])
    views = _clear_views(np.array(windows, float))[sources]
    order = np.argsort(-merged.scores.numpy(), kind="stable")
    order = order[_within(boxes, views)[order]]
    kept = np.zeros(len(boxes), bool)
    for label in np.unique(classes):
        rest = order[classes[order] == label]
        while len(rest):
            best, rest = rest[0], rest[1:]
            kept[best] = True
            repeats = _repeats(boxes[best], boxes[rest], views[rest])
            # What overlaps within one window is the model's own business, as it is without tiles.
            rest = rest[~repeats | (sources[rest] == sources[best])]
    return merged[torch.from_numpy(order[kept[order]])]


def _clear_views(windows: np.ndarray) -> np.ndarray:
    """Where in each window an object is surely not cut. The image's own edges cut nothing."""
    margins = EDGE * (windows[:, 2:] - windows[:, :2]).max(1, keepdims=True)
    inwards = np.array([1, 1, -1, -1])
    return np.where(windows == windows[0], -np.inf * inwards, windows + margins * inwards)


def _within(boxes: np.ndarray, views: np.ndarray) -> np.ndarray:
    return ((boxes[..., :2] >= views[:, :2]) & (boxes[..., 2:] <= views[:, 2:])).all(1)


def _repeats(box: np.ndarray, others: np.ndarray, views: np.ndarray) -> np.ndarray:
    """Which others are the box again, or a part of it seen by a window that could not hold it."""
    sides = np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2])
    shared, areas = sides.clip(0).prod(1), (others[:, 2:] - others[:, :2]).prod(1)
    duplicates = shared > DUPLICATE_IOU * ((box[2:] - box[:2]).prod() + areas - shared)
    return duplicates | (shared > FRAGMENT_INSIDE * areas) & ~_within(box, views)
