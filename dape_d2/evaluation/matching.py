"""Which detections are right and which objects are found, as COCO's metric decides at IoU 0.5."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from ..data.dataset import Dataset, xyxy
from .coco import image_order, prepare_evaluation
from .metrics import Detections

IOU = 0.5
THRESHOLDS = np.arange(5, 96) / 100
# In steps of `THRESHOLDS`. A narrow peak of F1 is luck, and will not be there on other images.
SMOOTHING = 3
# What a threshold's squared distance from the default costs in F1, times the number of objects.
CAUTION = 10


class Matches(NamedTuple):
    """
    Attributes:
        detections: without those on a crowd, which are neither right nor wrong.
        right: (N,) whether each found an object of its class that no better one had.
        objects: without crowds. Their scores are 1.
        found: (G,) whether a detection found each.
    """

    detections: Detections
    right: np.ndarray
    objects: Detections
    found: np.ndarray

    def confusions(self) -> np.ndarray:
        """(n, 2) indices of a wrong detection and the missed object of another class under it."""
        missed, pairs = defaultdict(list), []
        for index in np.flatnonzero(~self.found):
            missed[self.objects.images[index]].append(index)
        for index in np.argsort(-self.detections.scores, kind="stable"):
            if self.right[index] or not (near := missed[self.detections.images[index]]):
                continue
            overlaps = _overlaps(self.detections.boxes[index], self.objects.boxes[near])
            if overlaps.max() >= IOU:
                pairs.append((index, near.pop(overlaps.argmax())))
        return np.array(pairs, int).reshape(-1, 2)

    def f1_curve(self) -> np.ndarray:
        """F1 over all classes, at each of the `THRESHOLDS`."""
        scores = self.detections.scores
        shown, right = (
            len(own) - np.searchsorted(np.sort(own), THRESHOLDS)
            for own in (scores, scores[self.right])
        )
        return 2 * right / np.maximum(shown + len(self.found), 1)

    def best_threshold(self, default: float) -> float:
        """That of the best F1. A few objects can move it only a little from the default."""
        from scipy.ndimage import gaussian_filter1d  # `dape eval` should not wait for it

        smooth = gaussian_filter1d(self.f1_curve(), SMOOTHING, mode="nearest")
        cost = CAUTION * (THRESHOLDS - default) ** 2 / max(len(self.found), 1)
        return float(THRESHOLDS[(smooth - cost).argmax()])


def match(dataset: Dataset, detections: Detections) -> Matches:
    evaluation = prepare_evaluation(dataset, detections, max_detections=None)
    options = evaluation.params
    options.areaRng, options.areaRngLbl, options.iouThrs = [[0, 1e10]], ["all"], [IOU]
    evaluation.evaluate()
    table = np.array(
        [
            (image, box["category_id"], bool(box.get("iscrowd")), *xyxy(box))
            for image in image_order(dataset)
            for box in dataset.records[image]["annotations"]
        ],
        float,
    ).reshape(-1, 7)
    right, ignored = np.zeros((2, len(detections.scores)), bool)
    found = np.zeros(len(table), bool)
    for cell in filter(None, evaluation.eval_imgs):
        ours, theirs = (np.array(cell[key], int) - 1 for key in ("dtIds", "gtIds"))
        right[ours], ignored[ours] = cell["dtMatched"][0], cell["dtIgnore"][0]
        found[theirs] = cell["gtMatched"][0]
    (images, classes, crowds), ones = table[:, :3].T.astype(int), np.ones(len(table))
    objects = Detections(images, classes, ones, table[:, 3:]).take(crowds == 0)
    return Matches(detections.take(~ignored), right[~ignored], objects, found[crowds == 0])


def _overlaps(box: np.ndarray, others: np.ndarray) -> np.ndarray:
    sides = np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2])
    shared, areas = sides.clip(0).prod(1), (others[:, 2:] - others[:, :2]).prod(1)
    return shared / np.maximum(areas + (box[2:] - box[:2]).prod() - shared, 1e-9)
