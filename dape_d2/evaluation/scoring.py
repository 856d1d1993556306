"""Scores of named detections on a user's data."""

import logging
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from ..data.dataset import Dataset
from ..utils.errors import DapeError
from .metrics import Detections, Metric, summarise
from .predictions import Row

logger = logging.getLogger(__name__)


def check_classes(dataset: Dataset, known: Collection[str]) -> None:
    """Refuse a model that could score on none of the data's objects."""
    present = [name for name, count in dataset.counts().items() if count]
    if not present:
        raise DapeError("The data has no objects to score against.")
    unknown = [name for name in present if name not in known]
    if unknown == present:
        raise DapeError(f"The model knows {list(known)}, but the data's objects are {present}.")
    if unknown:
        logger.warning("The model does not know %s. They score 0, and count in the means.", unknown)


def score(dataset: Dataset, rows: Sequence[Row], metric: Metric) -> dict[str, Any]:
    """Means over the classes that have objects, and the same for each of them in "per_class"."""
    labels = {name: label for label, name in enumerate(dataset.classes)}
    table = np.array(
        [(image, labels[name], *numbers) for image, name, *numbers in rows if name in labels], float
    ).reshape(-1, 7)
    images, classes = table[:, :2].T.astype(int)
    boxes = np.hstack([table[:, 3:5], table[:, 3:5] + table[:, 5:]])
    precision = metric(dataset, Detections(images, classes, table[:, 2], boxes))
    per_class = {name: summarise(row[None]) for name, row in zip(dataset.classes, precision)}
    scored = {name: scores for name, scores in per_class.items() if scores["AP"] is not None}
    return summarise(precision) | {"per_class": scored}
