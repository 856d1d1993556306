"""Scores of named detections on a user's data."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..data.dataset import Dataset, hash_images
from ..utils.errors import DapeError
from ..utils.files import image_marks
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


def training_images_in(dataset: Dataset, marks: Collection[int]) -> set[int] | None:
    """The indices of the records among a model's `training_images`; None if it knows none."""
    if not marks:
        return None
    own = image_marks(hash_images(dataset.records))
    return {index for index, mark in enumerate(own) if mark in marks}


def labelled(dataset: Dataset) -> Dataset:
    return with_images(dataset, images_to_score(dataset))


def images_to_score(dataset: Dataset, seen: Collection[int] = ()) -> list[int]:
    """The indices of the records that someone has labelled, and that are not among the `seen`."""
    records = dataset.records
    known = [i for i, r in enumerate(records) if r.get("background") or not r.get("unlabelled")]
    if len(known) < len(records):
        logger.warning(
            "%d images were never labelled, and are left out.", len(records) - len(known)
        )
    if left_out := [index for index in known if index in seen]:
        example = records[left_out[0]]["file_name"]
        if len(left_out) == len(known):
            raise DapeError(
                f"The model learned from all of these {len(known)} images, such as {example}. "
                "Score it on others, or pass --with-training-images for a score that is no test."
            )
        logger.warning(
            "The model learned from %d of the %d images, such as %s. They are left out.",
            *(len(left_out), len(known), example),
        )
    return [index for index in known if index not in seen]


def with_images(dataset: Dataset, images: Sequence[int]) -> Dataset:
    return replace(dataset, records=[dataset.records[index] for index in images])


def rows_of(rows: Sequence[Row], images: Sequence[int]) -> list[Row]:
    """The detections that go with the result of `with_images`."""
    places = {old: new for new, old in enumerate(images)}
    return [(places[row[0]], *row[1:]) for row in rows if row[0] in places]


def held_out(
    dataset: Dataset, seen: Collection[int] | None, with_seen: bool
) -> tuple[list[int], dict[str, int | None]]:
    """The images to score, and their counts. `seen` is None if unknown."""
    scored = images_to_score(dataset, () if with_seen else seen or ())
    trained = None if seen is None else len({*seen}.intersection(scored))
    return scored, {"images": len(scored), "training_images": trained}


def notes_on(counts: dict[str, int | None], seen: Collection[int] | None) -> list[str]:
    """What a reader should know of `held_out`'s result."""
    if trained := counts["training_images"]:
        return [f"Not a test score: the model learned from {trained} of these images."]
    return [f"Without the {len(seen)} images that the model learned from."] if seen else []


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
