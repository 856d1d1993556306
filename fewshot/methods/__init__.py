"""Few-shot methods. Each is the `METHOD` object of a module, in this package or outside it."""

from .loading import builtin_methods, load_method, method_module, method_name, method_source
from .method import Method

__all__ = [
    "Method",
    "builtin_methods",
    "load_method",
    "method_module",
    "method_name",
    "method_source",
]
