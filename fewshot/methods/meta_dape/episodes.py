"""Which classes an image is asked for, and with which supports.

Shapes: B images, G object slots, K classes, W ways an episode, F a support's channels.
"""

import torch
from detectron2.utils import comm
from torch import Tensor, nn

from dape_d2.utils.distributed import joint_index, rand_by_image
from dape_d2.utils.structures import Targets

BANK_SIZE = 16
# The chance that a class in the image is asked for. The others teach that a mismatch is background.
PRESENT_SHARE = 0.8


def draw_classes(targets: Targets, num_classes: int, ways: int) -> Tensor:
    """(B, W) distinct classes an image: most of those it shows, then random others."""
    shape = (len(targets.classes), num_classes)
    present = targets.boxes.new_zeros(shape).scatter_add_(
        1, targets.classes, targets.valid.to(targets.boxes)
    )
    wanted = (present > 0) & (rand_by_image(shape, present) < PRESENT_SHARE)
    return (rand_by_image(shape, present) + wanted).topk(min(ways, num_classes)).indices


def limit_targets(targets: Targets, classes: Tensor) -> Targets:
    """Equation 25: keep the objects of the (B, W) classes, labelled by their place among them."""
    asked, places = (targets.classes[..., None] == classes[:, None]).max(-1)
    valid = targets.valid & asked
    order = valid.argsort(dim=1, descending=True, stable=True)
    boxes = targets.boxes.take_along_dim(order[..., None], dim=1)
    return Targets(places.gather(1, order), boxes, valid.gather(1, order))


def group_classes(order: list[int], ways: int) -> list[tuple[list[int], int]]:
    """Test episodes, each with the number of its classes that are new.

    The last one is filled up from the first, so that all are as large as in training.
    """
    ways = min(ways, len(order))
    return [
        ((order + order)[start : start + ways], min(ways, len(order) - start))
        for start in range(0, len(order), ways)
    ]


class SupportBank(nn.Module):
    """The features of each class's latest training objects, and its prototype.

    Drawing supports from here costs no pass of the encoder.

    Attributes:
        latest: (K, BANK_SIZE, F), newest first.
        prototypes: (K, F).
    """

    latest: Tensor
    prototypes: Tensor

    def __init__(self, num_classes: int, dim: int) -> None:
        super().__init__()
        self.register_buffer("latest", torch.zeros(num_classes, BANK_SIZE, dim))
        self.register_buffer("prototypes", torch.zeros(num_classes, dim))

    def draw(self, classes: Tensor, max_shots: int) -> Tensor:
        """(B, W, F): for each class, the mean of 1 to `max_shots` random supports."""
        ranks = rand_by_image((*classes.shape, BANK_SIZE), self.latest).argsort(-1)
        chosen = (ranks <= max_shots * rand_by_image((*classes.shape, 1), self.latest))[..., None]
        return (self.latest[classes] * chosen).sum(-2) / chosen.sum(-2)

    def push(self, features: Tensor, targets: Targets) -> None:
        """Add the objects' (B, G, F) features, from every process in the joint batch's order."""
        images = [joint_index(image) for image in targets.valid.nonzero()[:, 0].tolist()]
        own = (images, targets.classes[targets.valid].tolist(), features[targets.valid].cpu())
        objects = (item for part in comm.all_gather(own) for item in zip(*part))
        for _, label, feature in sorted(objects, key=lambda item: item[0]):
            self.latest[label] = torch.cat([feature[None].to(self.latest), self.latest[label, :-1]])
        self.prototypes.copy_(self.latest.mean(1))

    def fill(self, label: int, features: Tensor) -> None:
        """Make (n, F) features a class's supports, and their mean its prototype."""
        self.latest[label] = features[torch.arange(BANK_SIZE) % len(features)]
        self.prototypes[label] = features.mean(0)
