"""Sparse R-CNN's settings, and its fine-tuning."""

from pathlib import Path

from detectron2.config import CfgNode

from dape_d2.data.dataset import Dataset

from ..finetune import Finetune


class SparseFinetune(Finetune):
    presets = "sparse-rcnn"

    def add_config(self, cfg: CfgNode) -> None:
        sparse = cfg.SPARSE_RCNN = CfgNode()
        sparse.NUM_PROPOSALS = 300
        sparse.NUM_HEADS = 6
        sparse.HIDDEN_DIM = 256
        sparse.DYNAMIC_DIM = 64
        sparse.FFN_DIM = 2048
        sparse.ATTENTION_HEADS = 8
        # Cells along each side of a pooled box.
        sparse.RESOLUTION = 7
        sparse.DEEP_SUPERVISION = True
        # Off, it is kept for base training alone.
        cfg.ADAPT.DEEP_SUPERVISION = True

    def adapt(self, cfg: CfgNode, base_model: Path, shots: Dataset) -> None:
        cfg = cfg.clone()
        cfg.SPARSE_RCNN.DEEP_SUPERVISION &= cfg.ADAPT.DEEP_SUPERVISION
        super().adapt(cfg, base_model, shots)


METHOD = SparseFinetune()
