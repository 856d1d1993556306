"""COCO's box average precision, from pycocotools."""

import contextlib
import io

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from ..data.coco import to_coco
from ..data.dataset import Dataset
from .evaluator import Detections


def coco_average_precision(dataset: Dataset, detections: Detections) -> np.ndarray:
    """A `Metric`: 101 recall points, all object sizes, 100 detections an image and class."""
    corners, sides = detections.boxes[:, :2], detections.boxes[:, 2:] - detections.boxes[:, :2]
    rows = np.column_stack(
        [detections.images + 1, corners, sides, detections.scores, detections.classes + 1]
    )
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO()
        truth.dataset = to_coco(dataset)
        truth.createIndex()
        # loadRes fails on an empty list.
        evaluation = COCOeval(truth, truth.loadRes(rows) if len(rows) else COCO(), "bbox")
        evaluation.params.areaRng = evaluation.params.areaRng[:1]
        evaluation.params.maxDets = [100]
        evaluation.evaluate()
        evaluation.accumulate()
    precision = evaluation.eval["precision"][..., 0, 0].mean(1).T  # -1 without objects
    return np.where(precision < 0, np.nan, 100 * precision)
