"""The config keys that all methods share, and the configs of methods and of saved models."""

from collections.abc import Sequence
from pathlib import Path

from detectron2.config import CfgNode
from detectron2.modeling import META_ARCH_REGISTRY

import dape_d2
from dape_d2.config import checks, dape_defaults
from dape_d2.utils.errors import DapeError

from .methods import Method, builtin_methods, load_method, method_module, method_name
from .methods.loading import method_files
from .methods.method import adapted_architecture


def add_fewshot_config(cfg: CfgNode) -> None:
    """Register the methods' architectures, and add their keys and the shared ones."""
    _add_adaptation_config(cfg)
    for name in builtin_methods():
        load_method(name).add_config(cfg)


def _add_adaptation_config(cfg: CfgNode) -> None:
    """`SOLVER` and `INPUT` describe base training; `ADAPT` holds what differs on the shots."""
    adapt = cfg.ADAPT = CfgNode()
    # Training on the shots lasts for the longest of these three, up to MAX_ITER if that is set.
    adapt.EPOCHS = 100
    adapt.MIN_ITER = 500
    adapt.ITER_PER_BOX = 0
    adapt.MAX_ITER = 0
    adapt.IMS_PER_BATCH = 16
    adapt.BASE_LR = 5e-5
    # The share of the run after which the rate drops by SOLVER.GAMMA; 0 for a cosine schedule.
    adapt.DECAY_AT = 0.0
    adapt.LR_FACTORS = [["backbone", 0.1], ["sampling_offsets", 0.0]]
    adapt.RANDOM_FLIP = "horizontal"
    # Load each shot with its own copy of the image, as TFA does, not an image's shots together.
    adapt.RECORD_PER_BOX = False
    # The adapted model's architecture, if it is not the base model's.
    adapt.META_ARCHITECTURE = ""


def _check_adaptation(cfg: CfgNode) -> None:
    checks.require_not_negative(cfg, "ADAPT")
    checks.require_positive(cfg, "ADAPT.IMS_PER_BATCH", "ADAPT.BASE_LR")
    checks.require_lists(cfg, {"ADAPT.LR_FACTORS": checks.FACTORS})
    checks.require_choice(cfg, "ADAPT.RANDOM_FLIP", checks.CHOICES["INPUT.RANDOM_FLIP"])
    checks.require_choice(cfg, "ADAPT.META_ARCHITECTURE", ["", *checks.detectors()])
    adapted = adapted_architecture(cfg)
    architecture = META_ARCH_REGISTRY.get(adapted.MODEL.META_ARCHITECTURE)
    architecture.check_config(adapted)
    if not architecture.learns_without_steps:
        checks.require_positive(cfg, "ADAPT.MIN_ITER")


def method_defaults(method: Method) -> CfgNode:
    """The shared keys and this method's, without any other's."""
    cfg = dape_defaults()
    _add_adaptation_config(cfg)
    method.add_config(cfg)
    return cfg


def fewshot_defaults(method: str | Path | None = None) -> CfgNode:
    """The keys of all our methods, and those of one more."""
    cfg = dape_defaults()
    add_fewshot_config(cfg)
    if method:
        load_method(method).add_config(cfg)
    return cfg


def load_config(
    name: str | Path, overrides: Sequence[str] = (), method: str | Path | None = None
) -> CfgNode:
    """`dape_d2.load_config` with this package's keys, checked for a method if one is named."""
    cfg = dape_d2.load_config(name, overrides, fewshot_defaults(method))
    _check_adaptation(cfg)
    if method:
        load_method(method).check_config(cfg)
    return cfg


def load_model_config(
    folder: str | Path, overrides: Sequence[str] = (), method: str | Path | None = None
) -> CfgNode:
    """The config under which `build_model` and `DefaultPredictor` give a saved model.

    Args:
        method: the path or import name of the module that defines its architecture, if that is
            not one of ours. Nothing in the folder is ever imported.
    """
    return dape_d2.load_model_config(folder, overrides, fewshot_defaults(method))


def method_config(
    method: str | Path, preset: str, overrides: Sequence[str] = (), family: str = ""
) -> CfgNode:
    """Read a method's config, or its version for a benchmark family."""
    name, module, choices = method_name(method), method_module(method), method_files()
    if name not in builtin_methods():
        # Its own files, beside its module, come before those of the method that it builds on.
        choices = {(name, p): f for (m, p), f in choices.items() if m == module.METHOD.presets}
        folder = Path(str(module.__file__)).parent
        for stem in dict.fromkeys([name, name.replace("-", "_")]):
            choices |= {(name, f.stem[len(stem) + 1 :]): f for f in folder.glob(f"{stem}_*.yaml")}
    if (name, preset) not in choices:
        known = ", ".join(p for m, p in choices if m == name)
        raise DapeError(f"{name} has no preset {preset!r}; choose from {known}.")
    file = choices[name, preset]
    special = file.parent / family / file.name
    return load_config(special if special.is_file() else file, overrides, method)
