"""Meta-DAPE (Hou et al.): episodic training, and classes given by prototypes."""

from .method import METHOD
from .model import MetaDAPE

__all__ = ["METHOD", "MetaDAPE"]
