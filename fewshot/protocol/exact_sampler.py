"""Seeded, nested sampling of exactly K boxes a class."""

import hashlib
import json
from collections.abc import Sequence
from functools import cached_property

from dape_d2.data.dataset import Dataset, Record, xyxy
from dape_d2.utils.errors import DapeError
from dape_d2.utils.files import hash_values

from .boxes import Box, collect, index_boxes
from .shots import Request, Sampler


class SeededOrder:
    """A seed puts each class's boxes in a fixed order, image by image; the shots are the first K.

    The order comes from hashes of the seed, class name and image id. So it does not depend on K,
    the other classes, the order of the images, the machine or a library's random generator.
    """

    def __init__(self, pool: Dataset) -> None:
        self.pool = pool
        self.candidates = index_boxes(pool, _is_usable)
        self._id_texts = [f"{json.dumps(record['image_id'])}]".encode() for record in pool.records]
        self._orders: dict[tuple[str, int], list[int]] = {}

    def take(self, classes: Sequence[str], shots: int, seed: int) -> Dataset:
        boxes = (box for name in classes for box in self._first(name, shots, seed))
        return collect(self.pool, boxes)

    def take_at_most(self, shots: int, seed: int) -> Dataset:
        """`take` for every class, with all the boxes of one that has fewer."""
        counts = {name: sum(map(len, own.values())) for name, own in self.candidates.items()}
        chosen = (
            self._first(name, min(shots, counts[name]), seed)
            for name in self.pool.classes
            if name in counts
        )
        return collect(self.pool, [box for boxes in chosen for box in boxes])

    def _first(self, name: str, shots: int, seed: int) -> list[Box]:
        def rank(box: Box) -> str:
            return hash_values(seed, name, self.pool.records[box.image]["image_id"], box.annotation)

        chosen = [
            box
            for image in self._order(name, seed)[:shots]
            for box in sorted((Box(image, 0, i) for i in self.candidates[name][image]), key=rank)
        ]
        if len(chosen) < shots:
            raise DapeError(f"Cannot draw {shots} shots: {name!r} has {len(chosen)} usable boxes.")
        return chosen[:shots]

    def _order(self, name: str, seed: int) -> list[int]:
        """The class's images by `hash_values(seed, name, image_id)`, spelt out for speed."""
        if (name, seed) not in self._orders:
            start, ends = f"{json.dumps([seed, name])[:-1]}, ".encode(), self._id_texts
            self._orders[name, seed] = sorted(
                self.candidates[name], key=lambda i: hashlib.sha256(start + ends[i]).digest()
            )
        return self._orders[name, seed]


class ExactSampler(Sampler):
    name = "exact"

    @cached_property
    def _order(self) -> SeededOrder:
        return SeededOrder(self.pool)

    def choose(self, request: Request) -> Dataset:
        return self._order.take(request.classes, request.shots, request.seed)


def _is_usable(annotation: Record, record: Record) -> bool:
    """A plain object with some area inside its image."""
    x0, y0, x1, y1 = xyxy(annotation)
    visible = max(x0, 0) < min(x1, record["width"]) and max(y0, 0) < min(y1, record["height"])
    return visible and not (annotation.get("difficult") or annotation.get("iscrowd"))
