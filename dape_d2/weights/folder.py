"""A saved model: a folder of safetensors weights, a config and a small manifest."""

import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from detectron2.config import CfgNode
from safetensors.torch import save

from ..config import dape_defaults
from ..config.keys import covers, restricted
from ..config.loading import read_config
from ..utils.errors import DapeError, explain
from ..utils.files import atomic_path, write_json, write_text

FORMAT_VERSION = 2
MANIFEST, CONFIG, WEIGHTS = "model.json", "config.yaml", "model.safetensors"
# The `image_marks` of what it learned from, as little-endian int64. Version 1 has no such file.
IMAGES = "training_images.bin"


def backbone_hash(model: Any) -> str | None:
    """Identifies a frozen backbone, which a saved model names but does not hold."""
    return getattr(model.backbone, "weights_hash", None)


def weights_file(path: Path) -> Path:
    """The file that holds the tensors of a model folder or checkpoint."""
    return path / WEIGHTS if path.is_dir() else path


def save_model(model: Any, cfg: CfgNode, folder: Path) -> None:
    """Write everything that prediction needs. The manifest comes last and marks it complete."""
    known = [*dape_defaults(), *model.config_sections]
    stored = restricted(cfg, partial(covers, known))
    # Where and from what it was trained is no business of the machine that loads it.
    stored.MODEL.WEIGHTS = stored.MODEL.FOLDER = ""
    if stored.MODEL.TIMM.FILE:
        stored.MODEL.TIMM.FILE = str(Path(stored.MODEL.TIMM.FILE).absolute())
    del stored.MODEL["DEVICE"], stored["OUTPUT_DIR"]

    new = [folder / name for name in (WEIGHTS, CONFIG, IMAGES) if not (folder / name).exists()]
    manifest = {
        "format_version": FORMAT_VERSION,
        "classes": model.class_names,
        "trained_on": sorted(model.trained_on),
        "backbone_hash": backbone_hash(model),
    }
    try:
        with atomic_path(folder / WEIGHTS) as temporary:
            temporary.write_bytes(save({k: v.contiguous() for k, v in model.state_dict().items()}))
            (folder / MANIFEST).unlink(missing_ok=True)
        write_text(folder / CONFIG, stored.dump())
        with atomic_path(folder / IMAGES) as temporary:
            temporary.write_bytes(np.array(sorted(model.training_images), "<i8").tobytes())
        write_json(folder / MANIFEST, manifest)
    except BaseException:  # half a model would stand in the way of the next attempt
        for file in new:
            file.unlink(missing_ok=True)
        raise


def read_manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        newer = manifest["format_version"] > FORMAT_VERSION
        if not (newer or _is_names(manifest["classes"] + manifest.get("trained_on", []))):
            raise ValueError("its classes are not a list of names")
    except OSError as error:
        raise DapeError(f"{folder} is not a complete model folder: {explain(error)}") from error
    except (KeyError, TypeError, ValueError) as error:
        raise DapeError(f"{folder / MANIFEST} is damaged: {error}.") from error
    if newer:
        raise DapeError(
            f"{folder} has model format {manifest['format_version']}, but this release reads up "
            f"to {FORMAT_VERSION}. Upgrade DAPE."
        )
    return manifest


def read_training_images(folder: Path) -> list[int]:
    if not (file := folder / IMAGES).exists():
        return []
    if len(content := file.read_bytes()) % 8:
        raise DapeError(f"{file} is damaged.")
    return np.frombuffer(content, "<i8").tolist()


def _is_names(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


def load_model_config(
    folder: str | Path, overrides: Sequence[str] = (), defaults: CfgNode | None = None
) -> CfgNode:
    """The config under which `build_model` and `DefaultPredictor` give the saved model.

    Models of `fewshot`'s own architectures have further keys: use its function of this name.
    """
    read_manifest(Path(folder))
    cfg = read_config(Path(folder) / CONFIG, overrides, defaults)
    cfg.MODEL.FOLDER = str(folder)
    return cfg
