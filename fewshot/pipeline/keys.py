"""The settings and the code that each kind of stage depends on.

A stage is not given other methods' settings, so it cannot read one that would leave it stale.
"""

from collections.abc import Callable, Iterable
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

from detectron2.config import CfgNode
from detectron2.modeling import (
    ANCHOR_GENERATOR_REGISTRY,
    BACKBONE_REGISTRY,
    META_ARCH_REGISTRY,
    PROPOSAL_GENERATOR_REGISTRY,
    ROI_BOX_HEAD_REGISTRY,
    ROI_HEADS_REGISTRY,
    RPN_HEAD_REGISTRY,
)

from dape_d2.config import dape_defaults
from dape_d2.config.keys import covers, flatten, restricted
from dape_d2.data.feature_cache import frozen_backbone
from dape_d2.evaluation import Metric
from dape_d2.utils.code import Code, Symbol
from dape_d2.utils.errors import DapeError
from dape_d2.utils.files import hash_file, hash_values
from dape_d2.utils.precision import resolve_precision
from dape_d2.weights import weights_file

from ..config import method_defaults
from ..methods import load_method, method_module
from ..methods.method import Method, adapted_architecture
from . import steps

NO_EFFECT = (
    "OUTPUT_DIR",
    "DATASETS",
    "DATALOADER.NUM_WORKERS",
    "DATALOADER.FEATURE_CACHE_GB",
    "SOLVER.CHECKPOINT_PERIOD",
)
TESTING = ("TEST", "INPUT.MIN_SIZE_TEST", "INPUT.MAX_SIZE_TEST")
# Training images may be shown at the scale of the tiles.
TILING = ("TEST.TILE_SIZE", "TEST.TILES")
# Keys with these endings name a file, which counts by its content.
FILES = (".WEIGHTS", "MODEL.FOLDER", ".FILE", "_FILE")
MACHINE = ("MODEL.DEVICE", "MODEL.PRECISION", "MODEL.TIMM.FILE")
# Where a config names code.
REGISTRIES = {
    "MODEL.META_ARCHITECTURE": META_ARCH_REGISTRY,
    "MODEL.BACKBONE.NAME": BACKBONE_REGISTRY,
    "MODEL.PROPOSAL_GENERATOR.NAME": PROPOSAL_GENERATOR_REGISTRY,
    "MODEL.ANCHOR_GENERATOR.NAME": ANCHOR_GENERATOR_REGISTRY,
    "MODEL.RPN.HEAD_NAME": RPN_HEAD_REGISTRY,
    "MODEL.ROI_HEADS.NAME": ROI_HEADS_REGISTRY,
    "MODEL.ROI_BOX_HEAD.NAME": ROI_BOX_HEAD_REGISTRY,
}
OURS = frozenset({"dape_d2", "fewshot"})
# Settings count by their values, and a check changes no result.
NOT_RUN = frozenset({"add_config", "check_config"})


class Inputs(NamedTuple):
    """What one kind of stage is given and runs, with a hash of each."""

    cfg: CfgNode
    settings_hash: str
    code: Code
    code_hash: str

    @property
    def key(self) -> tuple[str, str]:
        return self.settings_hash, self.code_hash

    def guarded(self, method: str, produce: Callable[[Path], None]) -> Callable[[Path], None]:
        """`produce`, for a process that may start after the code was edited."""
        return partial(_unless_edited, method, self.code, self.code_hash, produce)


def _unless_edited(
    method: str, code: Code, planned: str, produce: Callable[[Path], None], folder: Path
) -> None:
    load_method(method)
    if code.digest() != planned:
        raise DapeError("Its code was edited while it waited. Run the command again.")
    produce(folder)


class StageInputs(NamedTuple):
    base: Inputs
    adaptation: Inputs
    testing: Inputs


def stage_inputs(
    cfg: CfgNode,
    source: str,
    metric: Metric,
    adapt: Callable[..., None],
    score: Callable[..., None],
) -> StageInputs:
    """For the method that `load_method(source)` gives, and the steps that adapt and score."""
    method, module, adapted = load_method(source), method_module(source), adapted_architecture(cfg)
    own, entry = flatten(method_defaults(method)), Symbol(module.__name__, "METHOD")
    packages = OURS | {module.__name__.partition(".")[0]}
    backbone, models = backbone_hash(cfg), [_architecture(cfg), _architecture(adapted)]
    whole = _read_by(cfg, models, lambda key: key in own)
    testing = (*TESTING, *(key for model in models for key in model.test_keys))
    # Others' code may read those in training too, as pseudo-labelling would.
    ours = {part: part.__module__.partition(".")[0] in OURS for part in (type(method), *models)}
    unread = testing if module.__name__.partition(".")[0] in OURS and all(ours.values()) else ()
    adapting = [f"{kind.__name__}.adapt" for kind in type(method).__mro__]

    def inputs(given: CfgNode, ignored: Iterable[str], roots: list[Symbol], *unused: str) -> Inputs:
        code = Code(frozenset(roots), packages, NOT_RUN | {*unused})
        return Inputs(
            given, hash_values(backbone, settings_hash(given, ignored)), code, code.digest()
        )

    # Plain base training reads nothing of the method's, so methods can share it.
    plain = trains_plainly(method)
    start = [Symbol.of(steps.train_base), Symbol.of(Method) if plain else entry, *_named_code(cfg)]
    return StageInputs(
        base=(
            inputs(base_config(cfg), testing if ours[models[0]] else (), start)
            if plain
            else inputs(whole, unread, start, *adapting)
        ),
        adaptation=inputs(
            whole,
            [key for key in flatten(whole) if covers(unread, key) and not covers(TILING, key)],
            [Symbol.of(adapt), entry, *_named_code(cfg), *_named_code(adapted)],
        ),
        testing=inputs(whole, (), [Symbol.of(score), Symbol.of(metric), *_named_code(adapted)]),
    )


def trains_plainly(method: Method) -> bool:
    return type(method).train_base is Method.train_base


def base_config(cfg: CfgNode) -> CfgNode:
    """What plain base training reads."""
    return _read_by(cfg, [_architecture(cfg)], lambda _: False)


def same_base_recipe(cfg: CfgNode, stored: CfgNode) -> bool:
    """Whether plain base training by `cfg` gives the model with this config, on any machine."""
    classes = ("MODEL.CLASS_NAMES", "MODEL.NUM_CLASSES", "MODEL.FOLDER")
    ignored = (*TESTING, *_architecture(cfg).test_keys, *MACHINE, *classes)
    first, second = (settings_hash(base_config(x), ignored) for x in (cfg, stored))
    return first == second and not cfg.MODEL.FOLDER


def backbone_hash(cfg: CfgNode) -> str | None:
    """That of a frozen backbone's weights."""
    on_cpu = cfg.clone()  # planning needs no GPU
    on_cpu.MODEL.DEVICE = "cpu"
    backbone = frozen_backbone(on_cpu)
    return backbone.weights_hash if backbone else None


def _architecture(cfg: CfgNode) -> Any:
    return META_ARCH_REGISTRY.get(cfg.MODEL.META_ARCHITECTURE)


def _read_by(cfg: CfgNode, models: list[Any], also: Callable[[str], bool]) -> CfgNode:
    common = list(dape_defaults())

    def is_read(key: str) -> bool:
        if all(covers(model.unread_keys, key) for model in models):
            return False
        return also(key) or any(covers([*common, *m.config_sections], key) for m in models)

    return restricted(cfg, is_read)


def settings_hash(cfg: CfgNode, ignored: Iterable[str] = ()) -> str:
    """What a setting stands for counts, not how it is spelt."""
    ignored = (*NO_EFFECT, *ignored)
    values = {key: value for key, value in flatten(cfg).items() if not covers(ignored, key)}
    for key, value in values.items():
        if key.endswith(FILES) and isinstance(value, str) and value:
            values[key] = hash_file(weights_file(Path(value)))
    if values.get("MODEL.PRECISION") == "auto":
        values["MODEL.PRECISION"] = resolve_precision("auto", cfg.MODEL.DEVICE)
    return hash_values(values)


def _named_code(cfg: CfgNode) -> list[Symbol]:
    names = ((registry, attrgetter(key)(cfg)) for key, registry in REGISTRIES.items())
    return [Symbol.of(registry.get(name)) for registry, name in names if name in registry]
