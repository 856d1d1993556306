"""The DAPE meta-architecture."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from detectron2.config import CfgNode, configurable
from detectron2.modeling import META_ARCH_REGISTRY
from detectron2.structures import Instances
from torch import Tensor, nn

from ..config.checks import require_multiple
from ..losses import HungarianMatcher, OneToManyMatcher, SetCriterion, count_objects
from ..utils.errors import DapeError
from ..utils.precision import autocast
from ..utils.structures import Predictions, Targets
from ..weights import relation_detr
from .decoder import Context, Decoder
from .deformable_layer import LayerShape
from .denoising import Denoiser, DenoisingQueries
from .detector import Batch, Detector, FeatureMaps, count_classes
from .encoder import Encoder
from .first_stage import FirstStage
from .neck import Neck
from .pooled_classifier import PooledClassifier, add_pooled_logits
from .position_encoder import LowRankPositionEncoder, RelationEncoder
from .pyramid import Pyramid
from .query_sampler import LearnedQueries, ShiftedQuerySampler
from .selection import Selector


class Encoded(NamedTuple):
    """A batch after the encoder and the first stage's heads.

    Attributes:
        memory: (B, S, C).
        dense: a prediction from each token, before `classify`.
        classify: completes the logits, if the heads give only a class-agnostic one.
        context: what the decoder attends to besides the image.
    """

    backbone: FeatureMaps
    memory: Tensor
    pyramid: Pyramid
    dense: Predictions
    classify: Callable[[Predictions], Predictions] = lambda predictions: predictions
    context: Context | None = None


class Decoded(NamedTuple):
    """
    Attributes:
        dense, proposals: the first stage's predictions, and those selected from them.
        denoised, layers: every decoder layer's predictions for denoising and ordinary queries.
    """

    dense: Predictions
    proposals: Predictions
    denoised: Predictions
    layers: Predictions
    noised: DenoisingQueries | None


class Term(NamedTuple):
    """Predictions that a loss is taken on."""

    predictions: Predictions
    assignment: Tensor
    divisor: float


@META_ARCH_REGISTRY.register()
class DAPE(Detector):
    """DETR with harmonised content-position encoding (Hou, Liu, Zhang and Du)."""

    optional_parts: tuple[str, ...] = ("query_sampler.", "decoder.position_encoder.", "denoiser.")
    unread_keys: tuple[str, ...] = ("MODEL.MASK_DAPE",)
    foreign_format = relation_detr

    @configurable
    def __init__(
        self,
        *,
        neck: Neck,
        encoder: Encoder,
        first_stage: FirstStage,
        query_sampler: LearnedQueries,
        decoder: Decoder,
        denoiser: Denoiser | None,
        one_to_many: bool,
        selector: Selector,
        pooling_sigma: float,
        pooled_classifier: PooledClassifier | None = None,
        **common: Any,
    ) -> None:
        """
        Args:
            one_to_many: supervise all first-stage tokens by equation 20, instead of matching the
                selected ones one-to-one.
            pooled_classifier: supplies the classes; the other heads then have a single logit.
        """
        super().__init__(**common)
        self.neck = neck
        self.encoder = encoder
        self.first_stage = first_stage
        self.query_sampler = query_sampler
        self.decoder = decoder
        self.denoiser = denoiser
        self.one_to_many = OneToManyMatcher() if one_to_many else None
        self.one_to_one = HungarianMatcher()
        self.criterion = SetCriterion()
        self.selector = selector
        self.pooling_sigma = pooling_sigma
        self.pooled_classifier = pooled_classifier

    @classmethod
    def check_config(cls, cfg: CfgNode) -> None:
        super().check_config(cfg)
        options = cfg.MODEL.DAPE
        require_multiple(cfg, "MODEL.DAPE.HIDDEN_DIM", 8, options.NUM_HEADS)
        frozen = cfg.MODEL.BACKBONE.NAME == "FrozenViT"
        maps = 1 if frozen else len(cfg.MODEL.TIMM.OUT_INDICES) - cfg.MODEL.MASK_ON
        if not 0 < maps <= options.NUM_LEVELS:
            raise DapeError(
                f"MODEL.DAPE.NUM_LEVELS is {options.NUM_LEVELS}, and the backbone has {maps} maps."
            )

    @classmethod
    def from_config(cls, cfg: CfgNode, class_agnostic: bool = False) -> dict[str, Any]:
        """With `class_agnostic`, heads and denoising queries know a single class."""
        options, common = cfg.MODEL.DAPE, super().from_config(cfg)
        dim, num_queries, num_classes = options.HIDDEN_DIM, options.NUM_QUERIES, count_classes(cfg)
        shape = layer_shape(options)
        channels = [spec.channels for spec in common["backbone"].output_shape().values()]
        if cfg.MODEL.MASK_ON:  # the finest of several maps serves the masks alone
            channels = channels[1:] or channels
        denoising, pooled = options.DENOISING_QUERIES, options.POOLED_CLASSIFIER
        num_labels = 1 if class_agnostic else num_classes
        num_logits = 1 if pooled else num_labels
        return common | {
            "neck": Neck(channels, dim, shape.num_levels),
            "encoder": Encoder(shape, options.ENCODER_LAYERS),
            "first_stage": FirstStage(
                dim=dim,
                num_classes=num_logits,
                num_proposals=num_queries,
                anchor_size=options.ANCHOR_SIZE,
                nms_thresh=options.NMS_THRESH if options.ONE_TO_MANY else 1.0,
                nms_candidates=options.NMS_CANDIDATES,
            ),
            "query_sampler": (
                ShiftedQuerySampler(dim, num_queries, shape.num_levels)
                if options.SQS
                else LearnedQueries(dim, num_queries)
            ),
            "decoder": Decoder(
                shape, options.DECODER_LAYERS, num_logits, position_encoder(options)
            ),
            "denoiser": Denoiser(dim, num_labels, denoising) if denoising else None,
            "one_to_many": options.ONE_TO_MANY,
            "selector": Selector.from_config(cfg),
            "pooling_sigma": options.POOLING_SIGMA,
            "pooled_classifier": PooledClassifier(channels[0], num_classes) if pooled else None,
        }

    def class_tensors(self) -> dict[str, int]:
        head = "pooled_classifier." if self.pooled_classifier else "class_head."
        return {key: 0 for key in self.state_dict() if head in key or "label_embedding." in key}

    def detect(self, inputs: Batch) -> list[Instances]:
        return self.selector(self.predict(inputs), inputs)

    def predict(self, inputs: Batch) -> Predictions:
        """The last decoder layer's (B, N, K) logits and (B, N, 4) normalised cxcywh boxes."""
        return self.decode(self.encode(inputs)).layers.layer(-1)

    def encode(self, inputs: Batch) -> Encoded:
        with autocast(self.precision, self.device):
            backbone = self.feature_maps(inputs)
            maps = backbone.maps[-len(self.neck.lateral) :]
            levels = self.neck(maps)
            shapes = [(x.shape[2], x.shape[3]) for x in levels]
            pyramid = Pyramid.of(shapes, backbone.sizes, backbone.canvas, like=self.pixel_mean)
            tokens = torch.cat([x.permute(0, 2, 3, 1).flatten(1, 2) for x in levels], dim=1)
            memory = self.encoder(tokens, pyramid)
            encoded = Encoded(backbone, memory, pyramid, self.first_stage(memory, pyramid))
            return self._with_classifier(encoded, maps[0])

    def _with_classifier(self, encoded: Encoded, finest: Tensor) -> Encoded:
        if self.pooled_classifier is None:
            return encoded
        return encoded._replace(classify=self._pooled(self.pooled_classifier(finest), encoded))

    def _pooled(self, class_map: Tensor, encoded: Encoded) -> Callable[[Predictions], Predictions]:
        """Adds the mean of a (B, H, W, K) map over each box to its logit."""
        return partial(
            add_pooled_logits,
            class_map=class_map,
            pyramid=encoded.pyramid,
            sigma=self.pooling_sigma,
        )

    def decode(self, encoded: Encoded, targets: Targets | None = None) -> Decoded:
        """Select proposals and refine them, beside denoising queries for any `targets`."""
        memory, pyramid = encoded.memory, encoded.pyramid
        with autocast(self.precision, self.device):
            dense = encoded.classify(encoded.dense)
            proposals = dense.gather(self.first_stage.select(dense))
            boxes, groups = proposals.boxes.detach(), None
            queries, num_queries = self.query_sampler(memory, pyramid, boxes), boxes.shape[1]
            noised = self.denoiser(targets) if self.denoiser and targets else None
            if noised:
                queries = torch.cat([noised.content, queries], dim=1)
                boxes = torch.cat([noised.boxes, boxes], dim=1)
                groups = noised.groups(num_queries)
            layers = self.decoder(queries, boxes, memory, pyramid, groups, encoded.context)
            denoised, layers = encoded.classify(layers).split(queries.shape[1] - num_queries)
        return Decoded(dense, proposals, denoised, layers, noised)

    def losses(self, inputs: Batch) -> dict[str, Tensor]:
        targets = self.targets(inputs)
        decoded = self.decode(self.encode(inputs), targets)
        return self.box_losses(self.assign(decoded, targets, count_objects(inputs)), targets)

    def assign(
        self, decoded: Decoded, targets: Targets, count: float, extra_cost: Tensor | None = None
    ) -> dict[str, Term]:
        """Each group of predictions by its losses' suffix, for `count` objects."""
        layers, noised = decoded.layers, decoded.noised
        first = decoded.dense if self.one_to_many else decoded.proposals
        terms = {
            "": Term(layers, self.one_to_one(layers, targets, extra_cost), count),
            "_first": Term(first, (self.one_to_many or self.one_to_one)(first, targets), count),
        }
        if noised:
            terms["_dn"] = Term(decoded.denoised, noised.assignment, count * noised.num_groups)
        return terms

    def box_losses(self, terms: dict[str, Term], targets: Targets) -> dict[str, Tensor]:
        return {
            name + suffix: loss / divisor
            for suffix, (predictions, assignment, divisor) in terms.items()
            for name, loss in self.criterion(predictions, targets, assignment).items()
        }


def layer_shape(options: CfgNode) -> LayerShape:
    return LayerShape(
        dim=options.HIDDEN_DIM,
        ffn_dim=options.FFN_DIM,
        num_heads=options.NUM_HEADS,
        num_levels=options.NUM_LEVELS,
        num_points=options.NUM_POINTS,
    )


def position_encoder(options: CfgNode) -> nn.Module | None:
    builders: dict[str, Callable[[], nn.Module | None]] = {
        "lrpe": lambda: LowRankPositionEncoder(
            options.NUM_HEADS, options.LRPE_RANK, options.LRPE_FROZEN_TERM
        ),
        "relation": lambda: RelationEncoder(options.NUM_HEADS),
        "none": lambda: None,
    }
    return builders[options.POSITION_ENCODER]()
