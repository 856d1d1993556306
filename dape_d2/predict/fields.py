"""Fields of `Instances` beyond tensors: class names, and masks kept within their bounds."""

import math
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch
from detectron2.structures import Instances


class Column(list):
    """A list that `Instances` can index, as it does its tensors."""

    def __getitem__(self, item: Any) -> Any:
        if isinstance(item, int):
            return super().__getitem__(item)
        rows = torch.arange(len(self))[item.cpu() if isinstance(item, torch.Tensor) else item]
        return Column(self[row] for row in rows.view(-1).tolist())


class Patch(NamedTuple):
    """A mask within its bounds. Hundreds of masks at a large image's size would not fit in memory.

    Attributes:
        values: (h, w) uint8, 0 or 255, at any resolution.
        rows, columns: the part of the image that they cover.
    """

    values: np.ndarray
    rows: slice
    columns: slice

    @classmethod
    def of(cls, mask: np.ndarray, window: tuple[int, int, int, int]) -> "Patch":
        """From a boolean mask that covers the (x0, y0, x1, y1) window of an image."""
        x, y, width, height = cv2.boundingRect(mask.view(np.uint8))
        left, top, right, bottom = window
        sx, sy = (right - left) / mask.shape[1], (bottom - top) / mask.shape[0]
        return cls(
            mask[y : y + height, x : x + width] * np.uint8(255),
            slice(top + round(y * sy), top + round((y + height) * sy)),
            slice(left + round(x * sx), left + round((x + width) * sx)),
        )

    def pixels(self) -> np.ndarray:
        """The boolean mask of `image[rows, columns]`."""
        size = (self.columns.stop - self.columns.start, self.rows.stop - self.rows.start)
        return (cv2.resize(self.values, size) if self.values.size else self.values) > 127

    def mask(self, size: tuple[int, int]) -> np.ndarray:
        """The boolean mask of the whole (height, width) image."""
        mask = np.zeros(size, bool)
        mask[self.rows, self.columns] = self.pixels()
        return mask

    def scaled(self, sx: float, sy: float) -> "Patch":
        """The same mask in a resized image."""
        if not self.values.size:
            return self
        rows, columns = (
            slice(math.floor(span.start * scale), math.ceil(span.stop * scale))
            for span, scale in ((self.rows, sy), (self.columns, sx))
        )
        return Patch(self.values, rows, columns)


NO_PATCH = Patch(np.zeros((0, 0), np.uint8), slice(0, 0), slice(0, 0))


def to_patches(masks: torch.Tensor, window: tuple[int, int, int, int]) -> Column:
    return Column(Patch.of(np.ascontiguousarray(mask), window) for mask in masks.cpu().numpy())


def patches_of(instances: Instances) -> Column:
    """The masks, in whichever form they are held; empty without masks."""
    if instances.has("pred_masks"):
        height, width = instances.image_size
        return to_patches(instances.pred_masks, (0, 0, width, height))
    return instances.get_fields().get("pred_patches", Column())
