"""How Meta-DAPE takes on new classes."""

import tempfile
from pathlib import Path

from detectron2.config import CfgNode

from dape_d2.data.dataset import Dataset
from dape_d2.utils.errors import DapeError
from dape_d2.weights import read_manifest

from ..finetune import Finetune
from .mosaics import with_mosaics


class Meta(Finetune):
    def adapt(self, cfg: CfgNode, base_model: Path, shots: Dataset) -> None:
        cfg = cfg.clone()
        cfg.META.ON_SHOTS = True
        if cfg.ADAPT.KEEP_KNOWN:
            known = read_manifest(base_model)["classes"]
            new = [name for name in shots.classes if name not in known]
            if not new:
                raise DapeError(f"{base_model} knows every class, and ADAPT.KEEP_KNOWN is set.")
            pairs = zip(shots.records, shots.select(new).records)
            shots = Dataset(shots.classes, [record for record, own in pairs if own["annotations"]])
            # Decay would wear away what is kept.
            cfg.SOLVER.WEIGHT_DECAY = 0.0
        with tempfile.TemporaryDirectory(prefix="dape-") as folder:
            super().adapt(cfg, base_model, with_mosaics(shots, cfg, Path(folder)))


METHOD = Meta()
