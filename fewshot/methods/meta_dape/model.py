"""The Meta-DAPE meta-architecture. `episodes.py` defines the shapes."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.modeling import META_ARCH_REGISTRY
from detectron2.structures import Instances
from torch import Tensor, nn

from dape_d2.config.checks import require_positive
from dape_d2.data.dataset import Dataset
from dape_d2.data.mapper import Mapper
from dape_d2.losses import count_objects
from dape_d2.modeling.dape import DAPE, Encoded
from dape_d2.modeling.detector import Batch, count_classes, in_name_order, output_size
from dape_d2.modeling.pooled_classifier import normalised_tokens, pool_boxes
from dape_d2.utils.precision import autocast, widen
from dape_d2.utils.progress import track
from dape_d2.utils.structures import Predictions, Targets

from ..supports import EPISODE_KEYS, support_records
from .episodes import SupportBank, draw_classes, group_classes, limit_targets
from .layers import QuerySimilarity, SupportAttention, TokenSimilarity


@META_ARCH_REGISTRY.register()
class MetaDAPE(DAPE):
    """DAPE that detects the classes of the supports it is given, `ways` at a time.

    Supports are pooled from the encoder's memory, or with a pooled classifier from the backbone.
    """

    config_sections = EPISODE_KEYS
    learns_without_steps = True

    @configurable
    def __init__(
        self,
        *,
        bank: SupportBank,
        support_attention: nn.ModuleList,
        similarity: nn.Module,
        ways: int,
        max_shots: int,
        **dape: Any,
    ) -> None:
        super().__init__(**dape)
        self.bank = bank
        self.support_attention = support_attention
        self.similarity = similarity
        self.ways = ways
        self.max_shots = max_shots

    @classmethod
    def check_config(cls, cfg: CfgNode) -> None:
        super().check_config(cfg)
        require_positive(cfg, *EPISODE_KEYS)

    @classmethod
    def from_config(cls, cfg: CfgNode, class_agnostic: bool = True) -> dict[str, Any]:
        options, dape = cfg.MODEL.DAPE, super().from_config(cfg, class_agnostic)
        dim, pooled = options.HIDDEN_DIM, dape["pooled_classifier"]
        support_dim = pooled.in_features if pooled else dim
        return dape | {
            "bank": SupportBank(count_classes(cfg), support_dim),
            "support_attention": nn.ModuleList(
                SupportAttention(dim, support_dim, options.NUM_HEADS)
                for _ in range(options.DECODER_LAYERS)
            ),
            "similarity": (TokenSimilarity if pooled else QuerySimilarity)(support_dim),
            "ways": cfg.META.WAYS,
            "max_shots": cfg.META.MAX_SHOTS,
        }

    def class_tensors(self) -> dict[str, int]:
        return {k: 0 for k in self.state_dict() if k.startswith(("bank.", "pooled_classifier."))}

    def losses(self, inputs: Batch) -> dict[str, Tensor]:
        targets = self.targets(inputs)
        encoded = self.encode(inputs)
        classes = draw_classes(targets, len(self.bank.prototypes), self.ways)
        supports, tokens = self.bank.draw(classes, self.max_shots), self._tokens(encoded)
        # Only now, so that an object is not its own support.
        self.bank.push(self._pool_objects(tokens, encoded, targets), targets)
        targets = limit_targets(targets, classes)
        decoded = self.decode(self.ask(encoded, tokens, classes, supports), targets)
        return self.box_losses(self.assign(decoded, targets, count_objects(inputs)), targets)

    def detect(self, inputs: Batch) -> list[Instances]:
        """The encoder runs once, and the decoder once for each group of classes."""
        encoded, passes, labels = self.encode(inputs), [], []
        for episode, classes, count in self.test_episodes(encoded):
            passes.append(self.decode(episode).layers.layer(-1))
            fresh = torch.where(torch.arange(len(classes), device=self.device) < count, classes, -1)
            labels.append(fresh.expand(passes[-1].logits.shape[1:]))
        logits = torch.cat([predictions.logits for predictions in passes], dim=1)
        boxes = torch.cat([predictions.boxes for predictions in passes], dim=1)
        return [
            self.selector.select(*image, output_size(x), torch.cat(labels))[0]
            for image, x in zip(zip(logits, boxes), inputs)
        ]

    def test_episodes(self, encoded: Encoded) -> list[tuple[Encoded, Tensor, int]]:
        """For each group: the batch under its prototypes, its (W,) classes, and the new count."""
        tokens, episodes = self._tokens(encoded), []
        order = in_name_order(self.class_names, len(self.bank.prototypes))
        for members, count in group_classes(order, self.ways):
            classes = torch.tensor(members, device=self.device).expand(len(tokens), -1)
            episode = self.ask(encoded, tokens, classes, self.bank.prototypes[classes])
            episodes.append((episode, classes[0], count))
        return episodes

    def ask(self, encoded: Encoded, tokens: Tensor, classes: Tensor, supports: Tensor) -> Encoded:
        """The batch, set to detect its (B, W) classes by their (B, W, F) supports."""
        classify: Callable[[Predictions], Predictions]
        if self.pooled_classifier is None:
            classify = partial(self.similarity, supports=supports)
        else:
            # The probe is zero until fine-tuning trains it.
            weight, bias = (p[classes] for p in self.pooled_classifier.parameters())
            probe = widen(tokens @ weight.mT[:, None].to(tokens)) + bias[:, None, None]
            class_map = self.similarity(tokens, supports) + probe
            classify = self._pooled(class_map, encoded)
        return encoded._replace(
            classify=classify,
            context=lambda layer, x, _: self.support_attention[layer](x, supports),
        )

    def _with_classifier(self, encoded: Encoded, finest: Tensor) -> Encoded:
        return encoded  # `ask` sets one for each episode

    def _tokens(self, encoded: Encoded) -> Tensor:
        """The (B, H, W, F) map that supports are pooled from."""
        if self.pooled_classifier is None:
            return encoded.pyramid.finest(encoded.memory).permute(0, 2, 3, 1)
        with autocast(self.precision, self.device):
            return normalised_tokens(encoded.backbone.maps[0])

    def before_training(self, cfg: CfgNode, dataset: Dataset) -> None:
        """Make each class's objects its supports, and their mean its prototype."""
        mapper, found = Mapper.from_config(cfg, is_train=True).unaugmented(), defaultdict(list)
        for record in track(support_records(dataset), "Prototypes"):
            image = mapper(record)
            targets, encoded = self.targets([image]), self.encode([image])
            pooled = self._pool_objects(self._tokens(encoded), encoded, targets)
            for feature, label in zip(pooled[targets.valid], targets.classes[targets.valid]):
                found[int(label)].append(feature)
        for index, features in found.items():
            self.bank.fill(index, torch.stack(features))

    def after_training(self, cfg: CfgNode, dataset: Dataset) -> None:
        if cfg.SOLVER.MAX_ITER:  # steps moved the features and replaced the supports
            self.before_training(cfg, dataset)

    @torch.no_grad()
    def _pool_objects(self, tokens: Tensor, encoded: Encoded, targets: Targets) -> Tensor:
        """The (B, G, F) features of the batch's objects."""
        return pool_boxes(widen(tokens), targets.boxes, encoded.pyramid, self.pooling_sigma)
