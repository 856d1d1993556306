"""Checks of config values that would otherwise fail late or go wrong silently."""

import functools
import math
import re
from typing import Any

from detectron2.config import CfgNode
from detectron2.modeling import BACKBONE_REGISTRY, META_ARCH_REGISTRY

from .errors import DapeError
from .precision import DTYPES

CHOICES = {
    "MODEL.PRECISION": ["auto", *DTYPES],
    "MODEL.DAPE.POSITION_ENCODER": ["lrpe", "relation", "none"],
    "INPUT.FORMAT": ["RGB"],
    "INPUT.RANDOM_FLIP": ["horizontal", "none"],
    "INPUT.CROP.TYPE": ["absolute_range"],
    "SOLVER.OPTIMIZER": ["adamw", "sgd"],
    "SOLVER.LR_SCHEDULER_NAME": ["WarmupMultiStepLR", "WarmupCosineLR"],
    "SOLVER.CLIP_GRADIENTS.CLIP_TYPE": ["full_model"],
    "DATALOADER.SAMPLER_TRAIN": ["TrainingSampler", "RepeatFactorTrainingSampler"],
}
POSITIVE = [
    *(f"MODEL.DAPE.{key}" for key in ("HIDDEN_DIM", "NUM_HEADS", "NUM_POINTS", "NUM_QUERIES")),
    *(f"MODEL.DAPE.{key}" for key in ("DECODER_LAYERS", "LRPE_RANK", "ANCHOR_SIZE")),
    *(f"SOLVER.{key}" for key in ("IMS_PER_BATCH", "ACCUMULATION_STEPS", "BASE_LR")),
    "MODEL.MASK_DAPE.NUM_POINTS",
    "SOLVER.CHECKPOINT_PERIOD",
    "INPUT.MIN_SIZE_TEST",
    "TEST.IMS_PER_BATCH",
    "TEST.DETECTIONS_PER_IMAGE",
]


def _value(cfg: CfgNode, key: str) -> Any:
    return functools.reduce(getattr, key.split("."), cfg)


def require_positive(cfg: CfgNode, *keys: str) -> None:
    for key in keys:
        if not _value(cfg, key) > 0:
            raise DapeError(f"{key} is {_value(cfg, key)}, but must be positive.")


def require_not_negative(cfg: CfgNode, *keys: str) -> None:
    for key in keys:
        if not 0 <= _value(cfg, key) < math.inf:
            raise DapeError(f"{key} is {_value(cfg, key)}, but must be zero or more.")


def require_multiple(cfg: CfgNode, key: str, *divisors: int) -> None:
    require_positive(cfg, key)
    if any(_value(cfg, key) % divisor for divisor in divisors):
        multiples = " and of ".join(map(str, divisors))
        raise DapeError(f"{key} is {_value(cfg, key)}, but must be a multiple of {multiples}.")


def require_choice(cfg: CfgNode, key: str, choices: list[str]) -> None:
    if _value(cfg, key) not in choices:
        raise DapeError(f"{key} is {_value(cfg, key)!r}; choose from {', '.join(choices)}.")


def check_config(cfg: CfgNode) -> None:
    require_positive(cfg, *POSITIVE)
    require_not_negative(cfg, "TEST.TILE_SIZE", "TEST.SCORE_THRESH")
    for key, choices in CHOICES.items():
        require_choice(cfg, key, choices)
    require_choice(cfg, "MODEL.META_ARCHITECTURE", [name for name, _ in META_ARCH_REGISTRY])
    require_choice(cfg, "MODEL.BACKBONE.NAME", [name for name, _ in BACKBONE_REGISTRY])
    # Whether it exists is checked on use: a cluster's jobs are planned on another machine.
    if not re.fullmatch(r"cpu|cuda(:\d+)?", cfg.MODEL.DEVICE):
        raise DapeError(f"MODEL.DEVICE is {cfg.MODEL.DEVICE!r}; choose from cpu, cuda, cuda:<N>.")

    # A run of no steps turns given weights into a model folder.
    if cfg.SOLVER.MAX_ITER:
        require_positive(cfg, "SOLVER.MAX_ITER")
    if (cfg.MODEL.META_ARCHITECTURE == "MaskDAPE") != cfg.MODEL.MASK_ON:
        raise DapeError("MODEL.MASK_ON must be True for MaskDAPE, and for no other architecture.")
    if cfg.MODEL.META_ARCHITECTURE.endswith("DAPE"):
        _check_dape(cfg)


def _check_dape(cfg: CfgNode) -> None:
    dape = cfg.MODEL.DAPE
    require_multiple(cfg, "MODEL.DAPE.HIDDEN_DIM", 8, dape.NUM_HEADS)
    require_multiple(cfg, "MODEL.MASK_DAPE.DIM", 8)
    frozen = cfg.MODEL.BACKBONE.NAME == "FrozenViT"
    maps = 1 if frozen else len(cfg.MODEL.TIMM.OUT_INDICES) - cfg.MODEL.MASK_ON
    if not 0 < maps <= dape.NUM_LEVELS:
        raise DapeError(
            f"MODEL.DAPE.NUM_LEVELS is {dape.NUM_LEVELS}, but the backbone gives {maps} maps."
        )
