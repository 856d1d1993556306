"""Detectron2's Faster R-CNN as a `Detector`, with TFA's two classifiers."""

import warnings
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.modeling import (
    META_ARCH_REGISTRY,
    build_proposal_generator,
    build_roi_heads,
    detector_postprocess,
)
from detectron2.structures import ImageList, Instances
from torch import Tensor, nn
from torch.nn import functional as F

from dape_d2.modeling.detector import Batch, Detector, count_classes, output_size
from dape_d2.utils.errors import DapeError
from dape_d2.utils.precision import autocast, widen

from . import checkpoints, sampling  # noqa: F401

# Detectron2's anchor generator causes it.
warnings.filterwarnings("ignore", message="torch.meshgrid: in an upcoming release")
PREDICTOR = "roi_heads.box_predictor."


@META_ARCH_REGISTRY.register()
class FasterRCNN(Detector):
    """With a linear classifier: the base model, and "TFA w/ fc"."""

    unread_keys = ("MODEL.DAPE", "MODEL.MASK_DAPE")
    foreign_format = checkpoints

    @configurable
    def __init__(self, *, proposal_generator: nn.Module, roi_heads: Any, **common: Any) -> None:
        super().__init__(**common)
        self.proposal_generator = proposal_generator
        self.roi_heads = roi_heads

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        common, cfg = super().from_config(cfg), cfg.clone()
        cfg.defrost()
        cfg.MODEL.ROI_HEADS.NUM_CLASSES = count_classes(cfg)
        shapes = common["backbone"].output_shape()
        return common | {
            "proposal_generator": build_proposal_generator(cfg, shapes),
            "roi_heads": build_roi_heads(cfg, shapes),
        }

    def class_tensors(self) -> dict[str, int]:
        """The classifier's last row is the background's."""
        by_class = ["cls_score"] if self._class_agnostic_boxes else ["cls_score", "bbox_pred"]
        prefixes = tuple(PREDICTOR + name for name in by_class)
        return {k: int("cls_score" in k) for k in self.state_dict() if k.startswith(prefixes)}

    @property
    def _class_agnostic_boxes(self) -> bool:
        predictor = self.roi_heads.box_predictor
        return predictor.bbox_pred.out_features != 4 * predictor.num_classes

    def loss_divisor(self, inputs: Batch) -> float:
        return len(inputs)

    def losses(self, inputs: Batch) -> dict[str, Tensor]:
        return self._run(inputs, [x["instances"].to(self.device) for x in inputs])[1]

    def detect(self, inputs: Batch) -> list[Instances]:
        results, _ = self._run(inputs, None)
        return [detector_postprocess(found, *output_size(x)) for found, x in zip(results, inputs)]

    def _run(self, inputs: Batch, truth: list[Instances] | None) -> tuple[Any, dict[str, Tensor]]:
        with autocast(self.precision, self.device):
            maps, sizes, _ = self.feature_maps(inputs)
            features = dict(zip(self.backbone.output_shape(), maps))
            # Detectron2's heads read only the sizes.
            images = ImageList(torch.empty(0), [tuple(size) for size in sizes])
            try:
                proposals, rpn_losses = self.proposal_generator(images, features, truth)
            except FloatingPointError as error:
                raise DapeError(f"{error} Try a lower learning rate.") from error
        # In 32 bits: scores are ranked, and 16 would tie them.
        features = {name: widen(features[name]) for name in self.roi_heads.in_features}
        results, losses = self.roi_heads(images, features, proposals, truth)
        return results, rpn_losses | losses


class CosineClassifier(nn.Linear):
    """`scale` times the cosine of a feature and each row."""

    def __init__(self, dim: int, rows: int, scale: float) -> None:
        super().__init__(dim, rows, bias=False)
        nn.init.normal_(self.weight, std=0.01)
        self.scale = scale

    def forward(self, x: Tensor) -> Tensor:
        if self.training:
            # As in TFA, the rows themselves stay unit vectors; their step size depends on it.
            self.weight.data = _unit(self.weight.data)
        rows = self.weight if self.training else _unit(self.weight)
        return self.scale * F.linear(_unit(x), rows)


def _unit(x: Tensor) -> Tensor:
    return x / (x.norm(dim=-1, keepdim=True) + 1e-5)


@META_ARCH_REGISTRY.register()
class CosineFasterRCNN(FasterRCNN):
    """ "TFA w/ cos". It starts from a linear classifier's rows, and drops their biases."""

    config_sections = ("TFA.COSINE_SCALE",)
    optional_parts = ("cls_score.bias",)

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        parts = super().from_config(cfg)
        predictor = parts["roi_heads"].box_predictor
        rows, dim = predictor.cls_score.weight.shape
        predictor.cls_score = CosineClassifier(dim, rows, cfg.TFA.COSINE_SCALE)
        return parts
