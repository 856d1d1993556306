"""Which entry of `predictions.json` is of which image of a data set."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterable

from ..data.dataset import Record
from ..data.formats.locate import fold, tails
from ..utils.files import hash_file

PART = re.compile(r"(?<![a-z])(train|val|test)(?:ing|id|idation|val)?(?![a-z])")

logger = logging.getLogger(__name__)


def match_entries(entries: list[Record], records: list[Record]) -> dict[int, Record]:
    """Each record's entry: by path, by content, and by name only where content cannot be compared.

    Raises:
        ValueError: if entries that seem to be of the records are of other images.
    """
    by_path = {os.path.realpath(entry["file"]): entry for entry in entries}
    matches, hashes = {}, {}
    for index, file in enumerate(record["file_name"] for record in records):
        entry = by_path.get(os.path.realpath(file))
        hashes[index] = hash_ = _hash(file)
        if entry and hash_ in (None, entry.get("sha256", hash_)):
            matches[index] = entry
    if len(matches) == len(records):
        return matches
    in_place = bool(matches)
    # An entry that states no hash is of the file that it names, if that is still there.
    theirs = [entry.get("sha256") or _hash(entry["file"]) for entry in entries]
    by_content = {hash_: entry for hash_, entry in zip(theirs, entries) if hash_}
    for index, file in enumerate(record["file_name"] for record in records):
        if index not in matches and hashes[index] in by_content:
            matches[index] = by_content[hashes[index]]
        elif index not in matches and os.path.realpath(file) in by_path:
            raise ValueError(f"{file} has changed since its predictions were made")
    if in_place:  # nothing has moved, so a like name means nothing
        return matches

    taken = {hashes[index] for index in matches}
    free = [i for i, hash_ in enumerate(theirs) if hash_ not in taken]
    their_tails = _by_tail((i, entries[i]["file"]) for i in free)
    names = {i: os.path.abspath(r["file_name"]) for i, r in enumerate(records) if i not in matches}
    our_tails, by_name = _by_tail(names.items()), {}
    for index, name in names.items():
        if not (tail := next((tail for tail in tails(fold(name)) if tail in their_tails), None)):
            continue
        likest, *others = their_tails[tail]
        file = entries[likest]["file"]
        if (hashes[index] and theirs[likest]) or _in_other_parts(file, name):
            raise ValueError(f"its {file} is another image than {name}")
        if others:
            raise ValueError(f"several of its images could be {name}")
        if len(our_tails[tail]) == 1:
            by_name[index] = entries[likest]
    if by_name:
        logger.warning("%d images cannot be compared, so they are matched by name.", len(by_name))
    return matches | by_name


def _hash(file: str) -> str | None:
    return hash_file(file) if os.path.isfile(file) else None


def _in_other_parts(first: str, second: str) -> bool:
    """Whether the innermost folders in which two paths differ are such as train and test."""
    steps = (re.split(r"[\\/]", fold(path))[::-1] for path in (first, second))
    differing = next(((a, b) for a, b in zip(*steps) if a != b), ("", ""))
    ours, theirs = (set(PART.findall(step)) for step in differing)
    return bool(ours and theirs and ours != theirs)


def _by_tail(files: Iterable[tuple[int, str]]) -> dict[str, list[int]]:
    indices = defaultdict(list)
    for index, file in files:
        for tail in tails(fold(file)):
            indices[tail].append(index)
    return indices
