"""Checks of this package's config values, so that a mistake does not wait for base training."""

from detectron2.config import CfgNode
from detectron2.modeling import META_ARCH_REGISTRY

from dape_d2.config.checks import (
    CHOICES,
    FACTORS,
    NAMES,
    detectors,
    require_choice,
    require_lists,
    require_multiple,
    require_not_negative,
    require_positive,
)

from .methods.coco_rcnn.model import REGULARISERS

POSITIVE = [
    *("ADAPT.IMS_PER_BATCH", "ADAPT.BASE_LR", "LORA.RANK", "META.WAYS", "META.MAX_SHOTS"),
    *("META.TEST_WAYS", "META.STEM_DIM", "META.WORDS", "ADAPT.WAYS"),
    *(f"SPARSE_RCNN.{key}" for key in ("NUM_PROPOSALS", "NUM_HEADS", "DYNAMIC_DIM", "RESOLUTION")),
    *("SPARSE_RCNN.ATTENTION_HEADS", "COCO_RCNN.TEMPERATURE", "COCO_RCNN.PROJECTION_DIM"),
]
NOT_NEGATIVE = [
    *(f"ADAPT.{key}" for key in ("MOSAIC_MEGAPIXELS", "MOSAIC_TURNS", "DOUBT_LEVEL", "MAX_ITER")),
    *("META.WORD_WEIGHT", "COCO_RCNN.NEGATIVES"),
]
UNSIGNED = ("ADAPT", "LORA", "META", "SPARSE_RCNN", "TFA", "COCO_RCNN.WEIGHT")


def check_fewshot_values(cfg: CfgNode) -> None:
    """`dape_d2.validation.check_values` for this package's keys."""
    require_not_negative(cfg, *UNSIGNED)
    require_positive(cfg, "SPARSE_RCNN.FFN_DIM")
    require_lists(cfg, {"ADAPT.LR_FACTORS": FACTORS, "LORA.TARGETS": NAMES})


def check_fewshot_config(cfg: CfgNode) -> None:
    require_positive(cfg, *POSITIVE)
    require_not_negative(cfg, *NOT_NEGATIVE)
    architecture = META_ARCH_REGISTRY.get(cfg.MODEL.META_ARCHITECTURE)
    if cfg.ADAPT.MIN_ITER or not architecture.learns_without_steps:
        require_positive(cfg, "ADAPT.MIN_ITER")
    require_choice(cfg, "ADAPT.RANDOM_FLIP", CHOICES["INPUT.RANDOM_FLIP"])
    require_choice(cfg, "ADAPT.META_ARCHITECTURE", ["", *detectors()])
    require_choice(cfg, "COCO_RCNN.REGULARISER", list(REGULARISERS))
    require_multiple(cfg, "SPARSE_RCNN.HIDDEN_DIM", 8, cfg.SPARSE_RCNN.ATTENTION_HEADS)
