from .coco import coco_average_precision
from .evaluator import BoxEvaluator, Detections, Metric, summarise
from .masks import MaskEvaluator
from .voc import voc07_average_precision

METRICS: dict[str, Metric] = {"coco": coco_average_precision, "voc07": voc07_average_precision}

__all__ = [
    "METRICS",
    "BoxEvaluator",
    "Detections",
    "MaskEvaluator",
    "Metric",
    "coco_average_precision",
    "summarise",
    "voc07_average_precision",
]
