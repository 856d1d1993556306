"""PASCAL VOC 2007's 11-point average precision, as Detectron2 and TFA compute it."""

import numpy as np

from ..data.dataset import Dataset, xyxy
from .metrics import IOU_THRESHOLDS, Detections

# These are not exact tenths, so a recall of exactly 0.3 misses its point, as in published results.
RECALL_POINTS = np.arange(0.0, 1.1, 0.1)
# Zero-based edges -> VOC's one-based inclusive pixels.
TO_VOC = np.array([1, 1, 0, 0])


def voc07_average_precision(dataset: Dataset, detections: Detections) -> np.ndarray:
    """A `Metric`. Difficult objects and crowds, and detections that match them, are ignored.

    Scores are rounded to three decimals and coordinates to one, as in VOC's result files.
    """
    objects = np.array(
        [
            [image, a["category_id"], bool(a.get("difficult") or a.get("iscrowd")), *xyxy(a)]
            for image, record in enumerate(dataset.records)
            for a in record["annotations"]
        ]
    ).reshape(-1, 7)
    precision = np.full((len(dataset.classes), len(IOU_THRESHOLDS)), np.nan)
    for label in range(len(dataset.classes)):
        truth = objects[objects[:, 1] == label]
        ignored = truth[:, 2].astype(bool)
        if ignored.all():
            continue
        chosen = np.flatnonzero(detections.classes == label)
        # The default sort, like the reference, so that tied scores fall in the same order.
        chosen = chosen[np.argsort(-detections.scores[chosen].round(3))]
        boxes = (detections.boxes[chosen] + TO_VOC).round(1)
        match, iou = _best_matches(
            detections.images[chosen], boxes, truth[:, 0], truth[:, 3:] + TO_VOC
        )
        precision[label] = [_eleven_points(match, iou > t, ignored) for t in IOU_THRESHOLDS]
    return 100 * precision[:, None]


def _best_matches(
    images: np.ndarray, boxes: np.ndarray, gt_images: np.ndarray, gt_boxes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For each box, the object in its image that it overlaps most, and their IoU.

    `gt_images` must be sorted. Boxes are inclusive pixels.
    """
    first, end = (np.searchsorted(gt_images, images, side) for side in ("left", "right"))
    match, best = np.zeros(len(boxes), int), np.zeros(len(boxes))
    for offset in range((end - first).max(initial=0)):
        active = np.flatnonzero(first + offset < end)
        a, b = boxes[active], gt_boxes[first[active] + offset]
        sides = np.minimum(a[:, 2:], b[:, 2:]) - np.maximum(a[:, :2], b[:, :2]) + 1
        intersection = sides.clip(min=0).prod(1)
        areas = (a[:, 2:] - a[:, :2] + 1).prod(1) + (b[:, 2:] - b[:, :2] + 1).prod(1)
        iou = intersection / np.maximum(areas - intersection, np.finfo(float).tiny)
        better = iou > best[active]
        match[active[better]], best[active[better]] = first[active[better]] + offset, iou[better]
    return match, best


def _eleven_points(match: np.ndarray, hit: np.ndarray, ignored: np.ndarray) -> float:
    """AP of detections in descending score; of several hits on an object, the first counts."""
    counted = ~(hit & ignored[match])
    match, hits = match[counted], np.flatnonzero(hit[counted])
    true_positive = np.zeros(len(match))
    true_positive[hits[np.unique(match[hits], return_index=True)[1]]] = 1
    found = true_positive.cumsum()
    recall, precision = found / (~ignored).sum(), found / np.arange(1, len(found) + 1)
    return float(np.mean([precision[recall >= point].max(initial=0) for point in RECALL_POINTS]))
