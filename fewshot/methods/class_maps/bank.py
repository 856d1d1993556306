"""Each class's supports: one vector for each of its first objects."""

import zlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from dape_d2.data.dataset import Dataset, Record
from dape_d2.utils.distributed import rand_by_image

from .space import Means
from .windows import gaussian, inside

EMPTY = -1


def image_key(image_id: object) -> int:
    return zlib.crc32(str(image_id).encode())


def source_keys(image: Record) -> list[int]:
    """The keys of an image, and of those that it was pieced together from."""
    return [image_key(image_id) for image_id in (image.get("image_id"), *image.get("sources", ()))]


def bank_records(dataset: Dataset, room: Mapping[int, int]) -> list[Record]:
    """Records with as many objects of each class as it has `room` for, from many images.

    Copies of objects count only for a class without originals. Each gets a record with the id of
    its "source".
    """
    boxes = (box for record in dataset.records for box in record["annotations"])
    has_originals = {box["category_id"] for box in boxes if "source" not in box}
    objects = []
    for image, record in enumerate(dataset.records):
        earlier: Counter[int] = Counter()
        for annotation in record["annotations"]:
            label = annotation["category_id"]
            spare = annotation.get("iscrowd") or ("source" in annotation and label in has_originals)
            if label in room and not spare:
                rank = (bool(annotation.get("difficult")), earlier[label])
                objects.append((rank, image, annotation))
                earlier[label] += 1
    taken: Counter[int] = Counter()
    kept: dict[tuple[int, object], list[Record]] = {}
    for _, image, annotation in sorted(objects, key=lambda item: item[:2]):
        if taken[annotation["category_id"]] < room[annotation["category_id"]]:
            taken[annotation["category_id"]] += 1
            source = annotation.get("source", dataset.records[image].get("image_id"))
            kept.setdefault((image, source), []).append(annotation)
    return [
        dataset.records[image] | {"image_id": source, "annotations": annotations}
        for (image, source), annotations in sorted(kept.items(), key=lambda item: item[0][0])
    ]


def pool_supports(tokens: Tensor, boxes: Tensor, context_share: float) -> Tensor:
    """(h, w, F) unit tokens and (G, 4) normalised cxcywh boxes -> (G, F).

    A box also holds background, and the backbone mixes a scene into all its tokens. So tokens
    unlike the middle count less, and `context_share` of the surroundings is taken off.
    Surroundings that resemble the object may be unlabelled ones of its class, and are left alone.
    """
    grid, tokens = (tokens.shape[0], tokens.shape[1]), tokens.flatten(0, 1)
    middle, around = gaussian(boxes, grid, 0.22), gaussian(boxes, grid, 1.0) * ~inside(boxes, grid)
    around = context_share * around / around.sum(1, keepdim=True).clamp(min=1e-3)
    likeness = (middle - around) @ tokens @ tokens.T
    likeness = likeness / (middle * likeness).sum(1, keepdim=True).clamp(min=1e-3)
    middle = middle * likeness.clamp(0.05, 1) ** 2
    return (middle / middle.sum(1, keepdim=True) - around * (likeness < 0.5)) @ tokens


class ExemplarBank(nn.Module):
    """
    Attributes:
        supports: (K, size, F).
        sources: (K, size) the `image_key` of each, or `EMPTY`.
        sizes: (K, size, 2) their `log_sizes`, which are saved only `with_sizes`.
    """

    supports: Tensor
    sources: Tensor
    sizes: Tensor

    def __init__(self, num_classes: int, dim: int, size: int, with_sizes: bool = False) -> None:
        super().__init__()
        self.size = size
        self.register_buffer("supports", torch.zeros(num_classes, size, dim))
        self.register_buffer("sources", torch.full((num_classes, size), EMPTY))
        self.register_buffer("sizes", torch.zeros(num_classes, size, 2), with_sizes)

    @property
    def filled(self) -> Tensor:
        """(K,) whether a class has supports."""
        return self.counts > 0

    @property
    def counts(self) -> Tensor:
        return (self.sources != EMPTY).sum(1)

    def clear(self) -> None:
        self.supports.zero_()
        self.sources.fill_(EMPTY)

    @contextmanager
    def without(self, source: int) -> Iterator[None]:
        """For a while, as if one image had given no support."""
        kept, self.sources = self.sources, self.sources.masked_fill(self.sources == source, EMPTY)
        try:
            yield
        finally:
            self.sources = kept

    def add(self, supports: Tensor, sizes: Tensor, classes: Tensor, source: int) -> None:
        """In a full bank, a support takes the place of the oldest."""
        for support, size, label in zip(supports, sizes, classes.tolist()):
            if (slot := int((self.sources[label] != EMPTY).sum())) == self.size:
                slot -= 1
                for rows in (self.supports, self.sources, self.sizes):
                    rows[label] = rows[label].roll(-1, 0)
            self.supports[label, slot], self.sources[label, slot] = support, source
            self.sizes[label, slot] = size

    def means(self) -> Means:
        """Of all supports, as a batch of one."""
        return self._average((self.sources != EMPTY)[None])

    def draw(self, images: Sequence[list[int]], max_shots: int) -> Means:
        """As `means`, for each of B images, without its own objects unless a class has no others.

        Args:
            images: each one's `source_keys`.
            max_shots: if positive, a quarter of the classes have all their supports, and the rest
                1 to this many, with small numbers the likelier.
        """
        present = (self.sources != EMPTY)[None]
        own = [torch.isin(self.sources, self.sources.new_tensor(keys)) for keys in images]
        others = present & ~torch.stack(own)
        chosen = torch.where(others.any(-1, keepdim=True), others, present)
        if max_shots:
            noise = rand_by_image((*chosen.shape[:2], self.size + 1), self.supports)
            exponents = noise[..., -1:] / 0.75
            counts = torch.where(exponents < 1, (max_shots + 1) ** exponents, self.size).floor()
            ranks = (noise[..., :-1] - chosen.to(noise)).argsort(-1).argsort(-1)
            chosen = chosen & (ranks < counts)
        return self._average(chosen)

    def _average(self, chosen: Tensor) -> Means:
        counts = chosen.sum(-1)
        shares = chosen.to(self.supports) / counts.clamp(min=1)[..., None]
        supports, sizes, squares = (
            torch.einsum("bkn,knf->bkf", shares, x)
            for x in (self.supports, self.sizes, self.sizes**2)
        )
        spread = (squares - sizes**2).clamp(min=1e-4).sqrt()
        return Means(supports, counts, torch.cat([sizes, spread], dim=-1))
