"""A model's detections on labelled images, and its report on them."""

import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..data.dataset import Dataset, Record, image_of
from ..data.images import load_image, read_header
from ..data.origins import is_among
from ..evaluation import METRICS
from ..evaluation.predictions import Row
from ..evaluation.report import Report
from ..evaluation.scoring import check_classes, held_out, notes_on, with_images
from ..utils.errors import DapeError
from ..utils.progress import track
from .entries import to_rows
from .predictor import Predictor

logger = logging.getLogger(__name__)


class Finding(NamedTuple):
    row: Row
    runner_up: bool


def find_in(
    predictor: Predictor, record: Record, index: int, tiles: bool = True, pixels: Any = None
) -> list[Finding]:
    found = predictor.detect(image_of(record) if pixels is None else pixels, tiles, record)
    return [*map(Finding, ((index, *row) for row in to_rows(found)), found.runner_up.tolist())]


def find_all(predictor: Predictor, dataset: Dataset, tiles: bool = True) -> list[Finding]:
    """The very detections that `predictions.json` would hold for these images."""
    for record in dataset.records:  # a missing image should not come to light an hour later
        if "pixels" not in record:
            read_header(record["file_name"])
    records = enumerate(track(dataset.records, "Predicting"))
    images = ((record, index, tiles, load_image(image_of(record))) for index, record in records)
    found = predictor.map(lambda own: find_in(predictor, *own), images, lambda own: own[-1])
    return [finding for own in found for finding in own]


def to_report(
    dataset: Dataset, findings: Sequence[Finding], threshold: float, **more: Any
) -> Report:
    shown = [row for row, runner_up in findings if row[2] >= threshold and not runner_up]
    rows = [row for row, _ in findings]
    return Report(dataset=dataset, rows=rows, shown=shown, threshold=threshold, **more)


def evaluate(
    predictor: Predictor,
    dataset: Dataset,
    threshold: float | None = None,
    tiles: bool = True,
    metric: str = "coco",
    with_training_images: bool = False,
    find: Callable[[Predictor, Dataset, bool], list[Finding]] = find_all,
) -> Report:
    """On the labelled images, by default only on those that the model did not learn from."""
    if metric not in METRICS:
        raise DapeError(f"There is no metric {metric!r}; choose from {', '.join(METRICS)}.")
    threshold = predictor.threshold(threshold)
    marks, records = predictor.model.training_images, track(dataset.records, "Checking images")
    seen = {i for i, record in enumerate(records) if is_among(marks, record)} if marks else None
    if seen is None:
        logger.warning("The model does not know its training images. Are these others?")
    scored, counts = held_out(dataset, seen, with_training_images)
    check_classes(dataset := with_images(dataset, scored), predictor.classes)
    more = {"facts": counts, "notes": notes_on(counts, seen), "metric": METRICS[metric]}
    return to_report(dataset, find(predictor, dataset, tiles), threshold, **more)
