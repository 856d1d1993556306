"""The Sparse R-CNN meta-architecture (Sun et al.). `head.py` defines the shapes."""

from typing import Any, NamedTuple

import torch
from detectron2.config import CfgNode, configurable
from detectron2.modeling import META_ARCH_REGISTRY
from detectron2.structures import Instances
from torch import Tensor, nn

from dape_d2.config.checks import require_multiple, require_positive
from dape_d2.losses import HungarianMatcher, SetCriterion, count_objects
from dape_d2.modeling.detector import Batch, Detector, count_classes
from dape_d2.modeling.neck import Neck
from dape_d2.modeling.roi_align import RoIAlign
from dape_d2.modeling.selection import Selector
from dape_d2.utils.precision import autocast
from dape_d2.utils.structures import Predictions, Targets

from . import checkpoints
from .head import Head


class Refined(NamedTuple):
    """Every head's predictions, stacked on a first axis, and the pooler that they read from."""

    heads: Predictions
    pool: RoIAlign


@META_ARCH_REGISTRY.register()
class SparseRCNN(Detector):
    """Learned proposals, refined by a cascade of heads and matched one-to-one."""

    config_sections: tuple[str, ...] = ("SPARSE_RCNN",)
    unread_keys = ("MODEL.DAPE", "MODEL.MASK_DAPE")
    foreign_format = checkpoints

    @configurable
    def __init__(
        self,
        *,
        neck: Neck | None,
        heads: nn.ModuleList,
        num_proposals: int,
        dim: int,
        resolution: int,
        deep_supervision: bool,
        selector: Selector,
        **common: Any,
    ) -> None:
        """
        Args:
            neck: brings the backbone's maps to `dim` channels, unless they are an FPN's.
            resolution: of a pooled box, along each side.
            deep_supervision: take losses from every head, not only from the last.
        """
        super().__init__(**common)
        self.neck = neck
        self.heads = heads
        self.proposal_features = nn.Embedding(num_proposals, dim)
        self.proposal_boxes = nn.Parameter(torch.tensor([[0.5, 0.5, 1, 1]] * num_proposals))
        self.resolution = resolution
        self.deep_supervision = deep_supervision
        self.selector = selector
        self.matcher = HungarianMatcher(l1_on_corners=True)
        self.criterion = SetCriterion(class_weight=2, focal=True, alpha=0.25, l1_on_corners=True)

    @classmethod
    def check_config(cls, cfg: CfgNode) -> None:
        super().check_config(cfg)
        sizes = ("NUM_PROPOSALS", "NUM_HEADS", "DYNAMIC_DIM", "FFN_DIM", "RESOLUTION")
        require_positive(cfg, *(f"SPARSE_RCNN.{key}" for key in (*sizes, "ATTENTION_HEADS")))
        require_multiple(cfg, "SPARSE_RCNN.HIDDEN_DIM", 8, cfg.SPARSE_RCNN.ATTENTION_HEADS)

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        options, common = cfg.SPARSE_RCNN, super().from_config(cfg)
        dim, resolution = options.HIDDEN_DIM, options.RESOLUTION
        channels = [spec.channels for spec in common["backbone"].output_shape().values()]
        heads = (
            Head(
                dim=dim,
                dynamic_dim=options.DYNAMIC_DIM,
                ffn_dim=options.FFN_DIM,
                attention_heads=options.ATTENTION_HEADS,
                cells=resolution**2,
                num_classes=count_classes(cfg),
            )
            for _ in range(options.NUM_HEADS)
        )
        return common | {
            "neck": None if set(channels) == {dim} else Neck(channels, dim, len(channels)),
            "heads": nn.ModuleList(heads),
            "num_proposals": options.NUM_PROPOSALS,
            "dim": dim,
            "resolution": resolution,
            "deep_supervision": options.DEEP_SUPERVISION,
            "selector": Selector.from_config(cfg),
        }

    def class_tensors(self) -> dict[str, int]:
        return {key: 0 for key in self.state_dict() if "class_head." in key}

    def refine(self, inputs: Batch, proposals: Tensor | None = None) -> Refined:
        """Run the heads from (N, C) proposal encodings, by default those for testing."""
        with autocast(self.precision, self.device):
            features = self.feature_maps(inputs)
            if self.neck:
                features = features._replace(maps=self.neck(features.maps))
            pool, outputs = RoIAlign(features, self.resolution), []
            x = (self.test_proposals() if proposals is None else proposals).expand(
                len(inputs), -1, -1
            )
            boxes = self.proposal_boxes.expand(len(inputs), -1, -1)
            for head in self.heads:
                logits, refined, _, x = head(x, boxes, pool(boxes))
                outputs.append((logits, refined, x))
                # Without their own losses, earlier box heads can learn only through later ones.
                boxes = refined.detach() if self.deep_supervision else refined
        logits, boxes, encodings = map(torch.stack, zip(*outputs))
        return Refined(Predictions(logits, boxes, features=encodings), pool)

    def test_proposals(self) -> Tensor:
        return self.proposal_features.weight

    def detect(self, inputs: Batch) -> list[Instances]:
        return self.selector(self.refine(inputs).heads.layer(-1), inputs)

    def losses(self, inputs: Batch) -> dict[str, Tensor]:
        targets = self.targets(inputs)
        heads = self.refine(inputs).heads
        return self.detection_losses(heads, targets, self.matcher(heads, targets), inputs)

    def detection_losses(
        self, heads: Predictions, targets: Targets, assignment: Tensor, inputs: Batch
    ) -> dict[str, Tensor]:
        chosen, count = slice(None) if self.deep_supervision else -1, count_objects(inputs)
        sums = self.criterion(heads.layer(chosen), targets, assignment[chosen])
        return {name: loss / count for name, loss in sums.items()}
