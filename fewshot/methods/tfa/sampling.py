"""Detectron2's RPN and RoI heads, with an image's samples independent of the rest of its batch."""

from typing import Any

from detectron2.modeling import PROPOSAL_GENERATOR_REGISTRY, ROI_HEADS_REGISTRY, StandardROIHeads
from detectron2.modeling.proposal_generator import RPN
from detectron2.structures import Instances
from torch import Tensor

from dape_d2.utils.distributed import seeded_by_image


@PROPOSAL_GENERATOR_REGISTRY.register()
class SeededRPN(RPN):
    def label_and_sample_anchors(
        self, anchors: Any, gt_instances: list[Instances]
    ) -> tuple[list[Tensor], list[Tensor]]:
        sample = super().label_and_sample_anchors
        images = [sample(anchors, [truth]) for truth in seeded_by_image(gt_instances)]
        return [labels for (labels,), _ in images], [boxes for _, (boxes,) in images]


@ROI_HEADS_REGISTRY.register()
class SeededROIHeads(StandardROIHeads):
    def label_and_sample_proposals(
        self, proposals: list[Instances], targets: list[Instances]
    ) -> list[Instances]:
        sample, images = super().label_and_sample_proposals, zip(proposals, targets)
        return [sample([found], [truth])[0] for found, truth in seeded_by_image(images)]
