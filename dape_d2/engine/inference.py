"""Running a model over a data set."""

from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.evaluation import inference_context

from ..data.dataset import Dataset
from ..data.loader import inference_batches
from ..evaluation import BoxEvaluator, MaskEvaluator, Metric


def evaluate(cfg: CfgNode, model: Any, dataset: Dataset, metric: Metric) -> BoxEvaluator:
    """An evaluator that holds the model's detections of its own classes on every image."""
    kind = MaskEvaluator if cfg.MODEL.MASK_ON else BoxEvaluator
    evaluator = kind(dataset.select(model.class_names), metric)
    with inference_context(model), torch.no_grad():
        for batch in inference_batches(cfg, dataset.records):
            evaluator.process(batch, model(batch))
    return evaluator
