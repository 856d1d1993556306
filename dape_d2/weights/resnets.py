"""Key mapping for Detectron2's ImageNet ResNets, such as R-50.pkl."""

import torch
from detectron2.checkpoint.c2_model_loading import convert_basic_c2_names
from torch import Tensor

from .keys import RESNET_FPN, rename

# What our configs divide RGB pixels by; MSRA's ResNets take BGR ones undivided.
PIXEL_STD = (58.395, 57.12, 57.375)


def recognises(tensors: dict[str, Tensor]) -> bool:
    return is_msra(tensors) or "stem.conv1.weight" in tensors


def is_msra(tensors: dict[str, Tensor]) -> bool:
    """Those have Caffe2's names. The others were converted from torchvision's."""
    return "conv1_w" in tensors


def stem_for_rgb(weight: Tensor) -> Tensor:
    """MSRA's first convolution, for our pixels."""
    return weight.flip(1) * torch.tensor(PIXEL_STD)[:, None, None]


def convert(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """The state of a timm ResNet without its classifier."""
    names = convert_basic_c2_names([*tensors]) if is_msra(tensors) else tensors
    dotted = {f".{name}": tensor for name, tensor in zip(names, tensors.values())}
    unused = r"^\.(fc1000|linear|stem\.fc)\.|momentum$|\.conv\d\.bias$|shortcut\.bias$"
    renamed = rename(dotted, RESNET_FPN, unused)
    result = {key.removeprefix(".trunk."): tensor for key, tensor in renamed.items()}
    if is_msra(tensors):
        result["conv1.weight"] = stem_for_rgb(result["conv1.weight"])
        # Its norms' statistics are folded into their weights and biases.
        for key in [key for key in result if key.endswith(".bias")]:
            norm = key.removesuffix("bias")
            result.setdefault(norm + "running_mean", torch.zeros_like(result[key]))
            result.setdefault(norm + "running_var", torch.ones_like(result[key]))
    return result
