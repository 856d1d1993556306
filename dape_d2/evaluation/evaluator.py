"""Collects detections and reports a metric for each class."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from detectron2.evaluation import DatasetEvaluator
from detectron2.utils import comm

from ..data.dataset import Dataset, Record
from ..errors import DapeError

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


# Returns (classes, IOU_THRESHOLDS) average precision in percent; NaN for a class without objects.
Metric = Callable[[Dataset, Detections], np.ndarray]


def summarise(precision: np.ndarray) -> dict[str, float | None]:
    """AP, AP50 and AP75 over those rows of a `Metric` that have objects; None if none has."""
    rows = precision[~np.isnan(precision[:, 0])]
    columns = {"AP": rows, "AP50": rows[:, 0], "AP75": rows[:, 5]}
    return {name: float(values.mean()) if len(rows) else None for name, values in columns.items()}


class BoxEvaluator(DatasetEvaluator):
    """Scores predictions whose `pred_classes` index `dataset.classes`."""

    def __init__(self, dataset: Dataset, metric: Metric) -> None:
        self.dataset = dataset
        self.metric = metric
        self._indices = {record["image_id"]: index for index, record in enumerate(dataset.records)}
        if len(self._indices) != len(dataset.records):
            raise DapeError("Two test images have the same image_id.")
        self.reset()

    def reset(self) -> None:
        self._by_image: dict[int, Detections] = {}

    def process(self, inputs: Sequence[Record], outputs: Sequence[Record]) -> None:
        for image, output in zip(inputs, outputs):
            index, instances = self._indices[image["image_id"]], output["instances"].to("cpu")
            self._by_image[index] = Detections(
                np.full(len(instances), index),
                instances.pred_classes.numpy().copy(),
                instances.scores.numpy().astype(np.float64),
                instances.pred_boxes.tensor.numpy().astype(np.float64),
            )

    def detections(self) -> Detections:
        """All processes' detections, in the order of the data set."""
        merged = {k: v for part in comm.all_gather(self._by_image) for k, v in part.items()}
        none = Detections(np.zeros(0, int), np.zeros(0, int), np.zeros(0), np.zeros((0, 4)))
        return Detections(*map(np.concatenate, zip(none, *(merged[k] for k in sorted(merged)))))

    def average_precision(self) -> np.ndarray:
        return self.metric(self.dataset, self.detections())

    def evaluate(self) -> OrderedDict[str, Any]:
        """Detectron2's layout: {"bbox": {"AP", "AP50", "AP75", "AP-<class>", "AP50-<class>"}}."""
        return OrderedDict(bbox=self.report(self.average_precision()))

    def report(self, precision: np.ndarray) -> dict[str, float]:
        results = summarise(precision)
        for name, row in zip(self.dataset.classes, precision):
            scores = summarise(row[None])
            results |= {f"{key}-{name}": scores[key] for key in ("AP", "AP50")}
        return {key: value for key, value in results.items() if value is not None}
