"""CoCo-RCNN: a Sparse R-CNN base model, fine-tuned with the CoCo loss."""

from .method import METHOD
from .model import CoCoRCNN

__all__ = ["METHOD", "CoCoRCNN"]
