"""Config keys for adaptation, and the config of a method at a preset."""

from collections.abc import Sequence

from detectron2.config import CfgNode

from dape_d2.config import dape_defaults, load_config, packaged_configs
from dape_d2.errors import DapeError
from dape_d2.validation import CHOICES, require_choice, require_positive


def add_fewshot_config(cfg: CfgNode) -> None:
    """`SOLVER` and `INPUT` describe base training; `ADAPT` holds what differs on the shots."""
    adapt = cfg.ADAPT = CfgNode()
    # Training on the shots lasts EPOCHS passes or MIN_ITER steps, whichever is longer.
    adapt.EPOCHS = 100
    adapt.MIN_ITER = 500
    adapt.IMS_PER_BATCH = 16
    adapt.BASE_LR = 5e-5
    adapt.LR_FACTORS = [["backbone", 0.1], ["sampling_offsets", 0.0]]
    adapt.RANDOM_FLIP = "horizontal"


def fewshot_defaults() -> CfgNode:
    cfg = dape_defaults()
    add_fewshot_config(cfg)
    return cfg


def method_config(method: str, preset: str, overrides: Sequence[str] = ()) -> CfgNode:
    """Read the packaged `fewshot/<method>_<preset>.yaml`."""
    files = sorted((packaged_configs() / "fewshot").glob("*.yaml"))
    choices = {tuple(file.stem.rsplit("_", 1)): file for file in files}
    if (method, preset) not in choices:
        known = ", ".join("/".join(choice) for choice in choices)
        raise DapeError(f"There is no method/preset {method}/{preset}; choose from {known}.")
    cfg = load_config(choices[method, preset], overrides, fewshot_defaults())
    require_positive(cfg, "ADAPT.MIN_ITER", "ADAPT.IMS_PER_BATCH", "ADAPT.BASE_LR")
    require_choice(cfg, "ADAPT.RANDOM_FLIP", CHOICES["INPUT.RANDOM_FLIP"])
    return cfg
