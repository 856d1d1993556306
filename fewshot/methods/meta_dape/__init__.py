"""Meta-DAPE: episodic training, and classes given by prototypes."""

from ..finetune import METHOD
from .model import MetaDAPE

__all__ = ["METHOD", "MetaDAPE"]
