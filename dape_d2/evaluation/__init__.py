"""Metrics, which need no PyTorch. `evaluator` and `masks` collect a model's outputs for them."""

from functools import partial

from .coco import coco_average_precision
from .metrics import Detections, Metric, summarise
from .voc import voc07_average_precision

METRICS: dict[str, Metric] = {"coco": coco_average_precision, "voc07": voc07_average_precision}
# For users' data, where an image may hold any number of objects. Benchmarks keep COCO's limit.
UNCAPPED_METRICS = METRICS | {"coco": partial(coco_average_precision, max_detections=None)}

__all__ = [
    "METRICS",
    "UNCAPPED_METRICS",
    "Detections",
    "Metric",
    "coco_average_precision",
    "summarise",
    "voc07_average_precision",
]
