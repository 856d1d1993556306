"""Key mapping for the checkpoints of ucbdrive/few-shot-object-detection (TFA)."""

import torch
from torch import Tensor

from dape_d2.weights.keys import RESNET_FPN, rename

STEM = "backbone.bottom_up.trunk.conv1.weight"
# What our configs divide RGB pixels by; TFA's ResNet takes BGR ones undivided.
PIXEL_STD = (58.395, 57.12, 57.375)


def recognises(tensors: dict[str, Tensor]) -> bool:
    needed = {"roi_heads.box_predictor.cls_score.weight", "backbone.bottom_up.stem.conv1.weight"}
    return needed <= tensors.keys()


def convert(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Weights for `tfa_paper.yaml` with `MODEL.TIMM.STRIDE_IN_1X1 True`."""
    result = rename(tensors, RESNET_FPN)
    result[STEM] = result[STEM].flip(1) * torch.tensor(PIXEL_STD)[:, None, None]
    return result | {"backbone.bottom_up.stride_in_1x1": torch.ones(())}


def class_names(tensors: dict[str, Tensor]) -> list[str]:
    """The files name neither classes nor split, so their rows are taken in order."""
    return []
