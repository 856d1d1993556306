"""Running a model over a data set."""

from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.evaluation import inference_context

from ..data.dataset import Dataset, Record
from ..data.loader import inference_batches
from ..evaluation import Metric
from ..evaluation.evaluator import BoxEvaluator
from ..evaluation.masks import MaskEvaluator
from ..modeling import FrozenViT
from ..utils.threads import side_by_side


def evaluate(cfg: CfgNode, model: Any, dataset: Dataset, metric: Metric) -> BoxEvaluator:
    """An evaluator that holds the model's detections of its own classes on every image."""
    kind = MaskEvaluator if cfg.MODEL.MASK_ON else BoxEvaluator
    evaluator = kind(dataset.select(model.class_names), metric)
    batches = inference_batches(cfg, dataset.records)
    predict = torch.no_grad()(lambda batch: (batch, model(batch)))
    with inference_context(model):
        if is_small(model):
            predicted = side_by_side(predict, (_with_features(model, own) for own in batches))
        else:
            predicted = map(predict, batches)
        for batch, outputs in predicted:
            evaluator.process(batch, outputs)
    return evaluator


def is_small(model: Any) -> bool:
    """Whether it gains by running on several images `side_by_side`."""
    return isinstance(getattr(model, "backbone", None), FrozenViT) and model.device.type == "cpu"


def _with_features(model: Any, batch: list[Record]) -> list[Record]:
    """The backbone runs on the calling thread, exactly as it does to fill the cache."""
    return [image | {"features": model.backbone.features_of(image)} for image in batch]
