"""Mixed precision on CPUs and GPUs."""

import torch
from torch import Tensor

from .errors import DapeError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def resolve_precision(name: str, device: str | torch.device) -> str:
    """Turn `MODEL.PRECISION` into a key of `DTYPES`; "auto" is 16-bit only where that is faster."""
    kind, index = torch.device(device).type, torch.device(device).index or 0
    if kind == "cuda" and index >= (count := torch.cuda.device_count()):
        raise DapeError(f"MODEL.DEVICE is {str(device)!r}, but this machine has {count} GPUs.")
    if name != "auto":
        return name
    if kind == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    return "bf16" if kind == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16") else "fp32"


def autocast(precision: str, device: torch.device) -> torch.autocast:
    """Run a block at `precision`. "fp32" also switches an enclosing autocast off."""
    if precision == "fp32":
        return torch.autocast(device.type, enabled=False)
    return torch.autocast(device.type, DTYPES[precision])


def narrow(x: Tensor) -> Tensor:
    """`x` in the enclosing autocast's type, cast once for all the layers that read it."""
    kind = x.device.type
    return x.to(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else x


def widen(x: Tensor) -> Tensor:
    """16-bit floats become float32; float32 and float64 pass through."""
    return x.to(torch.promote_types(x.dtype, torch.float32))
