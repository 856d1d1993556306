"""The meta-architecture."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from detectron2.config import CfgNode, configurable
from detectron2.modeling import META_ARCH_REGISTRY
from detectron2.structures import Boxes, Instances
from torch import Tensor, nn

from dape_d2.config.checks import require_multiple
from dape_d2.data.dataset import Dataset, Record
from dape_d2.data.loader import COMPLETE, NEGATIVE, annotated
from dape_d2.data.mapper import Mapper
from dape_d2.losses import count_objects
from dape_d2.modeling.dape import layer_shape, position_encoder
from dape_d2.modeling.decoder import Decoder
from dape_d2.modeling.denoising import PUBLIC
from dape_d2.modeling.detector import Batch, Detector, count_classes, output_size
from dape_d2.modeling.layers import MLP
from dape_d2.modeling.pyramid import Pyramid
from dape_d2.utils.errors import DapeError
from dape_d2.utils.precision import autocast, widen
from dape_d2.utils.progress import track
from dape_d2.utils.structures import Predictions, Targets

from .bank import ExemplarBank, bank_records, image_key, pool_supports, source_keys
from .config import FORMER_DEFAULTS, RENAMED, SECTIONS, TEST_KEYS, check_model_config
from .encoder import MapEncoder, Proposer, clip_boxes, move_boxes
from .episodes import (
    Episodes,
    Layout,
    boxes_to_refine,
    draw_turns,
    jittered_objects,
    mirror_and_pad,
    targets_of_pairs,
)
from .evidence import Evidence, crop_channels
from .geometry import Geometry, log_sizes
from .losses import IgnoreRegions, query_losses, refiner_losses, rivalry_loss, vote_losses
from .refiner import Refiner
from .search import Found, confident, merge_queries, refine, search_crowds
from .space import FeatureSpace, Prototypes

# The feature space's statistics come from at most this many images.
MAX_SPACE_IMAGES, MAX_OWN_SPACE_IMAGES = 4000, 64


class Decoded(NamedTuple):
    """Every token's vote, the (P, N, 4) boxes that the queries began at, and the layers."""

    dense: Predictions
    starts: Tensor
    layers: Predictions


@META_ARCH_REGISTRY.register()
class ClassMaps(Detector):
    """Supports meet the image before the encoder, as maps of similarity.

    DAPE's decoder then finds one class at a time, with all classes of an image in one batch. Each
    query reads crops of those maps around its box.

    Attributes:
        learning: (K,) the classes that training asks for.
    """

    config_sections = SECTIONS
    test_keys = TEST_KEYS
    renamed = RENAMED
    former_defaults = FORMER_DEFAULTS
    optional_parts: tuple[str, ...] = ("refiner",)
    learns_without_steps = True
    unread_keys = (
        *(f"MODEL.DAPE.{key}" for key in ("SQS", "ONE_TO_MANY", "NMS_THRESH", "POOLED_CLASSIFIER")),
        *(f"MODEL.DAPE.{key}" for key in ("DENOISING_QUERIES", "ENCODER_LAYERS", "ANCHOR_SIZE")),
        *("MODEL.DAPE.NMS_CANDIDATES", "MODEL.DAPE.POOLING_SIGMA", "MODEL.MASK_DAPE"),
    )
    learning: Tensor

    @configurable
    def __init__(
        self,
        *,
        space: FeatureSpace,
        bank: ExemplarBank,
        encoder: MapEncoder,
        proposer: Proposer,
        decoder: Decoder,
        crop_readers: nn.ModuleList,
        geometry: Geometry | None,
        refiner: Refiner | None,
        episodes: Episodes,
        options: CfgNode,
        num_queries: int,
        test_ways: int,
        max_detections: int,
        nms_thresh: float,
        **common: Any,
    ) -> None:
        """`options` is the config's `CLASS_MAPS` node."""
        super().__init__(**common)
        self.options = options
        self.space = space
        self.bank = bank
        self.encoder = encoder.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.proposer = proposer
        self.decoder = decoder
        self.crop_readers = crop_readers
        self.geometry = geometry
        self.refiner = refiner and refiner.to(memory_format=torch.channels_last)
        self.episodes = episodes
        self.num_queries = num_queries
        self.test_ways = test_ways
        self.max_detections = max_detections
        self.nms_thresh = nms_thresh
        self.register_buffer("learning", torch.ones(len(bank.supports), dtype=torch.bool))

    @classmethod
    def check_config(cls, cfg: CfgNode) -> None:
        super().check_config(cfg)
        check_model_config(cfg)
        require_multiple(cfg, "MODEL.DAPE.HIDDEN_DIM", 2, cfg.MODEL.DAPE.NUM_HEADS)
        if cfg.MODEL.BACKBONE.NAME != "FrozenViT" or cfg.MODEL.DAPE.NUM_LEVELS != 2:
            raise DapeError(
                f"{cls.__name__} needs the backbone FrozenViT and MODEL.DAPE.NUM_LEVELS 2."
            )

    @classmethod
    def reads_pixels(cls, cfg: CfgNode) -> bool:
        return cfg.CLASS_MAPS.REFINER

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        options, maps, common = cfg.MODEL.DAPE, cfg.CLASS_MAPS, super().from_config(cfg)
        (tokens,) = common["backbone"].output_shape().values()
        dim, num_classes, layers = options.HIDDEN_DIM, count_classes(cfg), options.DECODER_LAYERS
        return common | {
            "space": FeatureSpace(tokens.channels, maps),
            "bank": ExemplarBank(num_classes, tokens.channels, maps.BANK_SIZE, maps.GEOMETRY),
            "encoder": MapEncoder(
                num_classes=num_classes, token_dim=tokens.channels, stem_dim=maps.STEM_DIM, dim=dim
            ),
            "proposer": Proposer(dim, maps),
            "decoder": Decoder(layer_shape(options), layers, 1, position_encoder(options), _refine),
            "crop_readers": nn.ModuleList(
                MLP(crop_channels(maps.CROP_CELLS), 2 * dim, dim) for _ in range(layers)
            ),
            "geometry": Geometry(maps.STEM_DIM, dim) if maps.GEOMETRY else None,
            "refiner": Refiner(num_classes) if maps.REFINER else None,
            "episodes": Episodes.from_config(cfg),
            "options": maps,
            "num_queries": options.NUM_QUERIES,
            "test_ways": cfg.META.TEST_WAYS,
            "max_detections": cfg.TEST.DETECTIONS_PER_IMAGE,
            "nms_thresh": cfg.TEST.NMS_THRESH,
        }

    def class_tensors(self) -> dict[str, int]:
        names = ("supports", "sources", "sizes", "filters", "learning")
        return {key: 0 for key in self.state_dict() if key.endswith(names)}

    def evidence(self, tokens: Tensor, prototypes: Prototypes) -> Evidence:
        """For (B, h, w, F) unit tokens."""
        images, height, width = tokens.shape[:3]
        prototypes = Prototypes(*(x.expand(images, *x.shape[1:]) for x in prototypes))
        tokens = tokens.flatten(1, 2)
        return Evidence(tokens, (height, width), prototypes, self.space.whitener, self.options)

    def decode(
        self,
        evidence: Evidence,
        classes: Tensor,
        num_queries: int,
        gates: Tensor | None = None,
        extra: Tensor | None = None,
    ) -> Decoded:
        """Detect the (B, W) classes, with further queries at any (P, n, 4) `extra` boxes."""
        (height, width), encoder = evidence.grid, self.encoder
        read = encoder.read_tokens(evidence.tokens, classes, gates)
        shapes = evidence.prototypes.take(classes).shapes.flatten(0, 1)
        anchor_scale: Tensor | int = 1
        if self.geometry:
            read = read + self.geometry.for_encoder(shapes).view(*classes.shape, 1, -1)
            anchor_scale = widen(self.geometry.for_anchors(shapes)).exp()[:, None]
        levels = encoder(evidence.channels(classes), read, evidence.grid)
        pyramid = Pyramid.unpadded([(x.shape[2], x.shape[3]) for x in levels], self.pixel_mean)
        flat = [x.permute(0, 2, 3, 1).flatten(1, 2) for x in levels]
        dense = self.proposer(
            flat[0], pyramid.centres[0, : height * width], anchor_scale * pyramid.pixel_sizes[0]
        )

        seeds, groups = self.proposer.select(dense, evidence.grid, num_queries), None
        starts = dense.gather(seeds).boxes.detach()
        if extra is not None:
            index = torch.arange(seeds.shape[1] + extra.shape[1], device=self.device)
            groups = torch.where(index < seeds.shape[1], PUBLIC, index)
            column, row = (
                (extra[..., i] * n).long().clamp(0, n - 1) for i, n in enumerate((width, height))
            )
            seeds, starts = (
                torch.cat([seeds, row * width + column], 1),
                torch.cat([starts, extra], 1),
            )
        starts, queries = clip_boxes(starts), self.proposer.norm(dense.gather(seeds).features)

        def context(layer: int, x: Tensor, boxes: Tensor) -> Tensor:
            crops = evidence.crops(classes, clip_boxes(boxes))
            x = x + self.crop_readers[layer](crops)
            return x + self.geometry.compare(crops[..., -2:], shapes) if self.geometry else x

        layers = self.decoder(queries, starts, torch.cat(flat, 1), pyramid, groups, context)
        return Decoded(dense, starts, layers)

    def losses(self, inputs: Batch) -> dict[str, Tensor]:
        episodes, targets = self.episodes, self.targets(inputs)
        with autocast(self.precision, self.device):
            maps = [self._unit_tokens(image) for image in inputs]
        tokens, targets, layout = mirror_and_pad(maps, targets)
        supports = self.bank.draw([source_keys(image) for image in inputs], episodes.max_shots)
        prototypes = episodes.disturb(self.space.prototypes(supports))
        with autocast(self.precision, self.device):
            evidence = self.evidence(tokens, prototypes)
            classes = episodes.draw_classes(targets, evidence.presence(), self.learning)
            asked, gates = targets_of_pairs(targets, classes), episodes.draw_gates(classes)
            queries = min(self.num_queries, self.options.TRAINING_QUERIES)
            extra = jittered_objects(asked, len(inputs))
            decoded = self.decode(evidence, classes, queries, gates, extra)
        ignored = None
        if episodes.ignore_level:
            labelled = Targets(*(x.repeat_interleave(classes.shape[1], 0) for x in targets))
            sure = (x.get(NEGATIVE) or x.get(COMPLETE) for x in inputs)
            levels = [torch.inf if own else episodes.ignore_level for own in sure]
            above = evidence.asked_maps(classes) - targets.boxes.new_tensor(levels)[:, None, None]
            ignored = IgnoreRegions(above.flatten(0, 1).clamp(min=-10), labelled)
        losses = vote_losses(decoded.dense, asked, evidence.grid, ignored)
        losses |= query_losses(decoded.layers, decoded.starts, asked, evidence.grid, ignored)
        count = count_objects(inputs)
        losses = {name: loss / count for name, loss in losses.items()}
        if self.refiner:
            last = decoded.layers.layer(-1)
            losses |= self._refiner_losses(inputs, layout, evidence, classes, last, asked, ignored)
        return losses

    def _refiner_losses(
        self,
        inputs: Batch,
        layout: Layout,
        evidence: Evidence,
        classes: Tensor,
        last: Predictions,
        asked: Targets,
        ignored: IgnoreRegions | None,
    ) -> dict[str, Tensor]:
        assert self.refiner
        starts, pairs = boxes_to_refine(last, asked, len(inputs), self.options.TRAINING_CROPS)
        crops, labels = layout.cut([x["image"] for x in inputs], starts), classes.flatten()[pairs]
        with autocast(self.precision, self.device):
            cues, starts = evidence.cues(labels, starts), starts.flatten(0, 1)
            refined = self.refiner(crops, starts, cues, labels.flatten(), draw_turns())
        starts, pairs = starts[:, None], pairs.flatten()
        trusted = ignored.take(pairs).trusted_boxes(starts, evidence.grid) if ignored else 1
        asked = Targets(*(x[pairs] for x in asked))
        rivalry = rivalry_loss(refined, starts, asked, labels.flatten(), self.learning)
        return refiner_losses(refined, starts, asked, trusted) | {"loss_rivals": rivalry}

    def detect(self, inputs: Batch) -> list[Instances]:
        features = [self.backbone.features_of(image).to(self.device) for image in inputs]
        images = [image.get("image") for image in inputs]
        # Padding would change an image's result.
        if self.options.FIXED_LIMITS and len({x.shape for x in features}) == 1 and not self.refiner:
            found = list(map(Found._make, zip(*self.find(features))))
        else:
            found = [
                Found(*(part[0] for part in own)) for own in map(self._find_all, features, images)
            ]
        results = []
        for image, (boxes, scores, classes) in zip(inputs, found):
            (height, width), count = output_size(image), int((scores > 0).sum())
            pixels = boxes[:count] * boxes.new_tensor([width, height] * 2)
            fields = {"scores": scores[:count], "pred_classes": classes[:count]}
            results.append(Instances((height, width), pred_boxes=Boxes(pixels), **fields))
        return results

    def find(self, features: Sequence[Tensor], image: Tensor | None = None) -> Found:
        """From B equally large (h, w, F) backbone maps, in tensors of a fixed shape.

        Args:
            image: (3, H, W), for a model with a refiner, which takes one image at a time.
        """
        evidence, classes, wanted = self._rank_classes(features)
        ways = slice(self.test_ways if self.options.FIXED_LIMITS else None)
        found = self._search(evidence, classes[:, ways], self.num_queries, wanted[:, ways])
        return self._finish(evidence, image, found, 0)

    def _find_all(self, features: Tensor, image: Tensor | None) -> Found:
        """`find` for one image, with as many queries and detections as it needs."""
        if self.options.FIXED_LIMITS or not self.bank.filled.any():
            return self.find([features], image)
        evidence, classes, wanted = self._rank_classes([features])
        search, tokens = partial(self._search, evidence), evidence.tokens.shape[1]
        parts = search_crowds(search, classes[wanted], self.num_queries, tokens, self.options)
        found = Found(*(torch.cat(part, dim=1) for part in zip(*parts)))
        return self._finish(evidence, image, found, 2 * confident(found, self.options))

    def _finish(self, evidence: Evidence, image: Tensor | None, found: Found, crowd: int) -> Found:
        """The best detections, refined. A `crowd` raises the limits on their number."""
        found = found.best(max(self.max_detections, crowd))
        if not self.refiner:
            return found
        assert image is not None
        count = max(self.options.REFINED_BOXES, crowd)
        with autocast(self.precision, self.device):
            return refine(self.refiner, evidence, image, found, count, self.nms_thresh)

    def _rank_classes(self, features: Sequence[Tensor]) -> tuple[Evidence, Tensor, Tensor]:
        """The evidence, each image's (B, K) classes by their presence, and which to search for."""
        prototypes = self.space.prototypes(self.bank.means())
        with autocast(self.precision, self.device):
            # Image by image, which stays in the processor's cache.
            evidence = self.evidence(torch.stack([*map(self.space, features)]), prototypes)
            presence = evidence.presence().masked_fill(~self.bank.filled, -torch.inf)
        presence, classes = presence.topk(presence.shape[1])
        likeliest = torch.arange(presence.shape[1], device=self.device) < self.test_ways
        wanted = likeliest | (presence >= self.options.PRESENCE_LEVEL)
        return evidence, classes, wanted & self.bank.filled[classes]

    def _search(
        self, evidence: Evidence, classes: Tensor, queries: int, wanted: Tensor | None = None
    ) -> Found:
        with autocast(self.precision, self.device):
            last = self.decode(evidence, classes, queries).layers.layer(-1)
        wanted = self.bank.filled[classes] if wanted is None else wanted
        return merge_queries(last, classes, wanted, self.nms_thresh, self.options)

    def train(self, mode: bool = True) -> "ClassMaps":
        """The refiner keeps its norms' statistics: the crops of a few images are too alike."""
        super().train(mode)
        if self.refiner:
            self.refiner.eval()
        return self

    def before_training(self, cfg: CfgNode, dataset: Dataset) -> None:
        """Take the supports of the classes to learn, and in base training the feature space."""
        mapper = replace(Mapper.from_config(cfg, is_train=True).unaugmented(), pixels=False)
        if not self.space.centre.any():
            records = _at_most(annotated(dataset.records), MAX_SPACE_IMAGES)
            self.space.fit(lambda: self._all_features(mapper, records))
        if not (self.options.ON_SHOTS and cfg.ADAPT.KEEP_KNOWN):
            self.bank.clear()
            if self.options.ON_SHOTS and cfg.ADAPT.OWN_SPACE:
                # Mosaics show more of the objects, and less else, than real images do.
                records = [
                    r for r in dataset.records if "source_hashes" not in r
                ] or dataset.records
                self.move_space(mapper, records)
        self.take_supports(mapper, dataset, self.options.ON_SHOTS and cfg.ADAPT.UPDATE_KNOWN)

    def move_space(self, mapper: Mapper, records: Sequence[Record]) -> None:
        self.space.move_to([*self._all_features(mapper, _at_most(records, MAX_OWN_SPACE_IMAGES))])

    def take_supports(self, mapper: Mapper, dataset: Dataset, update_known: bool = False) -> None:
        """Of the classes that have none, which then are those to learn."""
        new = ~self.bank.filled
        if update_known:
            new |= new.new_tensor([count > 0 for count in dataset.counts().values()])
        # A known class keeps at least half of its bank.
        room = [self.bank.size - min(n, self.bank.size // 2) for n in self.bank.counts.tolist()]
        records = bank_records(
            dataset, {label: room[label] for label in new.nonzero()[:, 0].tolist()}
        )
        for record in track(records, "Supports"):
            image = mapper(record)
            classes, boxes, valid = self.targets([image])
            tokens = self._unit_tokens(image)
            supports = pool_supports(tokens, boxes[valid], self.options.CONTEXT_SHARE)
            sizes = log_sizes(boxes[valid], tokens.shape[:2], self.options.ANCHOR_SIDE)
            self.bank.add(supports, sizes, classes[valid], image_key(record.get("image_id")))
        self.learning.copy_(new & self.bank.filled)

    def _all_features(self, mapper: Mapper, records: Sequence[Record]) -> Iterator[Tensor]:
        for record in track(records, "Feature statistics"):
            yield self.backbone.features_of(mapper(record)).flatten(0, 1)

    def _unit_tokens(self, image: Record) -> Tensor:
        return self.space(self.backbone.features_of(image))


def _at_most(records: Sequence[Record], count: int) -> Sequence[Record]:
    return records[:: 1 + (len(records) - 1) // count]


def _refine(boxes: Tensor, deltas: Tensor) -> Tensor:
    return move_boxes(clip_boxes(boxes), deltas / 2)
