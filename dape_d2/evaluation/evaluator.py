"""Collects detections and reports a metric for each class."""

from collections import OrderedDict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from detectron2.evaluation import DatasetEvaluator
from detectron2.utils import comm

from ..data.dataset import Dataset, Record
from ..utils.errors import DapeError
from .metrics import Detections, Metric, summarise

# Classes to average over besides all of them, by the prefix of their scores' names.
Groups = Mapping[str, Collection[str]]


def in_order[T](by_image: dict[int, T]) -> list[T]:
    """All processes' values, in the order of the data set."""
    merged = {k: v for part in comm.all_gather(by_image) for k, v in part.items()}
    return [merged[index] for index in sorted(merged)]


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
        """All processes' detections."""
        none = Detections(np.zeros(0, int), np.zeros(0, int), np.zeros(0), np.zeros((0, 4)))
        return Detections(*map(np.concatenate, zip(none, *in_order(self._by_image))))

    def average_precision(self) -> np.ndarray:
        return self.metric(self.dataset, self.detections())

    def evaluate(self, groups: Groups | None = None) -> OrderedDict[str, Any]:
        """Detectron2's layout: {"bbox": {"AP", "AP50", "AP75", "AP-<class>", "AP50-<class>"}}."""
        tasks = self.precision_by_task(self.detections()).items()
        return OrderedDict((task, self._report(values, groups or {})) for task, values in tasks)

    def precision_by_task(self, detections: Detections) -> dict[str, np.ndarray]:
        return {"bbox": self.metric(self.dataset, detections)}

    def _report(self, precision: np.ndarray, groups: Groups) -> dict[str, float]:
        results = summarise(precision)
        for prefix, names in groups.items():
            results |= summarise(precision[np.isin(self.dataset.classes, list(names))], prefix)
        for name, row in zip(self.dataset.classes, precision):
            scores = summarise(row[None])
            results |= {f"{key}-{name}": scores[key] for key in ("AP", "AP50")}
        return {key: value for key, value in results.items() if value is not None}
