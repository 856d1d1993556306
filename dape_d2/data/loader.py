"""Batches for training and testing."""

import itertools
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from detectron2.config import CfgNode
from detectron2.data.samplers import RepeatFactorTrainingSampler
from detectron2.utils import comm
from torch.utils.data import DataLoader

from ..utils.errors import DapeError
from ..utils.progress import track
from .dataset import Record
from .mapper import Mapper

# A record with this flag is known to show no object, and is trained on although it has no box.
NEGATIVE = "negative"
# A record with this flag has a box for every object of the data's classes.
COMPLETE = "complete"
# A record's index and the seed of its augmentation.
Draw = tuple[int, Sequence[int]]


@dataclass(frozen=True, kw_only=True)
class TrainBatches:
    """An endless stream of batches that depends only on the seed, so a run can resume anywhere.

    Attributes:
        groups: for each record, a label; a batch never mixes labels.
        batch_size: over all processes, each of which takes every `world_size`-th draw.
    """

    groups: Sequence[int]
    batch_size: int
    seed: int
    start: int = 0
    rank: int = 0
    world_size: int = 1

    def __iter__(self) -> Iterator[list[Draw]]:
        for batch in itertools.islice(self._whole_batches(), self.start, None):
            yield batch[self.rank :: self.world_size]

    def _whole_batches(self) -> Iterator[list[Draw]]:
        waiting: dict[int, list[Draw]] = {}
        for epoch in itertools.count():
            order = np.random.default_rng([self.seed, epoch]).permutation(len(self.groups))
            for index in order.tolist():
                batch = waiting.setdefault(self.groups[index], [])
                batch.append((index, (self.seed, epoch, index + 1)))
                if len(batch) == self.batch_size:
                    yield waiting.pop(self.groups[index])


@dataclass(frozen=True)
class _MappedRecords:
    records: Sequence[Record]
    mapper: Mapper

    def __getitem__(self, draw: Draw) -> Record | DapeError:
        try:
            return self.mapper(self.records[draw[0]], draw[1])
        except DapeError as error:  # raised in a worker, its message would become a traceback
            return error


def _or_raise(batch: list[Any]) -> list[Record]:
    for item in batch:
        if isinstance(item, DapeError):
            raise item
    return batch


def _leave_signals_to_parent(_: int) -> None:
    """A forked worker inherits the handler with which a Slurm job requeues itself."""
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)


def _load(cfg: CfgNode, records: Sequence[Record], mapper: Mapper, **options: Any) -> Iterator[Any]:
    # A cache miss runs the backbone, which lives in this process.
    workers = 0 if mapper.cache else min(cfg.DATALOADER.NUM_WORKERS, os.cpu_count() or 1)
    if workers and sys.platform == "linux":
        # By default each worker would import PyTorch anew, and get its own copy of the records.
        options |= {"multiprocessing_context": "fork", "worker_init_fn": _leave_signals_to_parent}
    mapped: Any = _MappedRecords(records, mapper)
    return map(_or_raise, DataLoader(mapped, num_workers=workers, collate_fn=list, **options))


def annotated(records: Sequence[Record]) -> list[Record]:
    return [r for r in records if any(not a.get("iscrowd") for a in r["annotations"])]


def training_records(cfg: CfgNode, records: Sequence[Record]) -> Sequence[Record]:
    if not cfg.DATALOADER.FILTER_EMPTY_ANNOTATIONS:
        return records
    return [record for record in records if record.get(NEGATIVE) or annotated([record])]


def _repeat_rare(records: Sequence[Record], threshold: float) -> list[Record]:
    """LVIS's repeat factors, rounded, so that every epoch is the same."""
    factors = RepeatFactorTrainingSampler.repeat_factors_from_category_frequency(records, threshold)
    return [record for record, factor in zip(records, factors) for _ in range(round(float(factor)))]


def train_batches(
    cfg: CfgNode, records: Sequence[Record], seed: int, start: int = 0
) -> Iterator[list[Record]]:
    """This process's batches, from iteration `start` on."""
    if not (records := training_records(cfg, records)):
        raise DapeError("The training data has no annotated image.")
    mapper = Mapper.from_config(cfg, is_train=True)
    mapper.fill_cache(records[comm.get_rank() :: comm.get_world_size()])
    comm.synchronize()  # it waits longer than all_gather does
    if cfg.DATALOADER.SAMPLER_TRAIN == "RepeatFactorTrainingSampler":
        records = _repeat_rare(records, cfg.DATALOADER.REPEAT_THRESHOLD)
    by_aspect = cfg.DATALOADER.ASPECT_RATIO_GROUPING
    batches = TrainBatches(
        groups=[by_aspect and record["width"] > record["height"] for record in records],
        batch_size=cfg.SOLVER.IMS_PER_BATCH,
        seed=seed,
        start=start,
        rank=comm.get_rank(),
        world_size=comm.get_world_size(),
    )
    return _load(cfg, records, mapper, batch_sampler=batches)


def inference_batches(cfg: CfgNode, records: Sequence[Record]) -> Iterator[list[Record]]:
    """This process's share of the records, once each.

    Only inputs of equal shape share a batch: padding would make an image's result depend on others.
    """
    records = sorted(records, key=lambda record: record["width"] / record["height"])
    records = records[comm.get_rank() :: comm.get_world_size()]
    mapper = Mapper.from_config(cfg, is_train=False)
    mapper.fill_cache(records)
    draws = [[(index, (0,))] for index in range(len(records))]
    loaded = zip(track(draws, "Inference"), _load(cfg, records, mapper, batch_sampler=draws))
    inputs = (single for _, (single,) in loaded)
    tensor = "features" if mapper.cache else "image"
    for _, alike in itertools.groupby(inputs, key=lambda x: x[tensor].shape):
        while batch := list(itertools.islice(alike, cfg.TEST.IMS_PER_BATCH)):
            yield batch
