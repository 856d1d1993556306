"""Where AP50 is lost, by the kinds of error of TIDE (Bolya et al.), as hotcoco computes them."""

from typing import Any

from ..data.dataset import Dataset, xywh
from .coco import prepare_evaluation
from .metrics import Detections

KINDS = {
    "missed": "Miss",
    "misplaced": "Loc",
    "confused": "Cls",
    "misplaced_and_confused": "Both",
    "duplicate": "Dupe",
    "background": "Bkg",
}
# COCO's ranges of area, in pixels.
SIZES = {"all": (0, 1e10), "small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, 1e10)}


def break_down(dataset: Dataset, detections: Detections) -> dict[str, dict[str, Any]]:
    """For each size that has objects: its AP50, and each kind's count and cost in AP50."""
    boxes = [a for record in dataset.records for a in record["annotations"] if not a.get("iscrowd")]
    areas = [box.get("area", xywh(box)[2] * xywh(box)[3]) for box in boxes]
    rows = {}
    for size, (low, high) in SIZES.items():
        if not any(low <= area <= high for area in areas):
            continue
        evaluation = prepare_evaluation(dataset, detections, max_detections=None)
        evaluation.params.areaRng, evaluation.params.areaRngLbl = [[low, high]], ["all"]
        evaluation.evaluate()
        found = evaluation.tide_errors()
        rows[size] = {"AP50": 100 * found["ap_base"]} | {
            name: {"count": found["counts"][kind], "lost": 100 * found["delta_ap"][kind]}
            for name, kind in KINDS.items()
        }
    return rows
