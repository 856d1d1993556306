"""Plain forms of the operations that the tracer, TensorRT or OpenVINO lack."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from dape_d2.modeling.int8 import Int8Linear
from dape_d2.utils.tracing import larger


class PlainOperators(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.interpolate and kwargs.get("antialias") and kwargs["mode"] == "bicubic":
            return resize(args[0], kwargs["size"], 2, cubic=True)
        if func is Tensor.unflatten:  # the tracer would lose the number of axes
            x, axis, sizes = args
            return x.reshape(*x.shape[:axis], *sizes, *x.shape[axis % x.ndim + 1 :])
        if func is F.layer_norm:
            args = (args[0], [*map(int, args[1])], *args[2:])
        if func == Tensor.mT.__get__:  # type: ignore[attr-defined]
            return args[0].transpose(-1, -2)
        return func(*args, **kwargs)


def _triangle(x: Tensor) -> Tensor:
    return (1 - x).clamp(min=0)


def _keys(x: Tensor) -> Tensor:
    """Keys' cubic, with a = -1/2."""
    inner, outer = (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2
    return torch.where(x < 1, inner, outer) * (x < 2)


def resize(x: Tensor, size: Any, axis: int, cubic: bool = False) -> Tensor:
    """Pillow's resizing of this axis and the next, with a kernel that widens where it shrinks."""
    for offset, new in enumerate(size):
        x = _resample(x, axis + offset, new, *((_keys, 2) if cubic else (_triangle, 1)))
    return x


def _resample(x: Tensor, axis: int, new: Any, kernel: Callable, reach: int) -> Tensor:
    old = x.shape[axis]
    step = torch.as_tensor(old).float() / new
    centres = (torch.arange(new)[:, None] + 0.5) * step
    first = (centres + 0.5 - reach * step.clamp(min=1)).floor().long()
    taps = first + torch.arange(2 * reach * larger(old, new) // new + 1)
    inside = taps.clamp(0, old - 1)
    weights = kernel((taps + 0.5 - centres).abs() / step.clamp(min=1)) * (taps == inside)
    weights = weights / weights.sum(1, keepdim=True)
    samples = x.index_select(axis, inside.flatten()).unflatten(axis, taps.shape)
    return (samples * weights.view(*taps.shape, *[1] * (x.ndim - axis - 1))).sum(axis + 1)


class _Dequantised(torch.autograd.Function):
    """Keeps int8 weights as they are in the file."""

    @staticmethod
    def forward(_: Any, whole: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
        return whole * scales

    @staticmethod
    def symbolic(graph: Any, *inputs: Any) -> Any:
        return graph.op("DequantizeLinear", *inputs, axis_i=1)


class ExportedInt8Linear(Int8Linear):
    """In signed bytes around zero, between QuantizeLinear and DequantizeLinear."""

    def pack(self, whole: Tensor) -> Any:
        self.offset = (self.zero - 128) * whole.sum(1) * self.scales
        return whole.T.contiguous()

    def product(self, rows: Tensor, factors: Tensor) -> Tensor:
        shift = self.zero - 128
        rows = rows * factors + shift if shift else rows * factors
        rows = torch.fake_quantize_per_tensor_affine(rows, 1.0, 0, -128, 127)
        y = rows @ _Dequantised.apply(self.packed, self.scales, self.zeros.char())
        # With an addition, ONNX Runtime would make it a Gemm, in floats.
        return y - self.offset if shift else y
