"""TFA's two recipes: new rows start at random (VOC), or from a novel-only model (COCO)."""

import shutil
from pathlib import Path

from detectron2.config import CfgNode
from detectron2.modeling import build_model

from dape_d2.config import with_classes
from dape_d2.config.checks import require_not_negative
from dape_d2.data.dataset import Dataset
from dape_d2.engine.trainer import MODEL_FOLDER
from dape_d2.weights import load_weights, read_manifest, save_model

from ..finetune import Finetune
from ..method import Method


class TFA(Method):
    presets = "tfa"

    def add_config(self, cfg: CfgNode) -> None:
        tfa = cfg.TFA = CfgNode()
        # Steps of the novel-only model that novel rows start from; with 0 they start at random.
        tfa.NOVEL_FIRST_ITER = 0
        tfa.NOVEL_FIRST_LR = 0.01
        tfa.COSINE_SCALE = 20.0

    def check_config(self, cfg: CfgNode) -> None:
        require_not_negative(cfg, "TFA")

    def adapt(self, cfg: CfgNode, base_model: Path, shots: Dataset) -> None:
        scratch = Path(cfg.OUTPUT_DIR, "novel")
        if cfg.TFA.NOVEL_FIRST_ITER:
            base_model = _with_novel_rows(cfg, base_model, shots, scratch)
        Finetune().adapt(cfg, base_model, shots)
        shutil.rmtree(scratch, ignore_errors=True)


def _with_novel_rows(cfg: CfgNode, base_model: Path, shots: Dataset, folder: Path) -> Path:
    """Train a linear head on the novel classes alone, and save its rows beside the base model's."""
    known = read_manifest(base_model)["classes"]
    cfg = cfg.clone()
    cfg.OUTPUT_DIR = str(folder)
    adapt = cfg.ADAPT
    adapt.META_ARCHITECTURE, adapt.BASE_LR, adapt.DECAY_AT = "", cfg.TFA.NOVEL_FIRST_LR, 1.0
    adapt.MIN_ITER = adapt.MAX_ITER = cfg.TFA.NOVEL_FIRST_ITER
    Finetune().adapt(cfg, base_model, shots.select([n for n in shots.classes if n not in known]))

    cfg = with_classes(cfg, shots.classes)
    cfg.MODEL.WEIGHTS = str(base_model)
    combined = build_model(cfg)
    # The base model comes last, so the background's row is its own.
    for source in (folder / MODEL_FOLDER, base_model):
        load_weights(combined, source, for_training=True)
    save_model(combined, cfg, folder / "combined")
    return folder / "combined"


METHOD = TFA()
