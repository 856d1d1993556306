"""Contrastive denoising: training-only queries made from jittered ground truth."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..utils.distributed import rand_by_image
from ..utils.structures import BACKGROUND, Targets, cxcywh_to_xyxy, xyxy_to_cxcywh

LABEL_NOISE = 0.25
# The group of ordinary queries, which every query may attend to.
PUBLIC = -1


class DenoisingQueries(NamedTuple):
    """D = groups x 2 x G queries an image: in each group, G positives and then G negatives.

    Attributes:
        content: (B, D, C).
        boxes: (B, D, 4) normalised cxcywh.
        assignment: (B, D) the object that each must recover, or `BACKGROUND`.
    """

    content: Tensor
    boxes: Tensor
    assignment: Tensor
    num_groups: int

    def groups(self, num_queries: int) -> Tensor:
        """(D + N,) the group of each denoising query, followed by N ordinary ones."""
        count = self.content.shape[1]
        index = torch.arange(count + num_queries, device=self.content.device)
        return torch.where(index < count, index // (count // self.num_groups), PUBLIC)


class Denoiser(nn.Module):
    def __init__(self, dim: int, num_classes: int, num_positives: int) -> None:
        super().__init__()
        self.num_positives = num_positives
        self.label_embedding = nn.Embedding(num_classes, dim)

    def forward(self, targets: Targets) -> DenoisingQueries:
        batch, slots = targets.classes.shape
        num_groups = max(1, self.num_positives // slots)
        layout = (batch, num_groups, 2, slots)
        classes, valid = (x[:, None, None].expand(layout) for x in (targets.classes, targets.valid))
        boxes = targets.boxes[:, None, None].expand(*layout, 4)
        negative = torch.arange(2, device=boxes.device)[:, None]

        noise = rand_by_image((*layout, 10), like=boxes)
        redrawn, num_labels = noise[..., 0] < LABEL_NOISE, self.label_embedding.num_embeddings
        labels = torch.where(redrawn, (noise[..., 1] * num_labels).long(), classes)
        content = self.label_embedding(labels if num_labels > 1 else torch.zeros_like(labels))

        # Each corner moves by up to half a side for positives, and by half to one for negatives.
        shift = (noise[..., 2:6] + negative[..., None]) * torch.where(noise[..., 6:] < 0.5, -1, 1)
        corners = (cxcywh_to_xyxy(boxes) + shift * boxes[..., [2, 3, 2, 3]] / 2).clamp(0, 1)
        # A negative's corners may cross.
        first, second = corners.chunk(2, dim=-1)
        corners = torch.cat([torch.minimum(first, second), torch.maximum(first, second)], dim=-1)

        objects = torch.arange(slots, device=boxes.device)
        return DenoisingQueries(
            content=(content * valid[..., None]).flatten(1, 3),
            boxes=torch.where(valid[..., None], xyxy_to_cxcywh(corners), 0.5).flatten(1, 3),
            assignment=torch.where(valid & (negative == 0), objects, BACKGROUND).flatten(1),
            num_groups=num_groups,
        )
