"""TFA (Wang et al.): Faster R-CNN, of which only the last layers are trained on the shots."""

from .method import METHOD
from .model import CosineFasterRCNN, FasterRCNN

__all__ = ["METHOD", "CosineFasterRCNN", "FasterRCNN"]
