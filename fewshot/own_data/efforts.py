"""How much `adapt` spends: on the size of the images, and on training."""

from collections.abc import Sequence
from typing import NamedTuple

from detectron2.config import CfgNode

WORK = ("MOSAIC_MEGAPIXELS", "EPOCHS", "ITER_PER_BOX", "MIN_ITER", "MAX_ITER")


class Effort(NamedTuple):
    """
    Attributes:
        object_tokens: images are shown so that the smallest class's usual object is this wide...
        max_side: ... but with no longer a side. Time grows with its square, and more.
        work: a factor on the recipe's steps and mosaics.
    """

    object_tokens: float
    max_side: int
    work: int

    def scale_work(self, cfg: CfgNode, overridden: Sequence[str], tiled: bool) -> None:
        for key in WORK:
            # Only mosaics show a tiled image's objects at their size.
            needed = tiled and key == "MOSAIC_MEGAPIXELS" and not self.work
            if f"ADAPT.{key}" not in overridden:
                cfg.ADAPT[key] = 1.0 if needed else self.work * cfg.ADAPT[key]


EFFORTS = {"none": Effort(2.5, 672, 0), "normal": Effort(2.5, 672, 1), "high": Effort(4, 896, 4)}
