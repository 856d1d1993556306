"""Few-shot methods. `--method a-b` is the `METHOD` object of the module `a_b` in this package."""

import importlib

from .method import Method

__all__ = ["Method", "load_method"]


def load_method(name: str) -> Method:
    return importlib.import_module(f".{name.replace('-', '_')}", __name__).METHOD
