"""Plain fine-tuning: grow the class heads by name, then train on the shots."""

from dataclasses import dataclass
from pathlib import Path

from detectron2.config import CfgNode

from dape_d2.data.dataset import Dataset
from dape_d2.engine.trainer import Trainer

from .method import Method, adaptation_config, train


@dataclass(frozen=True)
class Finetune(Method):
    trainer: type[Trainer] = Trainer

    def adapt(self, cfg: CfgNode, base_model: Path, shots: Dataset) -> None:
        cfg = adaptation_config(cfg, shots)
        cfg.MODEL.WEIGHTS = str(base_model)
        train(cfg, shots, self.trainer)


METHOD = Finetune()
