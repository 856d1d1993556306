"""Meta-DAPE: episodic training, and classes given by prototypes."""

from ..class_maps import MetaDAPEOnMaps
from ..class_maps.method import METHOD
from .model import MetaDAPE

__all__ = ["METHOD", "MetaDAPE", "MetaDAPEOnMaps"]
