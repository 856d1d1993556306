"""Package members that are imported on first use, so that reading data never waits for PyTorch."""

import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any


def lazy_members(package: str, members: Mapping[str, Sequence[str]]) -> Callable[[str], Any]:
    """A module's `__getattr__`, from the names that each of its submodules gives it."""
    modules = {name: module for module, names in members.items() for name in names}

    def find(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(importlib.import_module(modules[name], package), name)

    return find
