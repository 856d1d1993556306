"""Annotation formats. They need no PyTorch."""

from .discovery import inspect_data, read_data

__all__ = ["inspect_data", "read_data"]
