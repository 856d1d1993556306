"""Training must never have seen a novel class or a test image."""

import re
from collections.abc import Sequence
from pathlib import Path

from dape_d2.data.dataset import Dataset
from dape_d2.utils.errors import DapeError
from dape_d2.utils.files import hash_files, image_marks
from dape_d2.weights import read_weights

from ..protocol.benchmark import Benchmark

# VOC's names for the classes that COCO spells otherwise.
SYNONYMS = {"airplane": "aeroplane", "motorcycle": "motorbike", "couch": "sofa", "tv": "tvmonitor"}


def refuse_leaked_classes(source: Path, novel: Sequence[str], num_splits: int) -> None:
    if num_splits > 1 and not read_weights(source).classes:
        raise DapeError(
            f"{source} does not name its classes, and one split's base classes are another's "
            "novel ones. Run only the split that it was trained for."
        )
    if seen := shared_classes(source, novel):
        raise DapeError(f"{source} was trained on the novel classes {seen}.")


def shared_classes(source: Path, classes: Sequence[str]) -> list[str]:
    """Those that the weights were ever trained on, however they are spelt."""
    weights = read_weights(source)
    known = {_plain(name) for name in (*weights.classes, *weights.trained_on)}
    return [name for name in classes if _plain(name) in known]


def refuse_leaked_images(source: Path, benchmark: Benchmark) -> None:
    # The few copies between the parts of a published benchmark belong to its protocol.
    learned = {*read_weights(source).training_images} - {*_marks(benchmark.train)}
    if seen := [file for mark, file in _marks(benchmark.test).items() if mark in learned]:
        raise DapeError(f"{source} was trained on {len(seen)} test images, such as {seen[0]}.")


def _marks(dataset: Dataset) -> dict[int, str]:
    files = [record["file_name"] for record in dataset.records]
    return dict(zip(image_marks(hash_files(files)), files))


def _plain(name: str) -> str:
    letters = re.sub(r"[\s_-]", "", name.casefold())
    return SYNONYMS.get(letters, letters)
