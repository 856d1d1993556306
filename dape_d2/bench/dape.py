"""DAPE R50 with random weights, through the same code that users run."""

import itertools
import tempfile

import torch
from detectron2.config import CfgNode
from detectron2.modeling import build_model
from detectron2.utils.events import EventStorage

from ..config import load_config
from ..data.dataset import Dataset
from ..engine.trainer import Trainer
from ..ops import deform_attn
from .workload import NUM_CLASSES, Job, Workload


def _config(workload: Workload, precision: str) -> CfgNode:
    overrides = ["MODEL.DEVICE", workload.device, "MODEL.PRECISION", precision]
    cfg = load_config("coco/dape_r50_1x.yaml", overrides)
    cfg.MODEL.TIMM.PRETRAINED = False
    return cfg


def inference(workload: Workload, precision: str) -> Job:
    model, inputs = build_model(_config(workload, precision)).eval(), workload.inputs()
    return torch.no_grad()(lambda: model(inputs))


def training(workload: Workload, precision: str) -> Job:
    cfg = _config(workload, precision)
    cfg.DATALOADER.NUM_WORKERS = 0
    never_loaded = {"height": 1, "width": 1, "annotations": [{}]}
    dataset = Dataset(tuple(map(str, range(NUM_CLASSES))), [never_loaded])
    with tempfile.TemporaryDirectory() as cfg.OUTPUT_DIR:
        trainer = Trainer(cfg, dataset)
    trainer.batches = itertools.repeat(workload.inputs())

    def step() -> None:
        with EventStorage() as trainer.storage:
            trainer.run_step()

    return step


def attention(workload: Workload, precision: str) -> Job:
    return workload.attention(deform_attn)
