"""Masks as polygons, which are (n, 2) arrays of x and y on the pixels' edges."""

from functools import reduce

import cv2
import numpy as np
from pycocotools import mask as mask_util
from scipy.spatial import KDTree

from ...data.dataset import Record

# In pixels: just enough to turn a staircase into a line.
TOLERANCE = 0.75
# Thinner shapes, by their area over their outline's length, keep every corner.
MIN_THICKNESS = 4


def corners(detection: Record) -> list[float]:
    """(x0, y0, x1, y1)."""
    x, y, width, height = detection["bbox"]
    return [x, y, round(x + width, 2), round(y + height, 2)]


def to_polygons(detection: Record) -> list[np.ndarray]:
    """One for each piece of its mask, with the holes joined to it. An empty mask gives the box."""
    x, y, width, height = map(int, mask_util.toBbox(detection["segmentation"]))
    if not width:
        x0, y0, x1, y1 = corners(detection)
        return [np.array([[x0, y0], [x1, y0], [x1, y1], [x0, y1]])]
    patch = mask_util.decode(detection["segmentation"])[y : y + height, x : x + width]
    # OpenCV follows the pixels' centres. At twice the size, those round to their edges.
    doubled = patch.repeat(2, 0).repeat(2, 1)
    contours, tree = cv2.findContours(doubled, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    rings = [_simplified((contour + 1) // 2) + np.array([x, y]) for contour in contours]
    parents = tree[0, :, 3]
    return [
        reduce(_joined, (rings[hole] for hole in np.flatnonzero(parents == index)), rings[index])
        for index in np.flatnonzero(parents < 0)
    ]


def spanning(polygons: list[np.ndarray], box: list[float]) -> np.ndarray:
    """A single polygon whose bounds are the box, for a format that has no other place for it."""
    ring = np.clip(reduce(_joined, polygons).astype(float), box[:2], box[2:])
    for side, edge in enumerate(box):
        nearest = int(np.abs(ring[:, side % 2] - edge).argmin())
        tip = ring[nearest].copy()
        if tip[side % 2] != edge:
            tip[side % 2] = edge
            ring = np.insert(ring, nearest, [ring[nearest], tip], axis=0)
    return ring


def _simplified(contour: np.ndarray) -> np.ndarray:
    is_thick = cv2.contourArea(contour) > MIN_THICKNESS * cv2.arcLength(contour, True)
    return cv2.approxPolyDP(contour, TOLERANCE if is_thick else 0, True)[:, 0]


def _joined(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """By a line there and back between their nearest corners, which encloses nothing."""
    distances, nearest = KDTree(one).query(other)
    end = int(distances.argmin())
    start = nearest[end]
    return np.vstack([one[: start + 1], other[end:], other[: end + 1], one[start:]])
