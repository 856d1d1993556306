"""Shot files, and the interface of their sources."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from dape_d2.data.dataset import Dataset, Record
from dape_d2.data.formats.coco import FORMAT_VERSION, to_coco
from dape_d2.utils.errors import DapeError
from dape_d2.utils.files import holds_other_json, write_json

from .benchmark import Benchmark


class Request(NamedTuple):
    """K shots of `classes`, which belong to the benchmark's class split of that number."""

    split: int
    classes: Sequence[str]
    shots: int
    seed: int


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


def _count(records: Iterable[Record]) -> int:
    return sum(len(record["annotations"]) for record in records)


def record_per_box(shots: Dataset) -> Dataset:
    """TFA's loading: each box has its own copy of the image, where all else is background."""
    records = [r | {"annotations": [a]} for r in shots.records for a in r["annotations"]]
    return Dataset(shots.classes, records)


def write_shots(content: dict[str, Any], path: Path) -> None:
    """Write a shot file, but never over a file with other content."""
    if holds_other_json(path, content):
        raise DapeError(
            f"{path} exists and holds something else. Remove it or choose another name."
        )
    write_json(path, content)
