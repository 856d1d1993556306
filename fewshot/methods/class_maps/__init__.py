"""Meta-DAPE on class maps, the `lite` preset's model. This is our addition to the paper.

Shapes: B images, K classes, W of them asked for in each image, P = B x W such pairs, N queries a
pair, G object slots, F the backbone's channels, and (h, w) its grid of S tokens.
"""

from .model import MetaDAPEOnMaps

__all__ = ["MetaDAPEOnMaps"]
