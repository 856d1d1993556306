"""Mask-DAPE: DAPE with a mask for each query."""

from typing import Any

from detectron2.config import CfgNode, configurable
from detectron2.modeling import META_ARCH_REGISTRY
from detectron2.structures import Instances
from torch import Tensor

from ..config.checks import require_multiple
from ..losses import count_objects
from ..losses.masks import MaskCriterion
from ..ops.mask_features import MaskFeatures
from ..utils.precision import autocast, widen
from ..utils.structures import Predictions
from .dape import DAPE, Encoded, Term
from .detector import Batch, output_size
from .frozen_vit import FrozenViT
from .mask_head import MaskHead, MaskStem, add_masks


@META_ARCH_REGISTRY.register()
class MaskDAPE(DAPE):
    """Needs each input's "image", and in training its `gt_masks` as `BitMasks`.

    Detections have (n, H, W) boolean `pred_masks`.
    """

    optional_parts = (*DAPE.optional_parts, "mask_head.", "mask_stem.")
    makes_masks = True
    unread_keys = ()

    @configurable
    def __init__(
        self,
        *,
        mask_head: MaskHead,
        mask_stem: MaskStem | None,
        mask_criterion: MaskCriterion,
        **dape: Any,
    ) -> None:
        super().__init__(**dape)
        self.mask_head = mask_head
        self.mask_stem = mask_stem
        self.mask_criterion = mask_criterion

    @classmethod
    def check_config(cls, cfg: CfgNode) -> None:
        super().check_config(cfg)
        require_multiple(cfg, "MODEL.MASK_DAPE.DIM", 8)

    @classmethod
    def from_config(cls, cfg: CfgNode, class_agnostic: bool = False) -> dict[str, Any]:
        options, dape = cfg.MODEL.MASK_DAPE, super().from_config(cfg, class_agnostic)
        backbone, stem = dape["backbone"], None
        fine_channels = next(iter(backbone.output_shape().values())).channels
        if isinstance(backbone, FrozenViT):
            stem, fine_channels = MaskStem(options.DIM, backbone.patch_size), options.DIM
        return dape | {
            "mask_head": MaskHead(fine_channels, cfg.MODEL.DAPE.HIDDEN_DIM, options.DIM),
            "mask_stem": stem,
            "mask_criterion": MaskCriterion(
                num_points=options.NUM_POINTS, box_scale=options.BOX_SCALE
            ),
        }

    def detect(self, inputs: Batch) -> list[Instances]:
        encoded = self.encode(inputs)
        last, results = self.decode(encoded).layers.layer(-1), []
        per_image = zip(inputs, self._mask_features(encoded, inputs), self._embed(last))
        for index, (image, features, embeddings) in enumerate(per_image):
            kept, queries = self.selector.select(
                last.logits[index], last.boxes[index], output_size(image)
            )
            results.append(
                add_masks(kept, embeddings[queries], features, self.mask_criterion.box_scale)
            )
        return results

    def losses(self, inputs: Batch) -> dict[str, Tensor]:
        targets = self.targets(inputs)
        truth = [x["instances"].gt_masks.tensor.to(self.device) for x in inputs]
        encoded, count = self.encode(inputs), count_objects(inputs)
        decoded, features = self.decode(encoded, targets), self._mask_features(encoded, inputs)

        def cost(predictions: Predictions) -> Tensor | None:
            # Outside its box a mask is then untrained, and says nothing about other objects.
            if self.mask_criterion.box_scale:
                return None
            return self.mask_criterion.cost(self._embed(predictions), features, truth, targets)

        terms = self.assign(decoded, targets, count, cost(decoded.layers))
        losses, proposals = self.box_losses(terms, targets), decoded.proposals
        # Of the first stage's tokens, only the selected ones get masks.
        terms["_first"] = Term(
            proposals, self.one_to_one(proposals, targets, cost(proposals)), count
        )
        for suffix, (predictions, assignment, divisor) in terms.items():
            sums = self.mask_criterion(
                self._embed(predictions), features, truth, targets, assignment
            )
            losses |= {name + suffix: loss / divisor for name, loss in sums.items()}
        return losses

    def _embed(self, predictions: Predictions) -> Tensor:
        with autocast(self.precision, self.device):
            return widen(self.mask_head.embed(predictions.features))

    def _mask_features(self, encoded: Encoded, inputs: Batch) -> list[MaskFeatures]:
        (fine, *_), sizes, canvas = encoded.backbone
        with autocast(self.precision, self.device):
            if self.mask_stem:
                fine = self.mask_stem.extract([self.normalise(x["image"]) for x in inputs], sizes)
            maps = self.mask_head(fine, encoded.pyramid.finest(encoded.memory))
        extents = self.pixel_mean.new_tensor([[w / canvas[1], h / canvas[0]] for h, w in sizes])
        # Channels last, as they lie in memory.
        return [
            MaskFeatures(widen(x), e) for x, e in zip(maps.permute(0, 2, 3, 1).unbind(), extents)
        ]
