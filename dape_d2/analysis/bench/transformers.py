"""The peer: transformers' two-stage Deformable DETR at DINO's size, with random weights."""

from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.models.deformable_detr import modeling_deformable_detr

from ...utils.precision import autocast
from ...utils.structures import Targets
from .workload import NUM_CLASSES, Job, Workload


def _model(workload: Workload) -> Any:
    options: dict[str, Any] = {
        "num_labels": NUM_CLASSES,
        "two_stage": True,
        "with_box_refine": True,
        "auxiliary_loss": True,
        "num_queries": 900,
        "two_stage_num_proposals": 900,
        "encoder_ffn_dim": 2048,
        "decoder_ffn_dim": 2048,
        "dropout": 0.0,
    }
    config = transformers.DeformableDetrConfig(**options)
    model: Any = transformers.DeformableDetrForObjectDetection(config)
    return model.to(workload.device)


def _pixels(workload: Workload) -> Tensor:
    return torch.stack([x["image"] for x in workload.inputs()]).to(workload.device) / 128 - 1


def inference(workload: Workload, precision: str) -> Job:
    model, pixels = _model(workload).eval(), _pixels(workload)
    return torch.no_grad()(autocast(precision, pixels.device)(lambda: model(pixels)))


def training(workload: Workload, precision: str) -> Job:
    model, pixels = _model(workload).train(), _pixels(workload)
    targets = Targets.from_instances([x["instances"] for x in workload.inputs()], like=pixels)
    labels = [
        {"class_labels": classes[valid], "boxes": boxes[valid]}
        for classes, boxes, valid in zip(*targets)
    ]
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-7, fused=True)

    def step() -> None:
        optimizer.zero_grad()
        with autocast(precision, pixels.device):
            loss = model(pixels, labels=labels).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()

    return step


def attention(workload: Workload, precision: str) -> Job:
    op = modeling_deformable_detr.MultiScaleDeformableAttention()
    return workload.attention(
        lambda value, shapes, locations, weights: op(
            value, None, shapes, None, locations, weights, im2col_step=64
        )
    )
