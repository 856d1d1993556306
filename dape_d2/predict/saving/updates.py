"""Keeps the saved formats of a `dape predict` folder up to date, and users' corrections safe."""

import json
import logging
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from ...data.dataset import Record
from ...data.formats.locate import fold, is_within
from ...evaluation.predictions import PREDICTIONS_FILE, read_records
from ...utils.errors import DapeError
from ...utils.files import hash_file, hash_values, write_json
from . import output_names, save_formats

# By each output's name: the hashes that it has had as ours, and that of its predictions.json.
LEDGER_FILE = ".saved.json"
STAGING_FOLDER = ".saving.partial"

logger = logging.getLogger(__name__)


def saved_paths(out: Path) -> list[str]:
    """The real paths of what earlier runs have saved, or were saving."""
    return [os.path.join(os.path.realpath(out), n) for n in (*_read_ledger(out), STAGING_FOLDER)]


def protect_inputs(out: Path, formats: Sequence[str], inputs: Iterable[str]) -> None:
    places = {fold(os.path.realpath(out / name)): out / name for name in output_names(formats)}
    for file in inputs if places else ():
        folder, name = os.path.split(file)
        # A link is lost both with itself and with its target.
        ends = (os.path.realpath(file), os.path.join(os.path.realpath(folder), name))
        for place, path in places.items():
            if any(is_within(fold(end), place) for end in ends):
                raise DapeError(f"{path} holds the input {file}. Choose another --out.")


def check_replaceable(out: Path, formats: Sequence[str], overwrite: bool) -> None:
    """Refuse whatever is in the formats' way, unless it is just as a run has left it."""
    ledger = _read_ledger(out)
    for name in output_names(formats):
        if not os.path.lexists(path := out / name):
            continue
        if name not in ledger and path.is_dir():
            if any(path.iterdir()):  # it may be a whole data set
                raise DapeError(f"{path} exists, and is not from --save. Choose another --out.")
        elif not overwrite and _hash_output(path) not in ledger.get(name, {}).get("hashes", ()):
            cause = "has changed since it was saved" if name in ledger else "exists"
            raise DapeError(f"{path} {cause}. Move it away, or pass --overwrite.")


def update_formats(out: Path, formats: Sequence[str], overwrite: bool) -> None:
    """Make them from the folder's predictions.json. Each output appears only when it is whole."""
    ledger, staging = _read_ledger(out), out / STAGING_FOLDER
    shutil.rmtree(staging, ignore_errors=True)
    source = hash_file(out / PREDICTIONS_FILE)
    if formats:
        records = read_records(out / PREDICTIONS_FILE)
        classes = next(records)["classes"]
        try:
            save_formats((r for r in records if "detections" in r), classes, formats, staging)
            check_replaceable(out, formats, overwrite)  # hours may have passed
            for name in output_names(formats):
                own = {"hashes": [_hash_output(staging / name)], "predictions": source}
                # After a kill in between, either the old one or the new one is there.
                both = [*ledger.get(name, {}).get("hashes", ()), *own["hashes"]]
                write_json(out / LEDGER_FILE, ledger | {name: {"hashes": both}})
                if os.path.lexists(out / name):
                    (out / name).replace(staging / f"{name}.old")
                (staging / name).replace(out / name)
                write_json(out / LEDGER_FILE, ledger := ledger | {name: own})
        finally:
            shutil.rmtree(staging, ignore_errors=True)
    for name, state in ledger.items():
        if state.get("predictions") != source and (out / name).exists():
            logger.warning("%s is of earlier predictions. --save renews it.", out / name)


def _read_ledger(out: Path) -> dict[str, Record]:
    """Without one that can be read, every file counts as the user's."""
    try:
        return {
            name: {**state} for name, state in json.loads((out / LEDGER_FILE).read_bytes()).items()
        }
    except (AttributeError, OSError, TypeError, ValueError):
        return {}


def _hash_output(path: Path) -> str:
    """Of all names and contents. A sum needs no sorted list of what may be millions of files."""
    return f"{sum(int(hash_values(*file), 16) for file in _hash_files(str(path), '')):x}"


def _hash_files(path: str, name: str) -> Iterator[tuple[str, str | None]]:
    if os.path.islink(path) or not os.path.isdir(path):
        yield name, hash_file(path) if os.path.isfile(path) else None
        return
    with os.scandir(path) as listing:
        for item in listing:
            # Left by Finder and by Ultralytics when they merely read.
            if item.name not in (".DS_Store", "labels.cache"):
                yield from _hash_files(item.path, f"{name}/{item.name}")
