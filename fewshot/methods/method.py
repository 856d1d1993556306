"""The interface that every few-shot method implements."""

import math
from abc import ABC, abstractmethod
from pathlib import Path

from detectron2.config import CfgNode

from dape_d2.data.dataset import Dataset
from dape_d2.engine.trainer import Trainer

PRINT_PERIOD = 100


class Method(ABC):
    """Both steps leave a model folder in `cfg.OUTPUT_DIR/model`, and resume if interrupted.

    Attributes:
        presets: for a module outside this package, the method whose configs it takes where it has
            none of its own.
    """

    presets = "finetune"

    def add_config(self, cfg: CfgNode) -> None:  # noqa: B027
        """Add the keys that it and its architectures read. A sweep gives it no other method's."""

    def check_config(self, cfg: CfgNode) -> None:  # noqa: B027
        """Refuse bad values of those keys, before any training."""

    def train_base(self, cfg: CfgNode, base: Dataset) -> None:
        """Train on plentiful data of the base classes."""
        train(cfg, base)

    @abstractmethod
    def adapt(self, cfg: CfgNode, base_model: Path, shots: Dataset) -> None:
        """Turn the base model into a detector of `shots.classes`."""


def train(cfg: CfgNode, dataset: Dataset, trainer: type[Trainer] = Trainer) -> None:
    trainer(cfg, dataset, resume=True, print_period=PRINT_PERIOD).train()


def adapted_architecture(cfg: CfgNode) -> CfgNode:
    """The config that builds the adapted model."""
    cfg = cfg.clone()
    cfg.MODEL.META_ARCHITECTURE = cfg.ADAPT.META_ARCHITECTURE or cfg.MODEL.META_ARCHITECTURE
    return cfg


def adaptation_config(cfg: CfgNode, shots: Dataset) -> CfgNode:
    """The config for training on the shots, with the `ADAPT` settings in force."""
    cfg = adapted_architecture(cfg)
    adapt, solver = cfg.ADAPT, cfg.SOLVER
    boxes = [box for record in shots.records for box in record["annotations"]]
    steps = max(
        math.ceil(adapt.EPOCHS * len(shots.records) / adapt.IMS_PER_BATCH),
        adapt.ITER_PER_BOX * sum("source" not in box for box in boxes),  # copies count for nothing
        adapt.MIN_ITER,
    )
    solver.MAX_ITER = min(steps, adapt.MAX_ITER or steps)
    solver.LR_SCHEDULER_NAME = "WarmupMultiStepLR" if adapt.DECAY_AT else "WarmupCosineLR"
    solver.STEPS = (round(adapt.DECAY_AT * solver.MAX_ITER),)
    solver.IMS_PER_BATCH = adapt.IMS_PER_BATCH
    solver.BASE_LR = adapt.BASE_LR
    solver.LR_FACTORS = adapt.LR_FACTORS
    cfg.INPUT.RANDOM_FLIP = adapt.RANDOM_FLIP
    return cfg
