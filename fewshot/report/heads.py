"""Each head of a Sparse R-CNN: its AP, and how often it worsens what it was given."""

from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.evaluation import inference_context
from torch import Tensor

from dape_d2.data.dataset import Dataset
from dape_d2.data.loader import inference_batches
from dape_d2.data.mapper import ground_truth
from dape_d2.evaluation import Metric, summarise
from dape_d2.evaluation.evaluator import BoxEvaluator
from dape_d2.utils.errors import DapeError
from dape_d2.utils.structures import BACKGROUND, Targets

from ..methods.coco_rcnn.selection import cost_change
from ..methods.sparse_rcnn import SparseRCNN


def count_degraded(assignment: Tensor, cost: Tensor, targets: Targets, num_classes: int) -> Tensor:
    """(2, H - 1, K): matches that the next head makes costlier, and all matches, by class.

    `assignment` is (H, B, N) and `cost` (H, B, G, N).
    """
    before = assignment[:-1]
    classes = targets.classes.expand(len(before), -1, -1).gather(2, before.clamp(min=0)).flatten(1)
    matched = before != BACKGROUND
    flags = torch.stack([matched & (cost_change(assignment, cost) > 0), matched]).flatten(2).long()
    counts = flags.new_zeros(2, len(before), num_classes)
    return counts.scatter_add_(2, classes.expand_as(flags), flags)


def report_heads(
    cfg: CfgNode, model: Any, dataset: Dataset, metric: Metric
) -> list[dict[str, Any]]:
    """One row a head: AP, AP50, AP75 and the percentage `degraded`, overall and `per_class`."""
    if not isinstance(model, SparseRCNN):
        raise DapeError(f"{model.folder} is a {type(model).__name__}, not a Sparse or CoCo R-CNN.")
    dataset = dataset.select(model.class_names)
    evaluators = [BoxEvaluator(dataset, metric) for _ in model.heads]
    records = {record["image_id"]: record for record in dataset.records}
    counts = torch.zeros(2, len(evaluators), len(dataset.classes), dtype=torch.int64)
    with inference_context(model), torch.no_grad():
        for batch in inference_batches(cfg, dataset.records):
            heads = model.refine(batch).heads
            for index, evaluator in enumerate(evaluators):
                found = model.selector(heads.layer(index), batch)
                evaluator.process(batch, [{"instances": instances} for instances in found])
            truth = [ground_truth(records[image["image_id"]]) for image in batch]
            targets = Targets.from_instances(truth, like=model.pixel_mean)
            assignment, cost = model.matcher(heads, targets), model.matcher.cost(heads, targets)
            counts[:, 1:] += count_degraded(assignment, cost, targets, len(dataset.classes)).cpu()

    def scores(precision: Any, degraded: Tensor, matched: Tensor) -> dict[str, float | None]:
        share = float(100 * degraded.sum() / matched.sum()) if matched.any() else None
        return summarise(precision) | {"degraded": share}

    rows = []
    for index, evaluator in enumerate(evaluators):
        columns: tuple[Any, ...] = (evaluator.average_precision(), *counts[:, index])
        per_class = {
            name: scores(*(column[label : label + 1] for column in columns))
            for label, name in enumerate(dataset.classes)
        }
        rows.append({"head": index + 1, **scores(*columns), "per_class": per_class})
    return rows
