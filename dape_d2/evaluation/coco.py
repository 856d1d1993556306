"""COCO's box and mask average precision. hotcoco computes pycocotools' numbers, much faster."""

import contextlib
import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from hotcoco import COCO, COCOeval

from ..data.dataset import Dataset
from ..data.formats.coco import to_coco
from ..data.masks import Rle, to_rle
from .metrics import Detections


def coco_average_precision(
    dataset: Dataset,
    detections: Detections,
    masks: Sequence[Rle] | None = None,
    max_detections: int | None = 100,
) -> np.ndarray:
    """A `Metric`: 101 recall points, and four ranges of size.

    Args:
        masks: those of the detections, to be scored in place of their boxes.
        max_detections: how many count in an image and class; None for all.
    """
    evaluation = prepare_evaluation(dataset, detections, masks, max_detections)
    with contextlib.redirect_stdout(io.StringIO()):
        evaluation.evaluate()
        evaluation.accumulate()
    # (thresholds, recall points, classes, sizes, 1), and -1 without objects.
    precision = evaluation.eval["precision"][..., 0].mean(1).transpose(1, 2, 0)
    return np.where(precision < 0, np.nan, 100 * precision)


def uncapped_average_precision(
    dataset: Dataset, detections: Detections, masks: Sequence[Rle] | None = None
) -> np.ndarray:
    """COCO's metric without its limit of 100 detections."""
    return coco_average_precision(dataset, detections, masks, max_detections=None)


def prepare_evaluation(
    dataset: Dataset,
    detections: Detections,
    masks: Sequence[Rle] | None = None,
    max_detections: int | None = 100,
) -> Any:
    """A `COCOeval` that has yet to evaluate."""
    order = image_order(dataset)
    images, classes = np.argsort(order)[detections.images] + 1, detections.classes + 1
    ordered = Dataset(dataset.classes, [dataset.records[index] for index in order])

    found: Any
    if masks is None:
        corners, ends = np.hsplit(detections.boxes, 2)
        found = np.column_stack([images, corners, ends - corners, detections.scores, classes])
    else:
        columns = (images.tolist(), classes.tolist(), detections.scores.tolist(), masks)
        fields = ("image_id", "category_id", "score", "segmentation")
        found = [dict(zip(fields, row)) for row in zip(*columns)]
    with contextlib.redirect_stdout(io.StringIO()):
        truth = _ground_truth(ordered, with_masks=masks is not None)
        evaluation: Any = COCOeval(
            truth, truth.load_res(found), "bbox" if masks is None else "segm"
        )
    evaluation.params.maxDets = [max_detections or int(np.bincount(images).max(initial=1))]
    return evaluation


def image_order(dataset: Dataset) -> list[int]:
    """Tied scores rank by their images' ids. Numbers come before text, should there be both."""
    keys = [(isinstance(id_ := record["image_id"], str), id_) for record in dataset.records]
    return sorted(range(len(keys)), key=keys.__getitem__)


def _ground_truth(dataset: Dataset, with_masks: bool) -> COCO:
    content = to_coco(dataset)
    objects = ((a, record) for record in dataset.records for a in record["annotations"])
    for item, (annotation, record) in zip(content["annotations"], objects):
        item.pop("segmentation", None)
        if with_masks:
            item["segmentation"] = to_rle(annotation, record)
    return COCO(content)
