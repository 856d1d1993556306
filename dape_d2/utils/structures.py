"""Batched predictions and ground truth, as the models and losses exchange them.

Shapes: B images, N predictions, G object slots, K classes. Boxes are (cx, cy, w, h), normalised
by the unpadded image's size.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from detectron2.structures import Instances
from torch import Tensor

# An assignment holds, for each prediction, the slot of its object or this.
BACKGROUND = -1


def cxcywh_to_xyxy(boxes: Tensor) -> Tensor:
    centres, half_sizes = boxes[..., :2], boxes[..., 2:] / 2
    return torch.cat([centres - half_sizes, centres + half_sizes], dim=-1)


def xyxy_to_cxcywh(boxes: Tensor) -> Tensor:
    first, second = boxes[..., :2], boxes[..., 2:]
    return torch.cat([(first + second) / 2, second - first], dim=-1)


def enlarge(boxes: Tensor, factor: float) -> Tensor:
    """Scale cxcywh boxes about their centres."""
    return torch.cat([boxes[..., :2], factor * boxes[..., 2:]], dim=-1)


class Predictions(NamedTuple):
    """
    Attributes:
        logits: (..., B, N, K); a leading axis holds the layers of a decoder.
        boxes: (..., B, N, 4).
        valid: (B, N), false for predictions to ignore; None if all count.
        features: (..., B, N, C), the vectors that the predictions were read from.
    """

    logits: Tensor
    boxes: Tensor
    valid: Tensor | None = None
    features: Tensor | None = None

    def _index(self, index: Any) -> "Predictions":
        features = None if self.features is None else self.features[index]
        return Predictions(self.logits[index], self.boxes[index], features=features)

    def layer(self, index: int | slice) -> "Predictions":
        return self._index(index)

    def gather(self, indices: Tensor) -> "Predictions":
        """Pick the (B, n) `indices` from a single layer."""
        return self._index((torch.arange(len(indices), device=indices.device)[:, None], indices))

    def split(self, count: int) -> tuple["Predictions", "Predictions"]:
        """Each image's first `count` predictions, and the rest."""
        first, rest = slice(count), slice(count, None)
        return self._index((..., first, slice(None))), self._index((..., rest, slice(None)))


class Targets(NamedTuple):
    """Ground truth padded to G >= 1 slots an image, real objects first.

    Attributes:
        classes: (B, G).
        boxes: (B, G, 4).
        valid: (B, G), true for real objects.
    """

    classes: Tensor
    boxes: Tensor
    valid: Tensor

    @classmethod
    def from_instances(
        cls, instances: Sequence[Instances], like: Tensor, min_slots: int = 1
    ) -> "Targets":
        """Collect `gt_classes` and pixel `gt_boxes` on the device and in the dtype of `like`."""
        counts = torch.tensor([len(image) for image in instances])
        valid = (torch.arange(max(min_slots, int(counts.max()))) < counts[:, None]).to(like.device)
        classes, boxes = torch.zeros_like(valid, dtype=torch.int64), like.new_zeros(*valid.shape, 4)
        classes[valid] = torch.cat([image.gt_classes for image in instances]).to(like.device)
        boxes[valid] = torch.cat([image.gt_boxes.tensor for image in instances]).to(like)
        sizes = like.new_tensor([[*image.image_size[::-1]] * 2 for image in instances])
        return cls(classes, xyxy_to_cxcywh(boxes / sizes[:, None]), valid)
