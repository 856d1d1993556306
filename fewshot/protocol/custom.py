"""A user's benchmark, described by a small YAML file."""

import os
from pathlib import Path
from typing import Any

from dape_d2.data.dataset import Dataset, read_yaml
from dape_d2.data.formats import read_data
from dape_d2.data.formats.discovery import Purpose
from dape_d2.evaluation import METRICS
from dape_d2.evaluation.scoring import labelled
from dape_d2.utils.errors import DapeError
from dape_d2.utils.files import hash_file_once

from .benchmark import Benchmark, Part, hold_out

REQUIRED = ("train", "test", "novel")
OPTIONAL = ("images", "train_images", "test_images", "metric")


def load_custom(path: Path) -> Benchmark:
    """Paths in the file are relative to it. Classes without a training box are left out."""
    options, root = _read_options(path), path.resolve().parent

    def read(part: Purpose) -> Dataset:
        images = options.get(f"{part}_images", options.get("images"))
        return read_data(root / options[part], images and root / images, purpose=part)

    train, test = read("train"), labelled(read("test"))
    classes = tuple(name for name, count in train.counts().items() if count)
    if shared := also_in(train, test):
        raise DapeError(f"{path}: {len(shared)} test images, such as {shared[0]}, are trained on.")

    splits = {}
    for number, novel in enumerate(options["novel"], start=1):
        if unknown := [name for name in novel if name not in classes]:
            raise DapeError(f"{path}: no training box is a {unknown[0]!r}, only {list(classes)}.")
        if not {*novel} & {*test.classes}:
            raise DapeError(f"{path}: the test set has none of {novel}, only {list(test.classes)}.")
        splits[number] = hold_out(classes, tuple(dict.fromkeys(novel)))
        if not splits[number].base:
            raise DapeError(f"{path}: every class is novel, which leaves none for base training.")
    return Benchmark(
        name=path.stem,
        root=root,
        train_part=Part(lambda: train),
        test_part=Part(lambda: test.including(classes)),
        splits=splits,
        metric=METRICS[options.get("metric", "coco")],
    )


def also_in(train: Dataset, test: Dataset) -> list[str]:
    """The test images that are training images, or copies of them."""
    trained, tested = (
        {os.path.realpath(record["file_name"]) for record in data.records} for data in (train, test)
    )
    sizes = {file: os.path.getsize(file) for file in trained | tested if os.path.isfile(file)}
    # Only files of a size that occurs on both sides need be read.
    both = {sizes.get(file) for file in trained} & {sizes.get(file) for file in tested}
    hashes = {file: hash_file_once(Path(file)) for file, size in sizes.items() if size in both}
    known = {hashes.get(file, file) for file in trained}
    return sorted(file for file in tested if hashes.get(file, file) in known)


def _read_options(path: Path) -> dict[str, Any]:
    """The checked content, with `novel` as one list of names for each split."""
    options = read_yaml(path)
    if not isinstance(options, dict) or not {*REQUIRED} <= {*options} <= {*REQUIRED, *OPTIONAL}:
        raise DapeError(
            f"{path} needs the keys {', '.join(REQUIRED)}, and may have {', '.join(OPTIONAL)}."
        )
    if odd := [key for key, value in options.items() if key != "novel" and not _is_text(value)]:
        raise DapeError(f"{path}: {odd[0]} must have a single value.")
    if options.get("metric", "coco") not in METRICS:
        raise DapeError(f"{path}: metric must be one of {', '.join(METRICS)}.")
    splits = [options["novel"]] if _is_names(options["novel"]) else options["novel"]
    if not (splits and all(map(_is_names, splits))):
        raise DapeError(f"{path}: novel must be a list of class names, or one such list a split.")
    return options | {"novel": splits}


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and value != ""


def _is_names(value: Any) -> bool:
    return isinstance(value, list) and value != [] and all(map(_is_text, value))
