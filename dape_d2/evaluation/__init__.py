"""Metrics, which need no PyTorch. `evaluator` and `masks` collect a model's outputs for them."""

from .coco import coco_average_precision, uncapped_average_precision
from .metrics import Detections, Metric, summarise
from .voc import voc07_average_precision

# For users' data, where an image may hold any number of objects.
METRICS: dict[str, Metric] = {"coco": uncapped_average_precision, "voc07": voc07_average_precision}

__all__ = [
    "METRICS",
    "Detections",
    "Metric",
    "coco_average_precision",
    "summarise",
    "uncapped_average_precision",
    "voc07_average_precision",
]
