"""Class maps, our own method and the default: a detector that reads similarities to prototypes.

Shapes: B images, K classes, W of them asked for in each image, P = B x W such pairs, N queries a
pair, G object slots, F the backbone's channels, and (h, w) its grid of S tokens.
"""

from .method import METHOD
from .model import ClassMaps

__all__ = ["METHOD", "ClassMaps"]
