"""How a class-maps model takes on new classes."""

import shutil
from pathlib import Path

from detectron2.config import CfgNode

from dape_d2.config.checks import require_choice, require_not_negative, require_positive
from dape_d2.data.dataset import Dataset
from dape_d2.data.loader import NEGATIVE
from dape_d2.utils.errors import DapeError
from dape_d2.weights import read_manifest

from ..finetune import Finetune
from .config import add_class_maps_config
from .mosaics import with_mosaics


class ClassMapsMethod(Finetune):
    presets = "class-maps"

    def add_config(self, cfg: CfgNode) -> None:
        add_class_maps_config(cfg)

    def check_config(self, cfg: CfgNode) -> None:
        require_positive(cfg, "ADAPT.WAYS")
        require_not_negative(cfg, "META")
        require_choice(cfg, "ADAPT.EFFORT", ["none", "normal", "high"])

    def adapt(self, cfg: CfgNode, base_model: Path, shots: Dataset) -> None:
        cfg = cfg.clone()
        cfg.CLASS_MAPS.ON_SHOTS = True
        if cfg.ADAPT.KEEP_KNOWN:
            # Decay would wear away what is kept.
            cfg.SOLVER.WEIGHT_DECAY = 0.0
            if not cfg.ADAPT.UPDATE_KNOWN:
                shots = _of_new_classes(shots, base_model)
        features = Path(cfg.OUTPUT_DIR, "features")
        super().adapt(cfg, base_model, with_mosaics(shots, cfg, features))
        shutil.rmtree(features, ignore_errors=True)


def _of_new_classes(shots: Dataset, base_model: Path) -> Dataset:
    """The images that teach a class which the base model lacks."""
    known = read_manifest(base_model)["classes"]
    if not (new := [name for name in shots.classes if name not in known]):
        raise DapeError(f"{base_model} knows every class, and ADAPT.KEEP_KNOWN is set.")
    pairs = zip(shots.records, shots.select(new).records)
    return Dataset(shots.classes, [r for r, own in pairs if own["annotations"] or r.get(NEGATIVE)])


METHOD = ClassMapsMethod()
