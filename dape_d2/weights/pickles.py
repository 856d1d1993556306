"""Detectron2's `.pkl` weights, read without running any code that they name."""

import pickle
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor


class _DType:
    def __init__(self, code: str, *_: object) -> None:
        self.code, self.byte_order = code, "="

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.byte_order = state[1]


class _Array:
    """Stands in for NumPy's arrays, whose own constructors can be made to read any memory."""

    def __init__(self, *arguments: Any) -> None:
        if len(arguments) == 4:  # protocol 5; earlier ones set the state afterwards
            self._fill(*arguments)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, dtype, fortran, data = state[-4:]
        self._fill(data, dtype, shape, "F" if fortran else "C")

    def _fill(self, data: bytes | str, dtype: _DType, shape: tuple[int, ...], order: Any) -> None:
        kind = np.dtype(dtype.byte_order + dtype.code)
        values = np.frombuffer(_to_bytes(data), kind).reshape(shape, order=order)
        self.tensor = torch.from_numpy(values.astype(kind.newbyteorder("="), order="C"))


def _to_bytes(data: bytes | str, *_: object) -> bytes:
    """Pickles of protocol 2 and below hold bytes as Latin-1 text."""
    return data.encode("latin1") if isinstance(data, str) else data


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        match module.partition(".")[0], name:
            case "numpy", "dtype":
                return _DType
            case "numpy", "ndarray" | "_reconstruct" | "_frombuffer":
                return _Array
            case "_codecs", "encode":
                return _to_bytes
            case "collections", "OrderedDict":
                return type("Mapping", (dict,), {})  # one with attributes, for `_metadata`
        raise pickle.UnpicklingError(f"it names {module}.{name}")


def read_pickle(path: Path) -> dict[str, Tensor]:
    """The arrays of a model-zoo file or of a Caffe2 one, by name."""
    with path.open("rb") as file:
        content = _Unpickler(file, encoding="latin1").load()
    arrays = content.get("model", content.get("blobs", content))
    return {key: value.tensor for key, value in arrays.items() if isinstance(value, _Array)}
