"""The DAPE meta-architecture."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from detectron2.config import CfgNode, configurable
from detectron2.modeling import META_ARCH_REGISTRY, Backbone, build_backbone
from detectron2.structures import Boxes, ImageList, Instances
from torch import Tensor, nn
from torchvision.ops import batched_nms

from ..losses import HungarianMatcher, OneToManyMatcher, SetCriterion, count_objects
from ..precision import DTYPES, autocast, resolve_precision
from ..structures import Predictions, Targets, cxcywh_to_xyxy
from ..weights import load_weights
from .decoder import Decoder
from .denoising import Denoiser
from .encoder import Encoder, LayerShape
from .first_stage import FirstStage
from .frozen_vit import FrozenViT
from .pooled_classifier import PooledClassifier, add_pooled_logits
from .position_encoder import LowRankPositionEncoder, RelationEncoder
from .pyramid import Neck, Pyramid, pad_maps
from .query_sampler import LearnedQueries, ShiftedQuerySampler

Batch = Sequence[dict[str, Any]]


class Encoded(NamedTuple):
    """A batch after the encoder: (B, S, C) memory, and the pooled classifier's map if any."""

    memory: Tensor
    pyramid: Pyramid
    class_map: Tensor | None

    def classify(self, predictions: Predictions) -> Predictions:
        if self.class_map is None:
            return predictions
        return add_pooled_logits(predictions, self.class_map, self.pyramid)


@META_ARCH_REGISTRY.register()
class DAPE(nn.Module):
    """DETR with harmonised content-position encoding (Hou, Liu, Zhang and Du)."""

    pixel_mean: Tensor
    pixel_std: Tensor

    @configurable
    def __init__(
        self,
        *,
        backbone: Backbone,
        neck: Neck,
        encoder: Encoder,
        first_stage: FirstStage,
        query_sampler: LearnedQueries,
        decoder: Decoder,
        denoiser: Denoiser | None,
        one_to_many: bool,
        pixel_mean: Sequence[float],
        pixel_std: Sequence[float],
        max_detections: int,
        nms_thresh: float = 1.0,
        pooled_classifier: PooledClassifier | None = None,
        class_names: Sequence[str] = (),
        precision: str = "fp32",
        folder: str = "",
    ) -> None:
        """
        Args:
            one_to_many: supervise all first-stage tokens by equation 20, instead of matching the
                selected ones one-to-one.
            nms_thresh: for per-class NMS on the detections; 1.0 turns it off, as in the paper.
            pooled_classifier: supplies the classes; the other heads then have a single logit.
            precision: "fp32", or "bf16" or "fp16" for mixed precision.
            folder: a saved model to take the weights from.
        """
        super().__init__()
        self.backbone = backbone
        self.neck = neck
        self.encoder = encoder
        self.first_stage = first_stage
        self.query_sampler = query_sampler
        self.decoder = decoder
        self.denoiser = denoiser
        self.one_to_many = OneToManyMatcher() if one_to_many else None
        self.one_to_one = HungarianMatcher()
        self.criterion = SetCriterion()
        self.max_detections = max_detections
        self.nms_thresh = nms_thresh
        self.pooled_classifier = pooled_classifier
        self.class_names = tuple(class_names)
        self.precision = precision
        self.register_buffer("pixel_mean", torch.tensor(pixel_mean).view(-1, 1, 1), False)
        self.register_buffer("pixel_std", torch.tensor(pixel_std).view(-1, 1, 1), False)
        if folder:
            load_weights(self, Path(folder))

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        options = cfg.MODEL.DAPE
        dim, num_queries = options.HIDDEN_DIM, options.NUM_QUERIES
        num_classes = len(cfg.MODEL.CLASS_NAMES) or cfg.MODEL.NUM_CLASSES
        shape = LayerShape(
            dim=dim,
            ffn_dim=options.FFN_DIM,
            num_heads=options.NUM_HEADS,
            num_levels=options.NUM_LEVELS,
            num_points=options.NUM_POINTS,
        )
        backbone = build_backbone(cfg)
        channels = [spec.channels for spec in backbone.output_shape().values()]
        denoising, pooled = options.DENOISING_QUERIES, options.POOLED_CLASSIFIER
        num_logits = 1 if pooled else num_classes
        return {
            "backbone": backbone,
            "neck": Neck(channels, dim, shape.num_levels),
            "encoder": Encoder(shape, options.ENCODER_LAYERS),
            "first_stage": FirstStage(
                dim=dim,
                num_classes=num_logits,
                num_proposals=num_queries,
                anchor_size=options.ANCHOR_SIZE,
                nms_thresh=options.NMS_THRESH if options.ONE_TO_MANY else 1.0,
            ),
            "query_sampler": (
                ShiftedQuerySampler(dim, num_queries, shape.num_levels)
                if options.SQS
                else LearnedQueries(dim, num_queries)
            ),
            "decoder": Decoder(
                shape, options.DECODER_LAYERS, num_logits, _position_encoder(options)
            ),
            "denoiser": Denoiser(dim, num_classes, denoising) if denoising else None,
            "one_to_many": options.ONE_TO_MANY,
            "pixel_mean": cfg.MODEL.PIXEL_MEAN,
            "pixel_std": cfg.MODEL.PIXEL_STD,
            "max_detections": cfg.TEST.DETECTIONS_PER_IMAGE,
            "nms_thresh": cfg.TEST.NMS_THRESH,
            "pooled_classifier": PooledClassifier(channels[0], num_classes) if pooled else None,
            "class_names": cfg.MODEL.CLASS_NAMES,
            "precision": resolve_precision(cfg.MODEL.PRECISION, cfg.MODEL.DEVICE),
            "folder": cfg.MODEL.FOLDER,
        }

    @property
    def device(self) -> torch.device:
        return self.pixel_mean.device

    def class_parameters(self) -> list[str]:
        """Names of the parameters whose first axis runs over the classes."""
        head = "pooled_classifier." if self.pooled_classifier else "class_head."
        names = (name for name, _ in self.named_parameters())
        return [name for name in names if head in name or "label_embedding." in name]

    def forward(self, inputs: Batch) -> dict[str, Tensor] | list[dict[str, Instances]]:
        """
        Args:
            inputs: Detectron2's format. Each dict holds a (3, H, W) "image" or a frozen backbone's
                (h, w, C) "features"; in training, "instances"; and optionally the "height" and
                "width" that predicted boxes are scaled to.

        Returns:
            In training, the weighted losses. Otherwise one {"instances": Instances} an image,
            with `pred_boxes`, `scores` and `pred_classes`, best first.
        """
        if self.training:
            return self._losses(inputs)
        predictions = self.predict(inputs)
        return [
            {"instances": self._detections(logits, boxes, _output_size(image))}
            for logits, boxes, image in zip(predictions.logits, predictions.boxes, inputs)
        ]

    def predict(self, inputs: Batch) -> Predictions:
        """The last decoder layer's (B, N, K) logits and (B, N, 4) normalised cxcywh boxes."""
        with autocast(self.precision, self.device):
            encoded = self._encode(inputs)
            _, proposals, queries = self._propose(encoded)
            layers = self.decoder(
                queries, proposals.boxes.detach(), encoded.memory, encoded.pyramid
            )
            return encoded.classify(Predictions(layers.logits[-1], layers.boxes[-1]))

    def _encode(self, inputs: Batch) -> Encoded:
        if isinstance(self.backbone, FrozenViT):
            # One image at a time, so that its features do not depend on the rest of the batch.
            features = [
                x["features"] if "features" in x else self.backbone.extract(x["image"])
                for x in inputs
            ]
            dtype = self.pixel_mean.dtype if self.precision == "fp32" else DTYPES[self.precision]
            maps = [pad_maps([x.to(self.device, dtype) for x in features])]
            sizes, canvas = [x.shape[:2] for x in features], maps[0].shape[2:]
        else:
            images = ImageList.from_tensors(
                [(x["image"].to(self.device) - self.pixel_mean) / self.pixel_std for x in inputs],
                self.backbone.size_divisibility,
            )
            batch = images.tensor.contiguous(memory_format=torch.channels_last)
            maps = list(self.backbone(batch).values())
            sizes, canvas = images.image_sizes, batch.shape[2:]
        levels = self.neck(maps)
        pyramid = Pyramid.of(
            [(x.shape[2], x.shape[3]) for x in levels], sizes, canvas, like=self.pixel_mean
        )
        tokens = torch.cat([x.permute(0, 2, 3, 1).flatten(1, 2) for x in levels], dim=1)
        memory = self.encoder(tokens, pyramid)
        class_map = self.pooled_classifier(maps[0]) if self.pooled_classifier else None
        return Encoded(memory, pyramid, class_map)

    def _propose(self, encoded: Encoded) -> tuple[Predictions, Predictions, Tensor]:
        """All tokens' predictions, the selected ones among them, and their content queries."""
        memory, pyramid, _ = encoded
        dense = encoded.classify(self.first_stage(memory, pyramid))
        proposals = dense.gather(self.first_stage.select(dense))
        return dense, proposals, self.query_sampler(memory, pyramid, proposals.boxes.detach())

    def _losses(self, inputs: Batch) -> dict[str, Tensor]:
        targets = Targets.from_instances([x["instances"] for x in inputs], like=self.pixel_mean)
        with autocast(self.precision, self.device):
            encoded = self._encode(inputs)
            dense, proposals, queries = self._propose(encoded)
            boxes, groups, num_queries = proposals.boxes.detach(), None, queries.shape[1]
            noised = self.denoiser(targets) if self.denoiser else None
            if noised:
                queries = torch.cat([noised.content, queries], dim=1)
                boxes = torch.cat([noised.boxes, boxes], dim=1)
                groups = noised.groups(num_queries)
            layers = self.decoder(queries, boxes, encoded.memory, encoded.pyramid, groups)
            layers = encoded.classify(layers)

        num_objects = count_objects(inputs)
        denoised, decoded = layers.split(queries.shape[1] - num_queries)
        first = dense if self.one_to_many else proposals
        first_matcher = self.one_to_many or self.one_to_one
        terms = {
            "": (decoded, self.one_to_one(decoded, targets), num_objects),
            "_first": (first, first_matcher(first, targets), num_objects),
        }
        if noised:
            terms["_dn"] = (denoised, noised.assignment, num_objects * noised.num_groups)
        return {
            name + suffix: loss / divisor
            for suffix, (predictions, assignment, divisor) in terms.items()
            for name, loss in self.criterion(predictions, targets, assignment).items()
        }

    def _detections(self, logits: Tensor, boxes: Tensor, size: tuple[int, int]) -> Instances:
        """The best query-class pairs of one image, without a threshold."""
        best, pairs = logits.flatten().topk(min(self.max_detections, logits.numel()))
        corners = cxcywh_to_xyxy(boxes[pairs // logits.shape[1]]).clamp(0, 1)
        classes = pairs % logits.shape[1]
        detections = Instances(
            size,
            pred_boxes=Boxes(corners * corners.new_tensor([size[1], size[0]] * 2)),
            scores=best.sigmoid(),
            pred_classes=classes,
        )
        if self.nms_thresh < 1:
            return detections[batched_nms(corners, best, classes, self.nms_thresh)]
        return detections


def _output_size(image: dict[str, Any]) -> tuple[int, int]:
    return (image["height"], image["width"]) if "height" in image else image["image"].shape[1:]


def _position_encoder(options: CfgNode) -> nn.Module | None:
    builders: dict[str, Callable[[], nn.Module | None]] = {
        "lrpe": lambda: LowRankPositionEncoder(
            options.NUM_HEADS, options.LRPE_RANK, options.LRPE_FROZEN_TERM
        ),
        "relation": lambda: RelationEncoder(options.NUM_HEADS),
        "none": lambda: None,
    }
    return builders[options.POSITION_ENCODER]()
