"""Frozen batch norms folded into the convolutions before them.

Scaling the weights spares two passes over the activations, and keeps those in 16 bits under mixed
precision. The state dict keeps its keys.
"""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torchvision.ops import FrozenBatchNorm2d


class _FoldedNorm(FrozenBatchNorm2d):
    """Only holds the statistics; the convolution has already applied them."""

    def forward(self, x: Tensor) -> Tensor:
        return x


class _FoldedConv(nn.Module):
    def __init__(self, conv: nn.Conv2d, norm: _FoldedNorm) -> None:
        super().__init__()
        self.weight = conv.weight
        self.geometry: tuple = (conv.stride, conv.padding, conv.dilation, conv.groups)
        # In a tuple, so that its buffers are not listed twice.
        self._norm = (norm,)

    def forward(self, x: Tensor) -> Tensor:
        (norm,) = self._norm
        scale = norm.weight * torch.rsqrt(norm.running_var + norm.eps)
        weight = self.weight * scale[:, None, None, None]
        return torch.conv2d(x, weight, norm.bias - norm.running_mean * scale, *self.geometry)


def fold_frozen_norms(network: nn.Module) -> nn.Module:
    """Fold, in place, each `bnN` that follows a `convN` and each such pair in a Sequential."""
    for parent in list(network.modules()):
        for (conv_name, conv), (norm_name, norm) in pairwise(list(parent.named_children())):
            paired = type(parent) is nn.Sequential or norm_name == conv_name.replace("conv", "bn")
            plain = type(conv) is nn.Conv2d and conv.bias is None and conv.padding_mode == "zeros"
            if paired and plain and type(norm) is FrozenBatchNorm2d:
                assert isinstance(conv, nn.Conv2d)
                folded = _FoldedNorm(conv.out_channels, norm.eps)
                folded.load_state_dict(norm.state_dict())
                setattr(parent, conv_name, _FoldedConv(conv, folded))
                setattr(parent, norm_name, folded)
    return network
