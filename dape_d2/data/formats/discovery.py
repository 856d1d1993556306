"""A user's annotations, in whichever format and layout they come."""

import logging
import os
from pathlib import Path
from typing import Literal

from ...utils.errors import DapeError
from ...utils.files import hash_file
from ..dataset import Dataset
from ..problems import log_problems
from .assemble import assemble
from .entries import Entry
from .part_names import (
    PART_WORDS,
    TEST,
    TRAIN,
    TRAINVAL,
    UNASSIGNED,
    VAL,
    WHOLE,
    is_plain,
    part_named,
)
from .parts import Division, divide
from .scope import survey

Purpose = Literal["train", "test"]
# The parts that serve a purpose, best first. Never the other side of training and testing.
SERVING = {"train": (TRAIN, TRAINVAL), "test": (TEST, VAL)}

logger = logging.getLogger(__name__)


def read_data(
    path: str | Path,
    images: str | Path | None = None,
    part: str | None = None,
    *,
    purpose: Purpose | None = None,
) -> Dataset:
    """Read annotations in any of the formats. What is wrong with them is logged.

    Args:
        images: the images' folder, if that is not in a usual place.
        part: such as "train", "val" or "test". Data without it is refused.
        purpose: chooses the part if none is named. "train" takes train or else trainval, "test"
            takes test or else val, and both take all of data that is not divided.
    """
    path = Path(path)
    scope = survey(path, Path(images) if images else None)
    testing = (PART_WORDS.get(part.lower()) if part else purpose) in (TEST, VAL)
    division = divide(scope, training=not testing)
    if division.unclear:
        raise DapeError(f"{path}: {unclear_message(division)}")
    return _assembled(path, division, division.parts[choose(path, division, part, purpose)])


def read_validation(path: str | Path, images: str | Path | None, named: bool) -> Dataset | None:
    """The data's validation part, without training or test images; None if it has no object.

    Args:
        named: whether the user gave it for validation. Then undivided data is taken whole, and
            data without such a part is refused.
    """
    path = Path(path)
    division = divide(survey(path, Path(images) if images else None), training=False)
    if division.unclear:
        raise DapeError(f"{path}: {unclear_message(division)}")
    name = VAL
    if not named:
        division.problems.clear()  # told when the training part was read
    elif WHOLE not in division.parts:
        name = choose(path, division, VAL, None)
    elif _own_part(path.absolute()) == TEST:
        raise DapeError(f"{path} is a test part, which must not choose a model's threshold.")
    else:
        name = WHOLE
    # Ultralytics needs a val part, so data without one names its training images again.
    training = {entry.image for entry in division.parts.get(TRAIN, ())}
    entries = [entry for entry in division.parts.get(name, ()) if entry.image not in training]
    entries = _without_copies(entries, division.parts.get(TEST, []))
    if not any(entry.record["annotations"] for entry in entries):
        return None
    return _assembled(path, division, entries)


def _without_copies(entries: list[Entry], others: list[Entry]) -> list[Entry]:
    """Only files of equal size are read."""
    sizes = {entry: os.path.getsize(entry.image) for entry in (*entries, *others) if entry.found}
    shared = {*map(sizes.get, entries)} & {*map(sizes.get, others)}
    hashes = {entry: hash_file(entry.image) for entry, size in sizes.items() if size in shared}
    taken = {hashes[entry] for entry in others if entry in hashes}
    return [entry for entry in entries if hashes.get(entry) not in taken]


def _assembled(path: Path, division: Division, entries: list[Entry]) -> Dataset:
    dataset, problems = assemble(entries, (e for own in division.parts.values() for e in own))
    log_problems([*division.problems, *problems])
    if not dataset.records:
        hint = f": {problems[0].message} Name their folder with --images." if problems else "."
        raise DapeError(f"{path} has no images{hint}")
    return dataset


def unclear_message(division: Division) -> str:
    return (
        f"It is unclear which images are for testing: {division.unclear[0]}. "
        "Name the file, list or folder to read."
    )


def choose(path: Path, division: Division, part: str | None, purpose: Purpose | None) -> str:
    """The name of the part to read."""
    parts = division.parts
    labelled = [
        name
        for name, entries in parts.items()
        if not (entries and all(entry.record.get("unlabelled") for entry in entries))
    ] or [*parts]
    lacking = sorted(division.shown - {*labelled})
    has = "is not divided into parts" if WHOLE in parts else f"has the parts {', '.join(labelled)}"
    has = has.replace("the parts", "only the part") if len(labelled) == 1 else has
    has += f" (and no labels for {', '.join(lacking)})" if lacking and WHOLE not in parts else ""
    if part:
        name = part if part in parts else PART_WORDS.get(part.lower(), part)
        # The user may have named the part's own folder or list.
        if WHOLE in parts and name == _own_part(path.absolute()):
            return WHOLE
        if name not in labelled:
            raise DapeError(f"{path} has no {part} part: it {has}.")
    elif WHOLE in parts:
        return WHOLE
    else:
        serving = [name for name in SERVING.get(purpose or "", ()) if name in labelled]
        # Test images may come with a file that lists no object at all.
        serving.sort(key=lambda name: not any(e.record["annotations"] for e in parts[name]))
        others = [*labelled, *lacking] if purpose else [n for n in labelled if n != UNASSIGNED]
        if not (name := next(iter(serving or others * (len(others) == 1)), "")):
            raise DapeError(f"{path} {has}. Choose one with --part.")
        # A file or folder that the user named is what they want, whatever it is called.
        if purpose and name != purpose and name != _own_part(path.absolute()):
            logger.warning("%s has no labelled %s part: reading its %s part.", path, purpose, name)
            return name
    logger.info("%s: reading its %s part.", path, name)
    return name


def _own_part(path: Path) -> str | None:
    """That of test.json, images/test or test/labels."""
    above = path.parent.name if is_plain(path.stem) and is_plain(path.parent.name) else ""
    return part_named(path.stem) or part_named(above)
