"""Strict loading of weights, with class rows matched by name."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from ..config.checks import detectors
from ..utils.errors import DapeError
from . import resnets
from .folder import WEIGHTS, backbone_hash, read_manifest, read_training_images
from .pickles import read_pickle

logger = logging.getLogger(__name__)


class ForeignFormat(Protocol):
    """A module that reads another project's checkpoints."""

    def recognises(self, tensors: dict[str, Tensor]) -> bool: ...

    def convert(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]: ...

    def class_names(self, tensors: dict[str, Tensor]) -> list[str]: ...


class Weights(NamedTuple):
    tensors: dict[str, Tensor]
    classes: Sequence[str] = ()
    backbone_hash: str | None = None
    # Classes that it has since dropped may be among these.
    trained_on: Sequence[str] = ()
    training_images: Sequence[int] = ()


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Read a `.pth` or `.pkl` file without running any code that it holds."""
    try:
        if path.suffix == ".pkl":
            return read_pickle(path)
        return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # unpickling a foreign file can fail in any way
        cause = getattr(error, "strerror", None) or "it is damaged, or holds more than tensors"
        raise DapeError(f"{path}: cannot read the checkpoint: {cause}.") from error


def read_weights(path: Path) -> Weights:
    """Read a model folder, a training checkpoint or any detector's `foreign_format`."""
    if path.name == WEIGHTS:
        path = path.parent
    if path.is_dir():
        manifest = read_manifest(path)
        try:
            tensors = load_file(path / WEIGHTS)
        except (OSError, SafetensorError) as error:
            raise DapeError(f"{path / WEIGHTS}: {error}") from error
        return _described(tensors, manifest | {"training_images": read_training_images(path)})
    content = read_checkpoint(path)
    tensors = content.get("model", content) if isinstance(content, dict) else None
    if not isinstance(tensors, dict):
        raise DapeError(f"{path} holds no state dict.")
    if resnets.recognises(tensors):
        raise DapeError(f"{path} holds a backbone alone. Give it as MODEL.TIMM.FILE.")
    # Our own checkpoints name their classes.
    for model in [] if "classes" in content else detectors().values():
        if (foreign := model.foreign_format) and foreign.recognises(tensors):
            return Weights(foreign.convert(tensors), foreign.class_names(tensors))
    return _described(tensors, content)


def _described(tensors: dict[str, Tensor], facts: dict[str, Any]) -> Weights:
    classes, earlier = facts.get("classes", ()), facts.get("trained_on", ())
    return Weights(
        tensors, classes, facts.get("backbone_hash"), earlier, facts.get("training_images", ())
    )


def load_weights(model: Any, path: Path, for_training: bool = False) -> None:
    """Load `path` into `model`, or refuse with the keys that do not fit.

    Class rows go to the model's class of the same name. With `for_training`, classes and
    `optional_parts` that the file lacks keep their initial values; this is how a head grows.
    """
    weights = read_weights(path)
    if weights.backbone_hash not in (None, backbone_hash(model)):
        raise DapeError(f"{path} was trained on a frozen backbone with other weights.")
    model.trained_on |= {*weights.classes, *weights.trained_on}
    model.training_images |= {*weights.training_images}
    own = model.state_dict()
    tensors = {model.renamed.get(key, key): tensor for key, tensor in weights.tensors.items()}

    if weights.classes and model.class_names:
        new = [name for name in model.class_names if name not in weights.classes]
        if new and not for_training:
            raise DapeError(f"{path} was not trained on the classes {new}.")
        rows = [row for row, name in enumerate(model.class_names) if name not in new]
        source_rows = [weights.classes.index(model.class_names[row]) for row in rows]
        for key, spare in model.class_tensors().items():
            # A class may have several rows, and a background row may follow the last class.
            block = (len(own[key]) - spare) // len(model.class_names)
            end = block * len(weights.classes)
            if key in tensors and tensors[key].shape == (end + spare, *own[key].shape[1:]):
                grown, source = own[key].clone(), tensors[key].to(own[key])
                grown[_spread(rows, block)] = source[_spread(source_rows, block)]
                grown[len(grown) - spare :] = source[end:]
                tensors[key] = grown

    def excused(key: str) -> bool:
        return for_training and any(part in key for part in model.optional_parts)

    problems = {
        "missing": [k for k in own if k not in tensors and not excused(k)],
        "unexpected": [k for k in tensors if k not in own and not excused(k)],
        "wrong shape": [k for k in own if k in tensors and own[k].shape != tensors[k].shape],
    }
    if lines := [f"{kind}: {_abridge(keys)}" for kind, keys in problems.items() if keys]:
        raise DapeError("\n  ".join([f"{path} does not fit the configured model.", *lines]))
    if fresh := model.load_state_dict(tensors, strict=False).missing_keys:
        logger.info("Not in %s, so newly initialised: %s", path, _abridge(fresh))


def _spread(classes: Sequence[int], block: int) -> list[int]:
    return [block * index + row for index in classes for row in range(block)]


def _abridge(keys: Sequence[str], limit: int = 5) -> str:
    rest = f" and {len(keys) - limit} more" if len(keys) > limit else ""
    return ", ".join(keys[:limit]) + rest
