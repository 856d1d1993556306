"""Scores of named detections on a user's data."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import replace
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


def unseen_images(dataset: Dataset, seen: Collection[int], keep_seen: bool) -> list[int]:
    """The indices of the records to score, given those that the model learned from."""
    count = len(dataset.records)
    if seen and not keep_seen:
        example = dataset.records[min(seen)]["file_name"]
        if len(seen) == count:
            raise DapeError(
                f"The model learned from all of these {count} images, such as {example}. Score it "
                "on others, or pass --with-training-images for a score that is no test."
            )
        logger.warning(
            "The model learned from %d of the %d images, such as %s. They are left out.",
            *(len(seen), count, example),
        )
    return [index for index in range(count) if keep_seen or index not in seen]


def with_images(
    dataset: Dataset, images: Sequence[int], rows: Sequence[Row] = ()
) -> tuple[Dataset, Sequence[Row]]:
    """The data and the detections of only these records."""
    if len(images) == len(dataset.records):
        return dataset, rows
    places = {old: new for new, old in enumerate(images)}
    kept = [(places[image], *rest) for image, *rest in rows if image in places]
    return replace(dataset, records=[dataset.records[index] for index in images]), kept


def to_detections(dataset: Dataset, rows: Sequence[Row]) -> Detections:
    """Those of the data's classes."""
    labels = {name: label for label, name in enumerate(dataset.classes)}
    table = np.array(
        [(image, labels[name], *numbers) for image, name, *numbers in rows if name in labels], float
    ).reshape(-1, 7)
    images, classes = table[:, :2].T.astype(int)
    boxes = np.hstack([table[:, 3:5], table[:, 3:5] + table[:, 5:]])
    return Detections(images, classes, table[:, 2], boxes)


def score(dataset: Dataset, rows: Sequence[Row], metric: Metric) -> dict[str, Any]:
    """Means over the classes that have objects, and the same for each of them in "per_class"."""
    precision = metric(dataset, to_detections(dataset, rows))
    per_class = {name: summarise(row[None]) for name, row in zip(dataset.classes, precision)}
    scored = {name: scores for name, scores in per_class.items() if scores["AP"] is not None}
    return summarise(precision) | {"per_class": scored}
