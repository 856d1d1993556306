"""Key mapping for the checkpoints of ucbdrive/few-shot-object-detection (TFA).

They are Detectron2's Faster R-CNN with an FPN, so those of its model zoo load too.
"""

import torch
from torch import Tensor

from dape_d2.weights.keys import RESNET_FPN, coco_classes, rename
from dape_d2.weights.resnets import stem_for_rgb

STEM = "backbone.bottom_up.trunk.conv1.weight"
CLASS_ROWS = "roi_heads.box_predictor.cls_score.weight"


def recognises(tensors: dict[str, Tensor]) -> bool:
    return {CLASS_ROWS, "backbone.bottom_up.stem.conv1.weight"} <= tensors.keys()


def convert(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Weights for `tfa_paper.yaml` with `MODEL.TIMM.STRIDE_IN_1X1 True`."""
    result = rename(tensors, RESNET_FPN)
    result[STEM] = stem_for_rgb(result[STEM])
    return result | {"backbone.bottom_up.stride_in_1x1": torch.ones(())}


def class_names(tensors: dict[str, Tensor]) -> list[str]:
    return coco_classes(len(tensors[CLASS_ROWS]) - 1)
