"""A config's values by their dotted keys, such as SOLVER.BASE_LR."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from detectron2.config import CfgNode


def flatten(cfg: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, value in cfg.items():
        key = f"{prefix}{name}"
        values |= flatten(value, f"{key}.") if value and isinstance(value, dict) else {key: value}
    return values


def covers(sections: Iterable[str], key: str) -> bool:
    """Whether the key is one of these, or lies in one."""
    return f"{key}.".startswith(tuple(f"{section}." for section in sections))


def restricted(cfg: CfgNode, keep: Callable[[str], bool]) -> CfgNode:
    """A copy with only the keys to `keep`."""
    cfg = cfg.clone()
    cfg.defrost()
    for key in flatten(cfg):
        if not keep(key):
            pop(cfg, key)
    return cfg


def pop(cfg: dict[str, Any], key: str) -> Any:
    """Remove a key, and any section that this leaves empty."""
    name, _, rest = key.partition(".")
    if not rest:
        return cfg.pop(name)
    value = pop(cfg[name], rest)
    if not cfg[name]:
        del cfg[name]
    return value


def put(cfg: dict[str, Any], key: str, value: Any) -> None:
    *sections, name = key.split(".")
    for section in sections:
        cfg = cfg.setdefault(section, {})
    cfg[name] = value
