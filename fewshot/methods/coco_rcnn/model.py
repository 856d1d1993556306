"""The CoCo-RCNN meta-architecture (Ma et al.). `selection.py` defines the shapes."""

from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.modeling import META_ARCH_REGISTRY
from torch import Tensor, nn

from dape_d2.config.checks import require_choice, require_not_negative, require_positive
from dape_d2.data.dataset import Dataset
from dape_d2.losses.overlap import iou_and_giou
from dape_d2.modeling.detector import Batch, count_classes, in_name_order
from dape_d2.modeling.layers import xavier_linear
from dape_d2.utils.distributed import gather_rows, joint_index
from dape_d2.utils.structures import BACKGROUND, Predictions, Targets

from ..sparse_rcnn.model import Refined, SparseRCNN
from .class_encodings import ClassEncodings
from .losses import distillation, supervised_contrastive
from .selection import background, first_positives, later_positives

CONTRASTIVE = ("supct", "contrastive", "iou-supct", "input-supct")
# The head whose matches every head is trained on.
HARD_LABELS = {"hard-deepest": -1, "hard-lowest": 0}
REGULARISERS = (*CONTRASTIVE, *HARD_LABELS, "distillation", "none")


@META_ARCH_REGISTRY.register()
class CoCoRCNN(SparseRCNN):
    """Sparse R-CNN with class encodings on its proposals and a loss that keeps heads consistent."""

    config_sections = ("SPARSE_RCNN", "COCO_RCNN")
    test_keys = ("COCO_RCNN.ASSIGNMENT_SEED",)
    optional_parts = ("class_encodings.", "projectors.", "truth_projector.")

    @configurable
    def __init__(self, *, options: CfgNode, num_classes: int, **sparse_rcnn: Any) -> None:
        """`options` is the config's `COCO_RCNN` node."""
        super().__init__(**sparse_rcnn)
        self.options = options
        dim, out = self.proposal_features.embedding_dim, options.PROJECTION_DIM
        self.class_encodings = (
            ClassEncodings(num_classes, options.ENCODER, dim) if options.CLASS_ENCODINGS else None
        )
        if options.REGULARISER in CONTRASTIVE:
            count = 1 if options.SHARED_PROJECTOR else len(self.heads)
            self.projectors = nn.ModuleList(xavier_linear(dim, out) for _ in range(count))
            self.truth_projector = xavier_linear(self.resolution**2 * dim, out)

    @classmethod
    def check_config(cls, cfg: CfgNode) -> None:
        super().check_config(cfg)
        require_positive(cfg, "COCO_RCNN.TEMPERATURE", "COCO_RCNN.PROJECTION_DIM")
        require_not_negative(cfg, "COCO_RCNN.NEGATIVES")
        require_choice(cfg, "COCO_RCNN.REGULARISER", list(REGULARISERS))

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        return super().from_config(cfg) | {
            "options": cfg.COCO_RCNN,
            "num_classes": count_classes(cfg),
        }

    def class_tensors(self) -> dict[str, int]:
        return super().class_tensors() | (
            {"class_encodings.means": 0} if self.class_encodings else {}
        )

    def before_training(self, cfg: CfgNode, dataset: Dataset) -> None:
        if self.class_encodings:
            self.class_encodings.compute(self.options, dataset)

    def test_proposals(self) -> Tensor:
        return self._draw_proposals(torch.Generator().manual_seed(self.options.ASSIGNMENT_SEED))[0]

    def _draw_proposals(self, rng: torch.Generator | None = None) -> tuple[Tensor, Tensor | None]:
        """(N, C) proposals, and the class whose encoding each got; classes get equal shares."""
        proposals = self.proposal_features.weight
        if self.class_encodings is None:
            return proposals, None
        encodings = self.class_encodings()
        names = torch.tensor(in_name_order(self.class_names, len(encodings)))
        names = names[torch.randperm(len(names), generator=rng)]
        classes = names[torch.randperm(len(proposals), generator=rng) % len(names)].to(self.device)
        return proposals + encodings[classes], classes

    def losses(self, inputs: Batch) -> dict[str, Tensor]:
        targets = self.targets(inputs)
        proposals, proposal_classes = self._draw_proposals()
        refined, kind = self.refine(inputs, proposals), self.options.REGULARISER
        assignment = self.matcher(refined.heads, targets)
        if kind in HARD_LABELS:
            assignment = assignment[HARD_LABELS[kind]].expand_as(assignment)
        losses = self.detection_losses(refined.heads, targets, assignment, inputs)
        if kind == "distillation":
            losses["loss_distillation"] = self.options.WEIGHT * distillation(refined.heads)
        if kind in CONTRASTIVE:
            positives = self._positives(refined.heads, targets, assignment, proposal_classes)
            loss = self._contrast(refined, targets, assignment, positives)
            losses["loss_coco"] = self.options.WEIGHT * loss
        return losses

    @torch.no_grad()
    def _positives(
        self, heads: Predictions, targets: Targets, assignment: Tensor, classes: Tensor | None
    ) -> Tensor:
        """(H, B, N): the object t whose set P_t each encoding is in, or `BACKGROUND`."""
        options, positives = self.options, torch.full_like(assignment, BACKGROUND)
        if classes is not None:
            positives[0] = first_positives(assignment, targets, classes)
        if options.LATER_HEADS and options.REGULARISER == "input-supct":
            positives[1:] = assignment[:-1]
        elif options.LATER_HEADS:
            cost = self.matcher.cost(heads, targets) if options.FALLING_COST else None
            positives[1:] = later_positives(assignment, cost)
        return positives

    def _contrast(
        self, refined: Refined, targets: Targets, assignment: Tensor, positives: Tensor
    ) -> Tensor:
        """Equation 1 over the ground truth's encodings, the positives and some background."""
        options, (heads, pool) = self.options, refined
        assert heads.features is not None
        chosen = positives != BACKGROUND
        negatives = background(heads.layer(-1), assignment, targets, options.NEGATIVES)
        chosen[-1] |= negatives
        encodings = [self.truth_projector(pool(targets.boxes)[targets.valid].flatten(1))]
        for index, (features, mask) in enumerate(zip(heads.features, chosen)):
            encodings.append(self.projectors[index % len(self.projectors)](features[mask]))

        first = joint_index(0) * targets.valid.numel()  # apart from other processes' objects
        identities = torch.arange(targets.valid.numel(), device=self.device).view_as(targets.valid)
        labels = first + identities if options.REGULARISER == "contrastive" else targets.classes
        objects = (chosen.nonzero()[:, 1], positives[chosen])
        predicted = torch.where(objects[1] == BACKGROUND, BACKGROUND, labels[objects])
        weights = None
        if options.REGULARISER == "iou-supct":
            iou, _ = iou_and_giou(heads.boxes[chosen].detach(), targets.boxes[objects])
            weights = gather_rows(torch.cat([iou.new_ones(len(encodings[0])), iou]))
        labels = gather_rows(torch.cat([labels[targets.valid], predicted]))
        joint = gather_rows(torch.cat(encodings))
        return supervised_contrastive(joint, labels, options.TEMPERATURE, weights)
