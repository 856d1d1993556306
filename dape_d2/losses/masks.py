"""Point-sampled mask losses and matching costs.

Shapes: B images, N queries, G object slots, P points, D channels. Points are (x, y), normalised
over the unpadded image.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from ..ops.mask_features import MaskFeatures, sample_points
from ..utils.distributed import seeded_by_image
from ..utils.structures import BACKGROUND, Targets, enlarge

BCE_WEIGHT = DICE_WEIGHT = 5.0


def _look_up(masks: Tensor, objects: Tensor, points: Tensor) -> Tensor:
    """(n, P): whether each point lies in the pixel set of its object among (G, H, W) masks."""
    height, width = masks.shape[1:]
    x, y = ((points[..., i] * n).long().clamp(0, n - 1) for i, n in enumerate((width, height)))
    return masks[objects[:, None], y, x].to(points.dtype)


def _look_up_all(masks: Tensor, points: Tensor) -> Tensor:
    """(G, P), for (1, P, 2) points."""
    return _look_up(masks, torch.arange(len(masks), device=masks.device), points)


def _uniform(masks: int, count: int, like: Tensor) -> Tensor:
    return torch.rand(masks, count, 2, device=like.device, dtype=like.dtype)


def _dice(intersections: Tensor, totals: Tensor) -> Tensor:
    return 1 - (2 * intersections + 1) / (totals + 1)


@dataclass(frozen=True, kw_only=True)
class MaskCriterion:
    """Binary cross-entropy and Dice on `num_points` points a mask.

    Attributes:
        oversampling, uncertain_share: that share of the points are those with logits nearest to
            zero among `oversampling` times as many uniform draws. The rest are fresh draws.
        box_scale: if positive, points lie in the object's box enlarged by this factor.
    """

    num_points: int = 12_544
    oversampling: int = 3
    uncertain_share: float = 0.75
    box_scale: float = 0.0

    def __call__(
        self,
        embeddings: Tensor,
        features: Sequence[MaskFeatures],
        truth: Sequence[Tensor],
        targets: Targets,
        assignment: Tensor,
    ) -> dict[str, Tensor]:
        """Weighted sums for (..., B, N, D) embeddings and each image's (G, H, W) boolean masks."""
        assignments = assignment.expand(embeddings.shape[:-1]).unbind(-2)
        samples = []
        for index, vectors in enumerate(seeded_by_image(embeddings.unbind(-3))):
            matched = assignments[index] != BACKGROUND
            objects = assignments[index][matched]
            image = (vectors[matched], features[index], truth[index], objects)
            if self.box_scale:
                samples.append(self._sample_boxes(*image, targets.boxes[index, objects]))
            else:
                samples.append(self._sample_image(*image))
        logit, label = map(torch.cat, zip(*samples))
        bce = F.binary_cross_entropy_with_logits(logit, label, reduction="sum") / self.num_points
        p = logit.sigmoid()
        dice = _dice((p * label).sum(-1), (p + label).sum(-1)).sum()
        return {"loss_mask": BCE_WEIGHT * bce, "loss_dice": DICE_WEIGHT * dice}

    @torch.no_grad()
    def cost(
        self,
        embeddings: Tensor,
        features: Sequence[MaskFeatures],
        truth: Sequence[Tensor],
        targets: Targets,
    ) -> Tensor:
        """(..., B, G, N): both losses for every pair, on uniform points that an image shares."""
        costs, images = [], zip(embeddings.unbind(-3), features, truth)
        for vectors, image_features, masks in seeded_by_image(images):
            points = _uniform(1, self.num_points, like=vectors)
            labels, sampled = _look_up_all(masks, points), image_features.at(points)
            layers = [
                self._pair_cost(x @ sampled, labels)
                for x in vectors.reshape(-1, *vectors.shape[-2:])
            ]
            cost = torch.stack(layers).view(*vectors.shape[:-2], *layers[0].shape)
            costs.append(F.pad(cost, (0, 0, 0, targets.valid.shape[1] - len(masks))))
        return torch.stack(costs, dim=-3)

    def _pair_cost(self, logits: Tensor, labels: Tensor) -> Tensor:
        """(N, P) logits and (G, P) labels -> (G, N)."""
        bce = (F.softplus(logits).sum(-1) - labels @ logits.T) / self.num_points
        p = logits.sigmoid()
        dice = _dice(labels @ p.T, p.sum(-1) + labels.sum(-1, keepdim=True))
        return BCE_WEIGHT * bce + DICE_WEIGHT * dice

    def _hardest(self, logits: Tensor) -> Tensor:
        """The places of the least certain among (n, candidates) logits."""
        count = int(self.uncertain_share * self.num_points)
        return logits.detach().abs().topk(count, largest=False, sorted=False).indices

    def _sample_image(
        self, vectors: Tensor, features: MaskFeatures, truth: Tensor, objects: Tensor
    ) -> tuple[Tensor, Tensor]:
        """(n, P) logits and labels. All masks choose from the same draws, so none is ever made."""
        candidates = _uniform(1, self.oversampling * self.num_points, like=vectors)
        logits = vectors @ features.at(candidates)
        hardest = self._hardest(logits)
        labels = _look_up_all(truth, candidates)[objects[:, None], hardest]
        fresh = _uniform(1, self.num_points - hardest.shape[1], like=vectors)
        return (
            torch.cat([logits.gather(1, hardest), vectors @ features.at(fresh)], dim=1),
            torch.cat([labels, _look_up_all(truth, fresh)[objects]], dim=1),
        )

    def _sample_boxes(
        self, vectors: Tensor, features: MaskFeatures, truth: Tensor, objects: Tensor, boxes: Tensor
    ) -> tuple[Tensor, Tensor]:
        """(n, P) logits and labels, each mask's from within its own box."""
        maps = features.logits(vectors)
        centres, sides = enlarge(boxes, self.box_scale)[:, None].chunk(2, dim=-1)

        def draw(count: int) -> Tensor:
            return (centres + (_uniform(len(boxes), count, like=boxes) - 0.5) * sides).clamp(0, 1)

        candidates = draw(self.oversampling * self.num_points)
        hardest = self._hardest(sample_points(maps.detach(), candidates * features.extent)[:, 0])
        chosen = candidates.take_along_dim(hardest[..., None], dim=1)
        points = torch.cat([chosen, draw(self.num_points - hardest.shape[1])], dim=1)
        return sample_points(maps, points * features.extent)[:, 0], _look_up(truth, objects, points)
