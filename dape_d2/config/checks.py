"""Checks of config values that would otherwise fail late or go wrong silently."""

import logging
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Any

from detectron2.config import CfgNode, get_cfg
from detectron2.modeling import BACKBONE_REGISTRY, META_ARCH_REGISTRY

from ..utils.errors import DapeError
from ..utils.precision import DTYPES
from .keys import covers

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
    *(f"MODEL.DAPE.{key}" for key in ("NMS_CANDIDATES", "POOLING_SIGMA")),
    *(f"TEST.TILES.{key}" for key in ("MIN_ACROSS", "MAX_COUNT")),
    *(f"SOLVER.{key}" for key in ("IMS_PER_BATCH", "ACCUMULATION_STEPS", "BASE_LR")),
    "MODEL.MASK_DAPE.NUM_POINTS",
    "SOLVER.CHECKPOINT_PERIOD",
    "INPUT.MIN_SIZE_TEST",
    "TEST.IMS_PER_BATCH",
    "TEST.DETECTIONS_PER_IMAGE",
]
# No number in these sections means anything below zero.
UNSIGNED = ("SOLVER", "INPUT", "DATALOADER", "TEST", "MODEL.DAPE", "MODEL.MASK_DAPE")
UNLIMITED = (
    "DATALOADER.FEATURE_CACHE_GB",
    *("SOLVER.CLIP_GRADIENTS.CLIP_VALUE", "SOLVER.CLIP_GRADIENTS.NORM_TYPE"),
)
# Detectron2's own trainer reads these, and ours does not.
IGNORED = [
    *(f"SOLVER.{key}" for key in ("NESTEROV", "WEIGHT_DECAY_NORM", "WEIGHT_DECAY_BIAS")),
    *(f"SOLVER.{key}" for key in ("BIAS_LR_FACTOR", "WARMUP_METHOD", "REFERENCE_WORLD_SIZE")),
    *("SOLVER.CLIP_GRADIENTS.NORM_TYPE", "TEST.AUG.ENABLED", "TEST.PRECISE_BN.ENABLED"),
]
# A test of a list, and what it asks for.
ListRule = tuple[Callable[[Any], bool], str]


def _all(kind: Any, values: Any) -> bool:
    return all(isinstance(value, kind) for value in values)


def _is_factor(pair: Any) -> bool:
    match pair:
        case [str(), int(factor) | float(factor)]:
            return factor >= 0
    return False


def numbers(count: int) -> ListRule:
    return (lambda v: len(v) == count and _all(int | float, v), f"{count} numbers")


NAMES: ListRule = (lambda v: _all(str, v), "names in quotes")
FACTORS: ListRule = (lambda v: all(map(_is_factor, v)), "['text', factor] pairs")
SIZES: ListRule = (lambda v: _all(int | float, v) and min(v, default=0) > 0, "sizes in pixels")
CHANNELS: ListRule = (lambda v: len(v) in (1, 3) and _all(int | float, v), "a number a channel")
LISTS: dict[str, ListRule] = {
    **dict.fromkeys(("DATASETS.TRAIN", "DATASETS.TEST", "MODEL.CLASS_NAMES"), NAMES),
    **dict.fromkeys(("INPUT.MIN_SIZE_TRAIN", "INPUT.CROP.MIN_SIZES"), SIZES),
    **dict.fromkeys(("MODEL.PIXEL_MEAN", "MODEL.PIXEL_STD"), CHANNELS),
    "INPUT.CROP.SIZE": (lambda v: len(v) == 2 and _all(int | float, v), "two sizes"),
    "MODEL.TIMM.OUT_INDICES": (lambda v: bool(v) and _all(int, v), "one or more indices"),
    "SOLVER.STEPS": (lambda v: _all(int | float, v), "iterations"),
    "SOLVER.LR_FACTORS": FACTORS,
    "TEST.COINCIDING_CLASSES": (lambda v: all(_all(str, p) and len(p) == 2 for p in v), "pairs"),
}

logger = logging.getLogger(__name__)


def _value(cfg: CfgNode, key: str) -> Any:
    return attrgetter(key)(cfg)


def _numbers(cfg: CfgNode, key: str) -> Iterator[tuple[str, float]]:
    if isinstance(value := _value(cfg, key), CfgNode):
        for name in value:
            yield from _numbers(cfg, f"{key}.{name}")
    elif isinstance(value, int | float):
        yield key, value


def require_positive(cfg: CfgNode, *keys: str) -> None:
    for key in keys:
        if not _value(cfg, key) > 0:
            raise DapeError(f"{key} is {_value(cfg, key)}, but must be positive.")


def require_not_negative(cfg: CfgNode, *keys: str) -> None:
    """A section stands for all the numbers in it."""
    for key, value in (item for name in keys for item in _numbers(cfg, name)):
        if not (0 <= value < math.inf or (value == math.inf and key in UNLIMITED)):
            raise DapeError(f"{key} is {value}, but must be zero or more.")


def require_lists(cfg: CfgNode, rules: Mapping[str, ListRule]) -> None:
    for key, (holds, wanted) in rules.items():
        if not holds(values := _value(cfg, key)):
            raise DapeError(f"{key} is {list(values)}, but must list {wanted}.")


def require_multiple(cfg: CfgNode, key: str, *divisors: int) -> None:
    require_positive(cfg, key)
    if any(_value(cfg, key) % divisor for divisor in divisors):
        multiples = " and of ".join(map(str, divisors))
        raise DapeError(f"{key} is {_value(cfg, key)}, but must be a multiple of {multiples}.")


def require_choice(cfg: CfgNode, key: str, choices: list[str]) -> None:
    if _value(cfg, key) not in choices:
        raise DapeError(f"{key} is {_value(cfg, key)!r}; choose from {', '.join(choices)}.")


def detectors() -> dict[str, Any]:
    """The architectures that subclass `Detector`. Detectron2's own lack what our trainer needs."""
    return {name: model for name, model in META_ARCH_REGISTRY if hasattr(model, "class_tensors")}


def check_values(cfg: CfgNode, overridden: Sequence[str]) -> None:
    """Checks for a config about to be run. Saved models are exempt, so that they always open."""
    require_not_negative(cfg, *UNSIGNED)
    require_positive(cfg, "MODEL.DAPE.FFN_DIM", "INPUT.MAX_SIZE_TRAIN", "INPUT.MAX_SIZE_TEST")
    require_lists(cfg, LISTS)
    require_choice(cfg, "INPUT.MIN_SIZE_TRAIN_SAMPLING", ["choice", "range"])
    if cfg.INPUT.MIN_SIZE_TRAIN_SAMPLING == "range":
        span = (lambda v: len(v) == 2 and v[0] <= v[1], "the two ends of its range")
        require_lists(cfg, {"INPUT.MIN_SIZE_TRAIN": span})
    defaults, name = get_cfg(), cfg.MODEL.META_ARCHITECTURE
    unread = [key for key in IGNORED if _value(cfg, key) != _value(defaults, key)]
    unread += [key for key in overridden if covers(detectors()[name].unread_keys, key)]
    if unread:
        logger.warning("These settings have no effect on %s: %s.", name, ", ".join(unread))


def check_config(cfg: CfgNode) -> None:
    require_positive(cfg, *POSITIVE)
    require_not_negative(cfg, "TEST.TILE_SIZE", "TEST.SCORE_THRESH")
    if not (0 <= cfg.TEST.TILES.OVERLAP < 1 < cfg.TEST.TILES.LEVEL_STEP):
        raise DapeError("TEST.TILES needs an OVERLAP from 0 to below 1, and a LEVEL_STEP above 1.")
    for key, choices in CHOICES.items():
        require_choice(cfg, key, choices)
    require_choice(cfg, "MODEL.META_ARCHITECTURE", list(detectors()))
    require_choice(cfg, "MODEL.BACKBONE.NAME", [name for name, _ in BACKBONE_REGISTRY])
    # Whether it exists is checked on use: a cluster's jobs are planned on another machine.
    if not re.fullmatch(r"cpu|cuda(:\d+)?", cfg.MODEL.DEVICE):
        raise DapeError(f"MODEL.DEVICE is {cfg.MODEL.DEVICE!r}; choose from cpu, cuda, cuda:<N>.")

    # A run of no steps turns given weights into a model folder.
    if cfg.SOLVER.MAX_ITER:
        require_positive(cfg, "SOLVER.MAX_ITER")
    META_ARCH_REGISTRY.get(cfg.MODEL.META_ARCHITECTURE).check_config(cfg)
