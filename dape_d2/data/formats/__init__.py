"""Annotation formats. They need no PyTorch.

path -> scope (an inventory of files) -> entries (parsed, with their images) -> assign and parts
-> assemble (a data set). One module a format does the parsing and nothing else.
"""

from .discovery import read_data, read_validation

__all__ = ["read_data", "read_validation"]
