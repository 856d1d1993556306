"""What every metric takes and gives."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..data.dataset import Dataset

IOU_THRESHOLDS = np.arange(50, 100, 5) / 100


class Detections(NamedTuple):
    """N detections on a `Dataset`.

    Attributes:
        images: (N,) indices into its records.
        classes: (N,) indices into its classes.
        scores: (N,).
        boxes: (N, 4) zero-based (x0, y0, x1, y1) pixel edges.
    """

    images: np.ndarray
    classes: np.ndarray
    scores: np.ndarray
    boxes: np.ndarray

    def take(self, chosen: np.ndarray) -> "Detections":
        return Detections(*(column[chosen] for column in self))


# Returns average precision in percent, as (classes, sizes, IOU_THRESHOLDS); NaN without objects.
# The first size is "all". COCO's small, medium and large may follow.
Metric = Callable[[Dataset, Detections], np.ndarray]


def summarise(precision: np.ndarray, prefix: str = "") -> dict[str, float | None]:
    """Means over those rows of a `Metric` that have objects; None if none has."""
    columns = {"AP": precision[:, 0], "AP50": precision[:, 0, 0], "AP75": precision[:, 0, 5]}
    columns |= dict(zip(("APs", "APm", "APl"), precision.swapaxes(0, 1)[1:]))
    return {
        prefix + name: None if np.isnan(values).all() else float(np.nanmean(values))
        for name, values in columns.items()
    }
