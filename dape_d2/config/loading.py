"""Reading config files and KEY VALUE overrides."""

from collections.abc import Sequence
from importlib import resources
from operator import attrgetter
from pathlib import Path
from typing import Any

import yaml
from detectron2.config import CfgNode
from detectron2.modeling import META_ARCH_REGISTRY

from ..utils.errors import DapeError
from .checks import check_config, check_values, detectors
from .defaults import dape_defaults
from .keys import flatten
from .migrations import migrate_config

KINDS = {bool: "True or False", int: "a whole number", float: "a number"} | dict.fromkeys(
    (list, tuple), """a list in quotes, such as "[1, 2]" or "['a']\""""
)


def packaged_configs() -> Path:
    return Path(str(resources.files("dape_d2.configs")))


def load_config(
    name: str | Path, overrides: Sequence[str] = (), defaults: CfgNode | None = None
) -> CfgNode:
    """Read a YAML config without running any code that it holds.

    Args:
        name: a file, or the name of a packaged config such as "coco/dape_r50_1x.yaml".
        overrides: alternating keys and values, applied last.
        defaults: the keys that the file may set; by default, Detectron2's and DAPE's.
    """
    cfg = read_config(name, overrides, defaults)
    check_values(cfg, overrides[::2])
    return cfg


def read_config(name: str | Path, overrides: Sequence[str], defaults: CfgNode | None) -> CfgNode:
    """`load_config` with only the checks that any saved model passes."""
    path = _locate(name, Path())
    if not path.is_file():
        raise DapeError(f"{name}: no such config file.")
    cfg = dape_defaults() if defaults is None else defaults.clone()
    # yacs reports unknown keys and wrong types through assorted built-in exceptions.
    try:
        _merge_file(cfg, path)
    except RecursionError as error:
        raise DapeError(f"{path} is its own _BASE_, or is nested too deeply.") from error
    except (AttributeError, TypeError) as error:
        raise DapeError(f"{path} does not hold config keys and their values.") from error
    except (AssertionError, KeyError, ValueError, OSError, yaml.YAMLError) as error:
        raise DapeError(f"{path}: {error}") from error
    if len(overrides) % 2:
        raise DapeError(f"Bad KEY VALUE override: {overrides[-1]} has no value.")
    for key, value in zip(overrides[::2], overrides[1::2]):
        _override(cfg, key, value)
        if key == "TEST.TILE_SIZE":  # whoever sets their size wants tiles
            cfg.TEST.TILES.ALWAYS = True
    check_config(cfg)
    return cfg


def _locate(name: str | Path, folder: Path) -> Path:
    """A file relative to `folder`, or else the packaged config of that name."""
    own = folder / Path(name).expanduser()
    packaged = packaged_configs() / str(name).removeprefix("configs/")
    return packaged if packaged.is_file() and not own.is_file() else own


def _merge_file(cfg: CfgNode, path: Path) -> None:
    settings = yaml.safe_load(path.read_bytes())
    bases = settings.pop("_BASE_", [])
    for base in [bases] if isinstance(bases, str) else bases:
        _merge_file(cfg, _locate(base, path.parent))
    migrate_config(settings)
    if (
        name := flatten(settings).get("MODEL.META_ARCHITECTURE")
    ) and name not in META_ARCH_REGISTRY:
        raise DapeError(
            f"{path} needs the architecture {name!r}, which is none of {', '.join(detectors())}. "
            "If it is a method's of your own, name that module with --method, or method= in Python."
        )
    cfg.merge_from_other_cfg(_with_floats(CfgNode(settings), cfg))


def _override(cfg: CfgNode, key: str, value: Any) -> None:
    try:
        old = attrgetter(key)(cfg)
    except AttributeError as error:
        raise DapeError(f"Bad KEY VALUE override: there is no key {key}.") from error
    # yacs would read the folder 2024 as a number.
    is_text = isinstance(old, str) and not str(value).startswith(("'", '"'))
    try:
        new = repr(str(value)) if is_text else float(value) if isinstance(old, float) else value
        cfg.merge_from_list([key, new])
    except (AssertionError, KeyError, TypeError, ValueError) as error:
        kind = KINDS.get(type(old), "another kind of value")
        raise DapeError(f"Bad KEY VALUE override: {key} takes {kind}, not {value}.") from error


def _with_floats(loaded: CfgNode, defaults: CfgNode) -> CfgNode:
    """yacs would refuse a 1 in the place of a 1.0."""
    for key, value in loaded.items():
        if isinstance(value, CfgNode) and isinstance(defaults.get(key), CfgNode):
            _with_floats(value, defaults[key])
        elif type(value) is int and isinstance(defaults.get(key), float):
            loaded[key] = float(value)
    return loaded
