"""Frozen linear layers in 8-bit integers, for x86 processors."""

from typing import Any

import torch
from timm.layers import Mlp
from torch import Tensor, nn

# AVX2 adds pairs of products in 16 bits, where full 8-bit weights would overflow.
MAX_WEIGHT = 63
# The byte that stands for zero. Little of GELU's output lies below that.
SIGNED, AFTER_GELU = 128, 16


def has_int8(device: str | torch.device) -> bool:
    return torch.device(device).type == "cpu" and bool(torch.cpu.get_capabilities().get("avx2"))


class Int8Linear(nn.Module):
    """Each output channel's weights, and each token, have a scale of their own.

    So a token's result does not depend on the others, and no calibration data is needed.
    """

    def __init__(self, source: nn.Linear, zero: int) -> None:
        super().__init__()
        weight = source.weight.detach().float()
        self.zero = zero
        self.scales = weight.abs().amax(1).clamp(min=1e-20) / MAX_WEIGHT
        self.zeros = torch.zeros(len(weight), dtype=torch.int64)
        self.bias = torch.zeros(len(weight)) if source.bias is None else source.bias.detach()
        self.whole = (weight / self.scales[:, None]).round().to(torch.int8)
        self.packed = self.pack(self.whole)

    def __getstate__(self) -> dict[str, Any]:
        """oneDNN's packed weights cannot be pickled."""
        return super().__getstate__() | {"packed": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.packed = self.pack(self.whole)

    def forward(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, -2).float()
        highest, lowest = rows.amax(1, keepdim=True), rows.amin(1, keepdim=True)
        steps = torch.maximum(highest / (255 - self.zero), lowest / -self.zero).clamp(min=1e-20)
        y = self.product(rows, 1 / steps).mul_(steps).add_(self.bias)
        return y.unflatten(0, x.shape[:-1])

    def pack(self, whole: Tensor) -> Any:
        return torch.ops.onednn.qlinear_prepack(whole, None)

    def product(self, rows: Tensor, factors: Tensor) -> Tensor:
        """Of the weights with `rows * factors`, rounded."""
        whole = (rows * factors).add_(self.zero + 0.5).int().byte()  # twice as fast as one cast
        return torch.ops.onednn.qlinear_pointwise(
            *(whole, 1.0, self.zero),
            *(self.packed, self.scales, self.zeros, None),
            *(1.0, 0, torch.float32, "none", [], ""),
        )


def quantise(trunk: Any, kind: type[Int8Linear] = Int8Linear) -> Any:
    """A timm vision transformer, changed in place."""
    after_fc1 = AFTER_GELU if type(trunk.blocks[0].mlp) is Mlp else SIGNED
    for path, layer in [*trunk.blocks.named_modules()]:
        # The first MLP tells flat patches apart by differences that rounding would wipe out.
        if isinstance(layer, nn.Linear) and not path.startswith("0.mlp"):
            zero = after_fc1 if path.endswith("fc2") else SIGNED
            trunk.blocks.set_submodule(path, kind(layer, zero))
    return trunk
