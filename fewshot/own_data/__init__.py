"""Detectors for a user's own classes."""

from .adaptation import adapt, load

__all__ = ["adapt", "load"]
