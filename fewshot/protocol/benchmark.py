"""A benchmark: training images, test images, and divisions of their classes."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from dape_d2.data.dataset import Dataset
from dape_d2.errors import DapeError
from dape_d2.evaluation import Metric


@dataclass(frozen=True)
class ClassSplit:
    base: tuple[str, ...]
    novel: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Benchmark:
    """
    Attributes:
        root: the folder that the file names in shot files are relative to.
        train: the source of both base training and shots.
        preset, num_seeds: what a sweep uses unless told otherwise.
    """

    name: str
    root: Path
    train: Dataset
    test: Dataset
    splits: Mapping[int, ClassSplit]
    metric: Metric
    preset: str = "lite"
    num_seeds: int = 10

    def split(self, number: int) -> ClassSplit:
        if number not in self.splits:
            known = ", ".join(f"split{n}" for n in self.splits)
            raise DapeError(f"{self.name} has no split{number}; choose from {known}.")
        return self.splits[number]


def hold_out(classes: tuple[str, ...], novel: tuple[str, ...]) -> ClassSplit:
    return ClassSplit(tuple(name for name in classes if name not in novel), novel)
