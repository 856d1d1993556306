"""Our models with random weights, through the same code that users run."""

import itertools
import tempfile
from dataclasses import dataclass

import torch
from detectron2.config import CfgNode
from detectron2.modeling import build_model
from detectron2.utils.events import EventStorage

from ...data.dataset import Dataset
from ...engine.trainer import Trainer
from ...ops import deform_attn
from .workload import NUM_CLASSES, Job, Workload


@dataclass(frozen=True)
class Model:
    cfg: CfgNode
    trainer: type[Trainer] = Trainer

    def _config(self, workload: Workload, precision: str) -> CfgNode:
        cfg = self.cfg.clone()
        cfg.MODEL.DEVICE, cfg.MODEL.PRECISION = workload.device, precision
        cfg.MODEL.TIMM.PRETRAINED = False
        cfg.DATALOADER.NUM_WORKERS = 0
        cfg.SOLVER.ACCUMULATION_STEPS = 1
        return cfg

    def inference(self, workload: Workload, precision: str) -> Job:
        model, inputs = build_model(self._config(workload, precision)).eval(), workload.inputs()
        return torch.no_grad()(lambda: model(inputs))

    def training(self, workload: Workload, precision: str) -> Job:
        cfg = self._config(workload, precision)
        never_loaded = {"height": 1, "width": 1, "annotations": [{}]}
        dataset = Dataset(tuple(map(str, range(NUM_CLASSES))), [never_loaded])
        with tempfile.TemporaryDirectory() as cfg.OUTPUT_DIR:
            trainer = self.trainer(cfg, dataset)
        trainer.batches = itertools.repeat(workload.inputs(cfg.MODEL.MASK_ON))

        def step() -> None:
            with EventStorage() as trainer.storage:
                trainer.run_step()

        return step

    def attention(self, workload: Workload, precision: str) -> Job:
        return workload.attention(deform_attn)
