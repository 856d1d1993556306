"""A benchmark: training images, test images, and divisions of their classes."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from dape_d2.data.dataset import Dataset
from dape_d2.evaluation import Metric
from dape_d2.utils.errors import DapeError


@dataclass(frozen=True)
class ClassSplit:
    base: tuple[str, ...]
    novel: tuple[str, ...]

    def classes(self, setting: str) -> tuple[str, ...]:
        """Those that a model is adapted to, and tested on."""
        settings = {"generalized": self.base + self.novel, "novel": self.novel}
        if setting not in settings:
            raise DapeError(f"There is no setting {setting!r}; choose from {', '.join(settings)}.")
        return settings[setting]


@dataclass(frozen=True)
class Part:
    """A data set that is read on first use, and the files and folders that it needs."""

    read: Callable[[], Dataset]
    annotations: tuple[Path, ...] = ()
    images: tuple[Path, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Benchmark:
    """
    Attributes:
        root: the folder that the file names in shot files are relative to.
        train_part: the source of both base training and shots.
        family: "voc" or "coco" if the published protocol of that name applies.
        image_folder: one that holds all training images and no others, if there is one.
        dataset, part, shot_files: in a cross-domain benchmark, which of its data sets this is, the
            part that is scored, and the files of its shots by K.
        advice: how to get missing data.
        method, preset, num_seeds: what a sweep uses unless told otherwise.
    """

    name: str
    root: Path
    train_part: Part
    test_part: Part
    splits: Mapping[int, ClassSplit]
    metric: Metric
    family: str = ""
    image_folder: Path | None = None
    dataset: str | None = None
    part: str | None = None
    shot_files: Mapping[int, Path] = field(default_factory=dict)
    advice: str = ""
    method: str = "class-maps"
    preset: str = "lite"
    num_seeds: int = 10

    @cached_property
    def train(self) -> Dataset:
        return self.read(self.train_part)

    @cached_property
    def test(self) -> Dataset:
        return self.read(self.test_part)

    def read(self, part: Part) -> Dataset:
        self._require(part.annotations)
        return part.read()

    def require_everything(self) -> None:
        """Refuse at once, naming all that is missing, what would fail halfway through a sweep."""
        parts = (self.train_part, self.test_part)
        self._require(path for part in parts for path in (*part.annotations, *part.images))

    def split(self, number: int) -> ClassSplit:
        if number not in self.splits:
            known = ", ".join(f"split{n}" for n in self.splits)
            raise DapeError(f"{self.name} has no split{number}; choose from {known}.")
        return self.splits[number]

    def _require(self, paths: Iterable[Path]) -> None:
        if missing := [f"  {path}\n" for path in dict.fromkeys(paths) if not path.exists()]:
            raise DapeError(
                f"The benchmark {self.name} needs data that is missing:\n"
                f"{''.join(missing)}{self.advice}".rstrip()
            )


def download_advice(name: str) -> str:
    return f"Run `dape data download {name}`, or set $DETECTRON2_DATASETS to where the data lies."


def hold_out(classes: tuple[str, ...], novel: tuple[str, ...]) -> ClassSplit:
    return ClassSplit(tuple(name for name in classes if name not in novel), novel)
