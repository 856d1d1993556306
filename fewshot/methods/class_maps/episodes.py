"""Which classes each image is asked for in training, and under which disturbances."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from detectron2.config import CfgNode
from torch import Tensor

from dape_d2.modeling.pyramid import pad_maps
from dape_d2.utils.distributed import rand_by_image
from dape_d2.utils.structures import Predictions, Targets

from .encoder import clip_boxes, move_boxes
from .refiner import cut_crops
from .space import Prototypes

JITTERED_QUERIES = 4
# The largest shifts and log scales of a jittered box.
JITTER = (0.45, 0.45, 0.9, 0.9)
# The range of the standard deviation of a loose box's edges, in sides.
EDGE_ERRORS = (0.03, 0.25)
# The largest log factor on a class map: classes differ in how clearly they stand out.
MAX_LOG_GAIN = 0.25


@dataclass(frozen=True, kw_only=True)
class Episodes:
    """
    Attributes:
        max_shots: see `ExemplarBank.draw`.
        appearance_dropout: the share of pairs that see similarities alone, so that the detector
            does not come to rely on how base classes look.
        ignore_level: if positive, whatever reaches it in a class map is no background.
    """

    ways: int
    max_shots: int
    appearance_dropout: float
    ignore_level: float

    @classmethod
    def from_config(cls, cfg: CfgNode) -> "Episodes":
        meta = cfg.META
        if cfg.CLASS_MAPS.ON_SHOTS:
            level = cfg.ADAPT.DOUBT_LEVEL
            return cls(ways=cfg.ADAPT.WAYS, max_shots=0, appearance_dropout=0, ignore_level=level)
        share = meta.BLIND_SHARE
        return cls(
            ways=meta.WAYS, max_shots=meta.MAX_SHOTS, appearance_dropout=share, ignore_level=0
        )

    def disturb(self, prototypes: Prototypes) -> Prototypes:
        noise = rand_by_image((*prototypes.noise.shape, 1), prototypes.noise)
        return prototypes._replace(
            probes=prototypes.probes * (MAX_LOG_GAIN * (2 * noise - 1)).exp()
        )

    def draw_classes(self, targets: Targets, presence: Tensor, allowed: Tensor) -> Tensor:
        """(B, W) of the `allowed` classes: those in the image, then those that seem to be."""
        shown = torch.zeros_like(presence).scatter_add_(
            1, targets.classes, targets.valid.to(presence)
        )
        noise = rand_by_image(presence.shape, presence)
        priority = torch.where(shown > 0, 10 + noise, presence + 0.1 * noise)
        ways = min(self.ways, int(allowed.sum()))
        return priority.masked_fill(~allowed, -torch.inf).topk(ways).indices

    def draw_gates(self, classes: Tensor) -> Tensor:
        return rand_by_image(classes.shape, classes.float()) >= self.appearance_dropout


def targets_of_pairs(targets: Targets, classes: Tensor) -> Targets:
    """Equation 25 for one class at a time: the (P, G) objects of each of the (B, W) classes."""
    valid = (targets.valid[:, None] & (targets.classes[:, None] == classes[..., None])).flatten(
        0, 1
    )
    slots = max(1, int(valid.sum(1).max()))
    order = valid.argsort(dim=1, descending=True, stable=True)[:, :slots]
    boxes = targets.boxes.repeat_interleave(classes.shape[1], 0).take_along_dim(order[..., None], 1)
    return Targets(torch.zeros_like(order), boxes, valid.gather(1, order))


def random_objects(targets: Targets, noise: Tensor) -> Tensor:
    """(P, n, 4) boxes of each row's objects, chosen by (P, n, 1) uniform noise."""
    slots = (noise * targets.valid.sum(1)[:, None, None]).long()
    return targets.boxes.take_along_dim(slots, dim=1)


def jittered_objects(pairs: Targets, num_images: int) -> Tensor:
    """(P, n, 4) boxes near each pair's objects; without any, near some other box of its image."""
    layout = (num_images, len(pairs.valid) // num_images, JITTERED_QUERIES, 6)
    noise = rand_by_image(layout, pairs.boxes).flatten(0, 1)
    deltas = (2 * noise[..., 2:] - 1) * noise[..., 1:2] * noise.new_tensor(JITTER)
    return move_boxes(random_objects(pairs, noise[..., :1]), deltas)


def loosen(boxes: Tensor, noise: Tensor) -> Tensor:
    """(..., 4) boxes with edges as wrong as the decoder's might be, by (..., 5) uniform noise."""
    low, high = EDGE_ERRORS
    normal = 2**0.5 * (2 * noise[..., 1:] - 1).clamp(-0.98, 0.98).erfinv()
    errors = (low + (high - low) * noise[..., :1] ** 1.5) * normal
    shift, growth = (errors[..., :2] + errors[..., 2:]) / 2, errors[..., 2:] - errors[..., :2]
    return clip_boxes(move_boxes(boxes, torch.cat([shift, growth], dim=-1)))


def draw_turns() -> tuple[bool, ...]:
    """For `Refiner.forward`."""
    return tuple((torch.rand(3) < 0.5).tolist())


class Layout(NamedTuple):
    """How images lie in their batch: (B,) whether mirrored, and the (B, 1, 4) share they take."""

    mirrored: Tensor
    shares: Tensor

    def cut(self, images: Sequence[Tensor], boxes: Tensor) -> Tensor:
        """`cut_crops` for (B, N, 4) boxes in the batch's coordinates."""
        parts = zip(images, self.mirrored.tolist(), boxes / self.shares)
        return torch.cat([cut_crops(x.flip(2) if flip else x, own) for x, flip, own in parts])


def mirror_and_pad(maps: Sequence[Tensor], targets: Targets) -> tuple[Tensor, Targets, Layout]:
    """Mirror half of the (h, w, F) maps, and make the boxes relative to their (B, H, W, F) batch.

    Mirroring the tokens is nearly mirroring the image, and needs no pass of the backbone.
    """
    mirrored = rand_by_image((len(maps),), targets.boxes) < 0.5
    maps = [x.flip(1) if mirror else x for x, mirror in zip(maps, mirrored.tolist())]
    tokens = pad_maps(maps, training=True).permute(0, 2, 3, 1)
    boxes = targets.boxes.clone()
    boxes[mirrored, :, 0] = 1 - boxes[mirrored, :, 0]
    shares = [[x.shape[1] / tokens.shape[2], x.shape[0] / tokens.shape[1]] * 2 for x in maps]
    layout = Layout(mirrored, boxes.new_tensor(shares)[:, None])
    return tokens, targets._replace(boxes=boxes * layout.shares), layout


def boxes_to_refine(
    last: Predictions, pairs: Targets, images: int, count: int
) -> tuple[Tensor, Tensor]:
    """(B, count, 4) boxes for the refiner to learn from, and which of the P pairs each is of.

    Half are the decoder's best, with its mistakes. But it soon knows a few objects by heart, so the
    others are loose boxes of any of them.
    """
    ways, half = len(pairs.valid) // images, count // 2
    scores, boxes = last.logits.detach().view(images, -1), last.boxes.detach().view(images, -1, 4)
    noise = rand_by_image((images, count - half, 6), boxes)
    ranked = (scores.sigmoid() + 0.3 * rand_by_image(scores.shape, scores)).argsort(
        1, descending=True
    )
    ranked = ranked[:, torch.arange(count, device=ranked.device) % ranked.shape[1]]
    starts, way = boxes.take_along_dim(ranked[..., None], 1), ranked // last.boxes.shape[1]

    valid = pairs.valid.view(images, -1)
    order, objects = valid.argsort(dim=1, descending=True, stable=True), valid.sum(1, keepdim=True)
    slots = order.gather(1, (noise[..., 0] * objects).long())
    loose = loosen(
        pairs.boxes.reshape(images, -1, 4).take_along_dim(slots[..., None], 1), noise[..., 1:]
    )
    starts[:, half:] = torch.where(objects[..., None] > 0, loose, starts[:, half:])
    way[:, half:] = torch.where(objects > 0, slots // pairs.valid.shape[1], way[:, half:])
    return clip_boxes(starts), way + ways * torch.arange(images, device=way.device)[:, None]
