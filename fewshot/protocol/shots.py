"""Shot files, and seeded, nested sampling of exactly K boxes a class."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from dape_d2.data.coco import FORMAT_VERSION, to_coco
from dape_d2.data.dataset import Dataset, Record, xyxy
from dape_d2.errors import DapeError
from dape_d2.files import hash_values, to_json, write_json

from .benchmark import Benchmark

# Class name -> record index -> indices into its annotations.
Index = dict[str, dict[int, list[int]]]


class Request(NamedTuple):
    """K shots of `classes`, which belong to the benchmark's class split of that number."""

    split: int
    classes: Sequence[str]
    shots: int
    seed: int


class Box(NamedTuple):
    """An annotation of the pool. `repeat` counts earlier mentions of its image in a list."""

    image: int
    repeat: int
    annotation: int


class Sampler(ABC):
    """A source of shots. It reads the benchmark's training annotations, and no image.

    Attributes:
        name: what result records say that the shots came from.
    """

    name: str

    def __init__(self, benchmark: Benchmark) -> None:
        self.benchmark = benchmark

    @abstractmethod
    def choose(self, request: Request) -> Dataset:
        """The images, with only their chosen boxes."""

    def default_seeds(self, split: int) -> Sequence[int]:
        return range(self.benchmark.num_seeds)

    def draw(self, request: Request) -> dict[str, Any]:
        """The content of a shot file: COCO JSON with file names relative to the benchmark's root.

        Its `info` counts the objects of the classes that the chosen images show without a label.
        """
        chosen = self.choose(request).select(request.classes)
        content = to_coco(chosen, self.benchmark.root)
        labelled = [record for record in chosen.records if record["file_name"] in self.by_file]
        whole = [self.by_file[record["file_name"]] for record in labelled]
        shown = Dataset(self.pool.classes, whole).select(request.classes).records
        content["info"] = {
            "format_version": FORMAT_VERSION,
            "sampler": self.name,
            "shots": request.shots,
            "seed": request.seed,
            "unlabelled_objects": _count(shown) - _count(labelled),
        }
        return content

    @property
    def pool(self) -> Dataset:
        return self.benchmark.train

    @cached_property
    def by_file(self) -> dict[str, Record]:
        return {record["file_name"]: record for record in self.pool.records}

    def is_candidate(self, annotation: Record, record: Record) -> bool:
        return not annotation.get("iscrowd")

    @cached_property
    def candidates(self) -> Index:
        index: Index = defaultdict(lambda: defaultdict(list))
        for image, record in enumerate(self.pool.records):
            for place, annotation in enumerate(record["annotations"]):
                if self.is_candidate(annotation, record):
                    index[self.pool.classes[annotation["category_id"]]][image].append(place)
        return index

    def collect(self, boxes: Iterable[Box]) -> Dataset:
        """One record for each image with its boxes, and one more for each repeat."""
        by_image = defaultdict(list)
        for image, repeat, place in sorted(boxes):
            by_image[image, repeat].append(self.pool.records[image]["annotations"][place])
        records = [self.pool.records[i] | {"annotations": a} for (i, _), a in by_image.items()]
        return Dataset(self.pool.classes, records)


class ExactSampler(Sampler):
    """A seed puts each class's boxes in a fixed order, image by image; the shots are the first K.

    The order comes from hashes of the seed, class name and image id. So it does not depend on K,
    the other classes, the order of the images, the machine or a library's random generator.
    """

    name = "exact"

    def __init__(self, benchmark: Benchmark) -> None:
        super().__init__(benchmark)
        self._orders: dict[tuple[str, int], list[int]] = {}

    def is_candidate(self, annotation: Record, record: Record) -> bool:
        """A plain object with some area inside its image."""
        x0, y0, x1, y1 = xyxy(annotation)
        visible = max(x0, 0) < min(x1, record["width"]) and max(y0, 0) < min(y1, record["height"])
        return visible and not (annotation.get("difficult") or annotation.get("iscrowd"))

    def choose(self, request: Request) -> Dataset:
        _, classes, shots, seed = request
        return self.collect(box for name in classes for box in self._first(name, shots, seed))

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

    @cached_property
    def _id_texts(self) -> list[bytes]:
        return [f"{json.dumps(record['image_id'])}]".encode() for record in self.pool.records]


def _count(records: Iterable[Record]) -> int:
    return sum(len(record["annotations"]) for record in records)


def record_per_box(shots: Dataset) -> Dataset:
    """TFA's loading: each box has its own copy of the image, where all else is background."""
    records = [r | {"annotations": [a]} for r in shots.records for a in r["annotations"]]
    return Dataset(shots.classes, records)


def write_shots(content: dict[str, Any], path: Path) -> None:
    """Write a shot file, but never over a file with other content."""
    if path.exists() and path.read_bytes() != to_json(content).encode():
        raise DapeError(
            f"{path} exists and holds something else. Remove it or choose another name."
        )
    write_json(path, content)
