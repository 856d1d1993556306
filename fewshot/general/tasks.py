"""Episodic training: each step poses a few small tasks, such as users bring."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.evaluation import inference_context
from torch import Tensor

from dape_d2.data.dataset import Dataset, Record
from dape_d2.data.mapper import Mapper
from dape_d2.engine.trainer import Trainer
from dape_d2.modeling.detector import Batch
from dape_d2.weights import read_weights

from ..methods.class_maps import ClassMaps

# The model's classes are slots, which each task fills with its own.
SLOTS = tuple(f"slot {index}" for index in range(6))
IMAGES_PER_CLASS = 6
SPACE = ("space.centre", "space.whitener", "space.clusters")
# What a task sets in the model. The clusters are large, and are either the base model's or none.
STATE = (*SPACE[:2], "bank.supports", "bank.sources", "bank.sizes", "learning")


class Task(NamedTuple):
    """
    Attributes:
        own_space: as `ADAPT.OWN_SPACE`.
    """

    data: Dataset
    own_space: bool


def _images_by_class(dataset: Dataset) -> dict[int, list[int]]:
    images = defaultdict(list)
    for index, record in enumerate(dataset.records):
        for label in sorted({box["category_id"] for box in record["annotations"]}):
            images[label].append(index)
    return dict(images)


def share_out(datasets: Sequence[Dataset], images: int) -> list[Dataset]:
    """About this many images in all, by each data set's numbers of images and objects."""
    sizes = np.sqrt([len(data.records) * sum(data.counts().values()) for data in datasets])
    counts = np.maximum(images * sizes / sizes.sum(), IMAGES_PER_CLASS).round().astype(int)
    return [*map(_balanced, datasets, counts.tolist())]


def _balanced(dataset: Dataset, count: int) -> Dataset:
    """The commonest classes take turns to choose an image."""
    rng = np.random.default_rng(0)
    lists = sorted(_images_by_class(dataset).values(), key=len, reverse=True)
    lists = [rng.permutation(own).tolist() for own in lists[: count // IMAGES_PER_CLASS]]
    order = (i for turn in itertools.zip_longest(*lists) for i in turn if i is not None)
    return replace(dataset, records=[dataset.records[i] for i in [*dict.fromkeys(order)][:count]])


def draw_task(dataset: Dataset, rng: np.random.Generator) -> Dataset:
    """A few images of a few classes. The data's other objects are background."""
    images = _images_by_class(dataset)
    # Common classes are the ones that come in crowds, so they count for somewhat more.
    chances = np.sqrt([len(own) - 0.99 for own in images.values()])
    count = rng.integers(1, min(len(SLOTS) // 2, len(images)) + 1)
    leading = rng.choice([*images], count, replace=False, p=chances / chances.sum()).tolist()
    chosen = {i for label in leading for i in rng.permutation(images[label])[:IMAGES_PER_CLASS]}
    task = replace(dataset, records=[dataset.records[i] for i in sorted(chosen)])
    others = [label for label, own in _images_by_class(task).items() if len(own) > 2]
    labels = [*dict.fromkeys([*leading, *others])][: len(SLOTS)]
    return task.select([dataset.classes[label] for label in labels])


class _OnTasks(ClassMaps):
    """Each input carries its task's "state": buffers by name. Those of one call share it."""

    def before_training(self, cfg: CfgNode, dataset: Dataset) -> None:
        """Each task has supports of its own."""

    def loss_divisor(self, inputs: Batch) -> float:
        """A crowded task counts no more than another."""
        return len(inputs)

    def losses(self, inputs: Batch) -> dict[str, Tensor]:
        self.set_state(inputs[0]["state"])
        return super().losses(inputs)

    def set_state(self, state: Mapping[str, Tensor]) -> None:
        for name, tensor in state.items():
            self.get_buffer(name).copy_(tensor)


class TaskTrainer(Trainer):
    """Trains on the tasks in a random order, one for each of `SOLVER.ACCUMULATION_STEPS`."""

    def __init__(self, cfg: CfgNode, tasks: Sequence[Task], **options: Any) -> None:
        files = {record["file_name"]: record for task in tasks for record in task.data.records}
        super().__init__(cfg, Dataset(SLOTS, [*files.values()]), **options)
        base = read_weights(Path(cfg.MODEL.WEIGHTS)).tensors
        self.base_space = {name: base[name] for name in SPACE}
        self.mapper = Mapper.from_config(self.cfg, is_train=True)
        self.batches = self._batches(tasks)

    def build_model(self, cfg: CfgNode) -> ClassMaps:
        return _OnTasks(cfg).to(cfg.MODEL.DEVICE)

    def finish_model(self) -> None:
        self.model.set_state(self.base_space)

    def _batches(self, tasks: Sequence[Task]) -> Iterator[list[Record]]:
        state_of = functools.cache(lambda index: self._pose(tasks[index]))
        size = self.cfg.SOLVER.IMS_PER_BATCH // self.num_chunks
        for iteration in itertools.count(self.start_iter):
            rng, batch = np.random.default_rng([self.seed, iteration]), []
            for index in rng.integers(len(tasks), size=self.num_chunks).tolist():
                records = tasks[index].data.records
                records = [records[i] for i in rng.permutation(len(records))]
                # Images of one shape need no padding.
                upright = _is_upright(records[0])
                records.sort(key=lambda record: _is_upright(record) != upright)
                state = {"state": state_of(index)}
                batch += [self.mapper(record) | state for record in (records * size)[:size]]
            yield batch

    @torch.no_grad()
    def _pose(self, task: Task) -> dict[str, Tensor]:
        """The model's state when `adapt` begins on the task."""
        model, mapper = self.model, replace(self.mapper, pixels=False)
        model.set_state(self.base_space)
        model.bank.clear()
        if task.own_space:
            model.move_space(mapper, task.data.records)
        with inference_context(model):
            model.take_supports(mapper, Dataset(SLOTS, task.data.records))
        clusters = torch.zeros(()) if task.own_space else self.base_space["space.clusters"]
        return {name: model.get_buffer(name).clone() for name in STATE} | {SPACE[2]: clusters}


def _is_upright(record: Record) -> bool:
    return record["height"] > record["width"]
