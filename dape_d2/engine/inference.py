"""Running a model over a data set."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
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

# More would only wait for the interpreter's lock.
MAX_WORKERS = 4
# A batch and the model's outputs for it.
Predicted = tuple[list[Record], list[Record]]


def evaluate(cfg: CfgNode, model: Any, dataset: Dataset, metric: Metric) -> BoxEvaluator:
    """An evaluator that holds the model's detections of its own classes on every image."""
    kind = MaskEvaluator if cfg.MODEL.MASK_ON else BoxEvaluator
    evaluator = kind(dataset.select(model.class_names), metric)
    batches = inference_batches(cfg, dataset.records)
    small = isinstance(model.backbone, FrozenViT) and model.device.type == "cpu"
    with inference_context(model), torch.no_grad():
        predicted = _side_by_side(model, batches) if small else ((b, model(b)) for b in batches)
        for batch, outputs in predicted:
            evaluator.process(batch, outputs)
    return evaluator


def _side_by_side(model: Any, batches: Iterable[list[Record]]) -> Iterator[Predicted]:
    """Several batches at once: a small head's operations are too short to share among cores."""
    threads = torch.get_num_threads()
    workers = min(threads, MAX_WORKERS)
    predict = torch.no_grad()(lambda batch: (batch, model(batch)))
    pending: deque[Future[Predicted]] = deque()
    try:
        with ThreadPoolExecutor(
            workers, initializer=torch.set_num_threads, initargs=(threads // workers,)
        ) as pool:
            for batch in batches:
                # The backbone runs on this thread, exactly as it does to fill the cache.
                for image in batch:
                    image["features"] = model.backbone.features_of(image)
                pending.append(pool.submit(predict, batch))
                if len(pending) > workers:
                    yield pending.popleft().result()
            yield from (future.result() for future in pending)
    finally:
        torch.set_num_threads(threads)  # the workers also changed the default for new threads
