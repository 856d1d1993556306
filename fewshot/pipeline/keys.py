"""Which parts of a config each kind of stage depends on."""

import copy
import functools
import operator
from pathlib import Path
from typing import Any, NamedTuple

from detectron2.config import CfgNode
from detectron2.modeling import META_ARCH_REGISTRY

from dape_d2.config import dape_defaults
from dape_d2.data.feature_cache import frozen_backbone
from dape_d2.utils.files import hash_file, hash_values
from dape_d2.utils.precision import resolve_precision
from dape_d2.weights import weights_file

from ..methods import Method

# The last release in which the same settings came to give other results. Raise it when they do.
NUMERICS = "0.4.0"
NO_EFFECT = (
    "OUTPUT_DIR",
    "DATASETS",
    "DATALOADER.NUM_WORKERS",
    "DATALOADER.FEATURE_CACHE_GB",
    "SOLVER.CHECKPOINT_PERIOD",
)
TESTING = (
    *("TEST", "INPUT.MIN_SIZE_TEST", "INPUT.MAX_SIZE_TEST"),
    *("META.TEST_WAYS", "COCO_RCNN.ASSIGNMENT_SEED"),
)


class ConfigKeys(NamedTuple):
    """Hashes of the settings up to and including each step."""

    base: str
    adaptation: str
    testing: str


def config_keys(cfg: CfgNode, method: Method) -> ConfigKeys:
    settings = _without(cfg, NO_EFFECT)
    model = settings["MODEL"]
    # What a setting stands for counts, not how it is spelt.
    if cfg.MODEL.PRECISION == "auto":
        model["PRECISION"] = resolve_precision("auto", cfg.MODEL.DEVICE)
    files = [(model, "WEIGHTS"), (model, "FOLDER"), (model["TIMM"], "FILE")]
    for node, key in [*files, (settings["COCO_RCNN"], "ENCODER_FILE")]:
        node[key] = node[key] and hash_file(weights_file(Path(node[key])))
    shared = (NUMERICS, backbone_hash(cfg))
    # Plain base training reads only its architecture's sections, so methods can share it.
    read = {*dape_defaults(), *META_ARCH_REGISTRY.get(cfg.MODEL.META_ARCHITECTURE).config_sections}
    plain = type(method).train_base is Method.train_base
    adaptation = tuple(name for name in cfg if plain and name not in read)
    return ConfigKeys(
        base=hash_values(shared, _without(settings, TESTING + adaptation)),
        # Mosaics show objects at the scale of the tiles.
        adaptation=hash_values(shared, _without(settings, TESTING), cfg.TEST.TILE_SIZE),
        testing=hash_values(shared, settings),
    )


def backbone_hash(cfg: CfgNode) -> str | None:
    """That of a frozen backbone's weights."""
    on_cpu = cfg.clone()  # planning needs no GPU
    on_cpu.MODEL.DEVICE = "cpu"
    backbone = frozen_backbone(on_cpu)
    return backbone.weights_hash if backbone else None


def same_base_recipe(cfg: CfgNode, other: CfgNode) -> bool:
    """Whether two configs of Meta-DAPE train the same base model, on whatever machine."""
    ignored = (*NO_EFFECT, *TESTING, "ADAPT", "MODEL.DEVICE", "MODEL.PRECISION", "MODEL.TIMM.FILE")
    return hash_values(_without(cfg, ignored)) == hash_values(_without(other, ignored))


def _without(settings: dict[str, Any], keys: tuple[str, ...]) -> dict[str, Any]:
    settings = copy.deepcopy(settings)
    for key in keys:
        *sections, name = key.split(".")
        del functools.reduce(operator.getitem, sections, settings)[name]
    return settings
