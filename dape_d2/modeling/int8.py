"""Frozen linear layers in 8-bit integers, for x86 processors."""

import torch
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
        whole = (weight / self.scales[:, None]).round().to(torch.int8)
        self.packed = torch.ops.onednn.qlinear_prepack(whole, None)

    def forward(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, -2).float()
        highest, lowest = rows.amax(1, keepdim=True), rows.amin(1, keepdim=True)
        steps = torch.maximum(highest / (255 - self.zero), lowest / -self.zero).clamp(min=1e-20)
        shifted = torch.addcmul(torch.tensor(self.zero + 0.5), rows, 1 / steps)
        whole = shifted.int().byte()  # twice as fast as one cast
        y = torch.ops.onednn.qlinear_pointwise(
            *(whole, 1.0, self.zero),
            *(self.packed, self.scales, self.zeros, None),
            *(1.0, 0, torch.float32, "none", [], ""),
        )
        return torch.addcmul(self.bias, y, steps, out=y).unflatten(0, x.shape[:-1])
