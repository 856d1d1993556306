"""One-to-many losses for pairs of an image and a class. Each is a sum over the objects."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from dape_d2.losses.overlap import iou_and_giou
from dape_d2.utils.structures import Predictions, Targets, cxcywh_to_xyxy

from .refiner import BINS, Refined, in_crops
from .windows import gaussian, inside

# What a token weighs in the first stage's score loss, beside its share of an object.
TOKEN_WEIGHT = 1 / 30
# A query learns the box that it starts from at least this IoU with.
MIN_START_IOU = 0.2
# Its score rises from 0 to 1 between these IoUs.
SCORE_RAMP, REFINED_RAMP = (0.3, 0.8), (0.3, 0.9)
NEAR_LABEL_IOU = 0.15


class IgnoreRegions(NamedTuple):
    """Where an object may lack its label: away from all labels, and like the class.

    Attributes:
        maps: (P, S) class maps, less the level from which they count as like the class.
        labelled: (P, G) the labelled objects of every class in each pair's image.
    """

    maps: Tensor
    labelled: Targets

    def take(self, pairs: Tensor) -> "IgnoreRegions":
        return IgnoreRegions(self.maps[pairs], Targets(*(x[pairs] for x in self.labelled)))

    def trusted_tokens(self, grid: tuple[int, int]) -> Tensor:
        covered = inside(self.labelled.boxes, grid) & self.labelled.valid[..., None]
        return (self.maps < 0) | covered.any(1)

    def trusted_boxes(self, boxes: Tensor, grid: tuple[int, int]) -> Tensor:
        unlike = (gaussian(boxes, grid, 0.25) @ self.maps[..., None])[..., 0] < 0
        return unlike | (_overlaps(boxes, self.labelled).amax(1) > NEAR_LABEL_IOU)


def _overlaps(boxes: Tensor, targets: Targets) -> Tensor:
    """(P, G, N) IoUs; zero for empty slots."""
    return iou_and_giou(boxes[:, None], targets.boxes[:, :, None])[0] * targets.valid[..., None]


def _quality(boxes: Tensor, targets: Targets, ramp: tuple[float, float]) -> Tensor:
    """(P, N) scores for boxes to learn: 0 to 1 as their best IoU rises along the `ramp`."""
    low, high = ramp
    return ((_overlaps(boxes, targets).amax(1) - low) / (high - low)).clamp(0, 1)


def _quality_focal(logits: Tensor, wanted: Tensor) -> Tensor:
    """Li et al.'s focal loss for soft labels."""
    entropy = F.binary_cross_entropy_with_logits(logits, wanted, reduction="none")
    return entropy * (logits.sigmoid() - wanted) ** 2


def _boxes_of(targets: Targets, slots: Tensor) -> Tensor:
    return targets.boxes.take_along_dim(slots[..., None], dim=1)


def vote_losses(
    dense: Predictions, targets: Targets, grid: tuple[int, int], ignored: IgnoreRegions | None
) -> dict[str, Tensor]:
    """Each token in a box learns that box, and the more so the nearer it is to the middle."""
    shares = gaussian(targets.boxes, grid, 0.2) * inside(targets.boxes, grid)
    shares = shares * targets.valid[..., None] / shares.sum(-1, keepdim=True).clamp(min=1e-6)
    share, slots = shares.max(1)
    iou, giou = iou_and_giou(dense.boxes, _boxes_of(targets, slots))
    centrality = share / shares.amax(-1).clamp(min=1e-6).gather(1, slots)
    scoring = _quality_focal(dense.logits[..., 0], iou.detach() * centrality.sqrt())
    weights = (share + TOKEN_WEIGHT) * (ignored.trusted_tokens(grid) if ignored else 1)
    return {
        "loss_class_first": 2 * (weights * scoring).sum(),
        "loss_giou_first": 2 * (share * (1 - giou)).sum(),
    }


def query_losses(
    layers: Predictions,
    starts: Tensor,
    targets: Targets,
    grid: tuple[int, int],
    ignored: IgnoreRegions | None,
) -> dict[str, Tensor]:
    """Over the decoder's layers, the first of which began at the (P, N, 4) `starts`."""
    terms = []
    for logits, boxes in zip(layers.logits, layers.boxes):
        before = _overlaps(starts, targets)
        iou, slots = before.max(1)
        joined = (before == iou[:, None]) * before * (before > MIN_START_IOU)
        # An object's queries share one unit of weight, however many they are.
        weights = (joined / joined.sum(-1, keepdim=True).clamp(min=1)).sum(1)
        wanted, starts = _boxes_of(targets, slots), boxes.detach()
        sides = wanted[..., 2:].clamp(min=1e-3)
        distance = ((boxes[..., :2] - wanted[..., :2]) / sides).abs()
        distance = distance + (boxes[..., 2:] / sides).log().abs() / 2
        quality = _quality(starts, targets, SCORE_RAMP)
        trusted = ignored.trusted_boxes(starts, grid) if ignored else 1
        layer = (
            (trusted * _quality_focal(logits[..., 0], quality)).sum(),
            0.5 * (weights * distance.sum(-1)).sum(),
            2 * (weights * (1 - iou_and_giou(boxes, wanted)[1])).sum(),
        )
        terms.append(torch.stack(layer))
    return dict(zip(("loss_class", "loss_l1", "loss_giou"), torch.stack(terms).sum(0)))


def refiner_losses(
    refined: Refined, starts: Tensor, targets: Targets, trusted: Tensor | int = 1
) -> dict[str, Tensor]:
    """For the crops of the (P, n, 4) `starts`. Unlike the other losses, each is a mean."""
    iou, slots = _overlaps(starts, targets).max(1)
    wanted, weights = _boxes_of(targets, slots).flatten(0, 1), (iou > MIN_START_IOU).flatten()
    weights = weights / len(weights)
    # Li et al.'s distribution loss: the two bins around an edge share it.
    places = BINS * in_crops(cxcywh_to_xyxy(wanted), starts.flatten(0, 1)) - 0.5
    distances = places.clamp(0, BINS - 1)[..., None] - torch.arange(BINS, device=starts.device)
    entropy = -((1 - distances.abs()).clamp(min=0) * refined.edges).sum(-1).mean(-1)
    quality = _quality(refined.boxes.detach().view_as(starts), targets, REFINED_RAMP)
    return {
        "loss_class_refined": 4
        * (trusted * _quality_focal(refined.logits.view_as(iou), quality)).mean(),
        "loss_edges": 0.5 * (weights * entropy).sum(),
        "loss_giou_refined": 2 * (weights * (1 - iou_and_giou(refined.boxes, wanted)[1])).sum(),
    }


def rivalry_loss(
    refined: Refined, starts: Tensor, targets: Targets, classes: Tensor, learning: Tensor
) -> Tensor:
    """A crop of an object of its (N,) class also teaches that it is of no other that is learned."""
    logits = refined.by_class.masked_fill(~learning, -torch.inf)
    on_object = _overlaps(starts, targets).amax(1).flatten() > 0.5
    return (on_object * F.cross_entropy(logits, classes, reduction="none")).mean()
