"""How much `adapt` spends: on the size of the images, and on training."""

from collections.abc import Sequence
from typing import NamedTuple

from detectron2.config import CfgNode

STEPS = ("EPOCHS", "ITER_PER_BOX", "MIN_ITER", "MAX_ITER")
SHORTCUTS = {
    "MODEL.TIMM.INT8": True,
    "META.TEST_WAYS": 3,
    "CLASS_MAPS.REFINER_PASSES": 3,
    "CLASS_MAPS.REFINED_SCORE": 0.03,
}
# For the recipe that trains the whole head.
SHORT_SCHEDULE = (
    "ADAPT.MOSAIC_MEGAPIXELS",
    "6.0",
    "ADAPT.MIN_ITER",
    "150",
    "ADAPT.BASE_LR",
    "0.0008",
)


class Effort(NamedTuple):
    """
    Attributes:
        object_tokens: images are shown so that the smallest class's usual object is this wide...
        max_side: ... but with no longer a side. Time grows with its square, and more.
        mosaics: a factor on the recipe's. With none, no step is taken either. More steps on the
            same images would only learn them by heart.
        shortcuts: whether to halve the time, for about a point of AP.
    """

    object_tokens: float
    max_side: int
    mosaics: int
    shortcuts: bool

    def scale_work(self, cfg: CfgNode, overridden: Sequence[str], tiled: bool) -> None:
        work: dict[str, float] = {} if self.mosaics else dict.fromkeys(STEPS, 0)
        # Only mosaics show a tiled image's objects at their size.
        work["MOSAIC_MEGAPIXELS"] = self.mosaics * cfg.ADAPT.MOSAIC_MEGAPIXELS or float(tiled)
        cfg.ADAPT.update({k: value for k, value in work.items() if f"ADAPT.{k}" not in overridden})


EFFORTS = {
    "none": Effort(2.5, 672, 0, shortcuts=True),
    "normal": Effort(2.5, 672, 1, shortcuts=True),
    "high": Effort(4, 896, 4, shortcuts=False),
}
