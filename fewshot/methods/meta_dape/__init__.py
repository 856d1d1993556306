"""Meta-DAPE: episodic training, and classes given by prototypes."""

from .maps import MetaDAPEOnMaps
from .method import METHOD
from .model import MetaDAPE

__all__ = ["METHOD", "MetaDAPE", "MetaDAPEOnMaps"]
