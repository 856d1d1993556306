"""COCO's box and mask average precision, from pycocotools."""

import contextlib
import io
from collections.abc import Sequence

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from ..data.coco import to_coco
from ..data.dataset import Dataset
from ..data.masks import Rle, to_rle
from .evaluator import Detections


def coco_average_precision(
    dataset: Dataset, detections: Detections, masks: Sequence[Rle] | None = None
) -> np.ndarray:
    """A `Metric`: 101 recall points, all object sizes, 100 detections an image and class.

    It scores the detections' `masks` if there are any, and otherwise their boxes.
    """
    corners, sides = detections.boxes[:, :2], detections.boxes[:, 2:] - detections.boxes[:, :2]
    kind, shapes = "bbox", np.hstack([corners, sides]).tolist()
    content = to_coco(dataset)
    if masks is not None:
        kind, shapes = "segmentation", list(masks)
        codes = (to_rle(a, record) for record in dataset.records for a in record["annotations"])
        for annotation, code in zip(content["annotations"], codes):
            annotation["segmentation"] = code
    columns = (detections.images + 1, detections.classes + 1, detections.scores)
    rows = [
        {"image_id": image, "category_id": category, "score": score, kind: shape}
        for image, category, score, shape in zip(*(c.tolist() for c in columns), shapes)
    ]
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO()
        truth.dataset = content
        truth.createIndex()
        # loadRes fails on an empty list.
        evaluation = COCOeval(truth, truth.loadRes(rows) if rows else COCO(), kind[:4])
        evaluation.params.areaRng = evaluation.params.areaRng[:1]
        evaluation.params.maxDets = [100]
        evaluation.evaluate()
        evaluation.accumulate()
    precision = evaluation.eval["precision"][..., 0, 0].mean(1).T  # -1 without objects
    return np.where(precision < 0, np.nan, 100 * precision)
