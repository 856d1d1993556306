"""Sparse R-CNN with plain fine-tuning, which is CoCo-RCNN's baseline."""

from .method import METHOD
from .model import SparseRCNN

__all__ = ["METHOD", "SparseRCNN"]
