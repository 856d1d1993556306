"""Detectors for a user's own classes."""

from .adaptation import adapt
from .model import load

__all__ = ["adapt", "load"]
