"""Cross-domain benchmarks: a data set, or a folder of them, whose classes are all novel."""

import logging
import os
import re
from dataclasses import replace
from pathlib import Path

from dape_d2.data.dataset import Dataset
from dape_d2.data.formats import read_data
from dape_d2.data.formats.part_names import PART_WORDS, TEST, VAL
from dape_d2.evaluation import coco_average_precision
from dape_d2.evaluation.scoring import labelled
from dape_d2.utils.errors import DapeError

from .benchmark import Benchmark, ClassSplit, Part
from .custom import also_in

# What a table calls the mean over the data sets.
MEAN = "mean"
# What a record calls the sampler of shots that came from such files.
SHOT_FILES = "K_shot.json"
SHOT_FILE = re.compile(r"([1-9]\d*)_shot\.json")

logger = logging.getLogger(__name__)


def load_domains(folder: Path, part: str = TEST) -> list[Benchmark]:
    """One benchmark a data set. Each has CD-FSOD's layout, or any other that shows its parts."""
    if (part := PART_WORDS.get(part.lower(), part)) not in (VAL, TEST):
        raise DapeError(f"A benchmark scores the part val or test, not {part}.")
    folder = Path(os.path.abspath(folder))
    if not (homes := [folder] if _is_data_set(folder) else _subfolders(folder)):
        raise DapeError(f"{folder} is neither a data set with parts nor a folder of them.")
    if clash := [home for home in homes if home.name == MEAN]:
        raise DapeError(f"Tables would take {clash[0]} for the mean of the data sets. Rename it.")
    return [_load(folder.name, home, part) for home in homes]


def _subfolders(folder: Path) -> list[Path]:
    children = (child for child in folder.iterdir() if child.is_dir())
    return sorted(child for child in children if not child.name.startswith((".", "__")))


def _is_data_set(folder: Path) -> bool:
    names = {child.name.lower() for child in folder.iterdir()}
    return bool(names & {*PART_WORDS, "annotations", "images", "labels", "data.yaml"})


def _load(name: str, home: Path, part: str) -> Benchmark:
    def read(wanted: str) -> Dataset:
        # Named, these are read without a word on their siblings.
        if (file := home / "annotations" / f"{wanted}.json").is_file() and (home / wanted).is_dir():
            return read_data(file, home / wanted)
        return read_data(home, part=wanted)

    train, test = read("train"), labelled(read(part))
    if copies := {*also_in(test, train)}:
        logger.warning(
            "%s: %d training images are in %s too, and give no shot.", home, len(copies), part
        )
        kept = [r for r in train.records if os.path.realpath(r["file_name"]) not in copies]
        train = replace(train, records=kept)
    if not any(train.counts().values()) or not any(test.counts().values()):
        raise DapeError(f"{home} needs objects in its train and its {part} part.")
    files = (SHOT_FILE.fullmatch(file.name) for file in home.glob("annotations/*"))
    return Benchmark(
        name=name,
        dataset=home.name,
        part=part,
        root=home,
        train_part=Part(lambda: train),
        test_part=Part(lambda: test),
        splits={1: ClassSplit((), train.classes)},
        metric=coco_average_precision,
        shot_files={int(found[1]): home / "annotations" / found[0] for found in files if found},
        num_seeds=1,
    )
