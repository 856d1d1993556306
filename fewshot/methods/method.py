"""The interface that every few-shot method implements."""

import math
from abc import ABC, abstractmethod
from pathlib import Path

from detectron2.config import CfgNode

from dape_d2.data.dataset import Dataset
from dape_d2.engine.trainer import Trainer

PRINT_PERIOD = 100


class Method(ABC):
    """Both steps leave a model folder in `cfg.OUTPUT_DIR/model`, and resume if interrupted."""

    def train_base(self, cfg: CfgNode, base: Dataset) -> None:
        """Train on plentiful data of the base classes."""
        train(cfg, base)

    @abstractmethod
    def adapt(self, cfg: CfgNode, base_model: Path, shots: Dataset) -> None:
        """Turn the base model into a detector of `shots.classes`."""


def train(cfg: CfgNode, dataset: Dataset) -> None:
    Trainer(cfg, dataset, resume=True, print_period=PRINT_PERIOD).train()


def adaptation_config(cfg: CfgNode, shots: Dataset) -> CfgNode:
    """The config for training on the shots: the `ADAPT` settings, on a cosine schedule."""
    cfg = cfg.clone()
    adapt, solver = cfg.ADAPT, cfg.SOLVER
    steps = math.ceil(adapt.EPOCHS * len(shots.records) / adapt.IMS_PER_BATCH)
    solver.MAX_ITER = max(steps, adapt.MIN_ITER)
    solver.LR_SCHEDULER_NAME = "WarmupCosineLR"
    solver.IMS_PER_BATCH = adapt.IMS_PER_BATCH
    solver.BASE_LR = adapt.BASE_LR
    solver.LR_FACTORS = adapt.LR_FACTORS
    cfg.INPUT.RANDOM_FLIP = adapt.RANDOM_FLIP
    return cfg
