"""Puts each entry into the parts that the data gives it.

The first of these to mention an image counts: a YAML, lists, the annotation's own subset, the
path of the annotation file, the folder of the image.
"""

import os
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from ..dataset import Dataset, read_lines
from ..problems import Problem
from .entries import Entry
from .kinds import ONE_IMAGE_A_FILE, Kind, names_an_image
from .lists import ImageList, find_lists, spellings
from .locate import (
    IMAGE_FOLDERS,
    fold,
    folders_of,
    image_key,
    is_within,
    shared,
    steps_below,
    twins,
)
from .part_names import PART_WORDS, TEST, TRAIN, VAL, conflict, is_plain, part_named, part_of
from .scope import Scope
from .shapes import new_record


@dataclass
class Assignment:
    """
    Attributes:
        declared: the parts that a YAML or lists give, with the files that do.
        shown: every part that the data hints at, also one without labels or images.
        unmatched: for a part, its list that names none of the images.
        unclear: why it cannot be told which images are for testing.
    """

    entries: list[Entry]
    declared: dict[str, set[str]] = field(default_factory=dict)
    shown: set[str] = field(default_factory=set)
    problems: list[Problem] = field(default_factory=list)
    unmatched: dict[str, str] = field(default_factory=dict)
    unclear: list[str] = field(default_factory=list)


def assign(scope: Scope, labelled: list[Entry]) -> Assignment:
    inventory, described = scope.inventory, {entry.image for entry in labelled}
    bare = [
        Entry(
            None, Kind.IMAGE, Dataset((), []), new_record(file) | {"unlabelled": True}, file, True
        )
        for file in ([] if scope.images else inventory.of(Kind.IMAGE))
        if file not in described
    ]
    result = Assignment([*labelled, *bare])
    order = _follow_lists(scope, result, _lists(scope, result))
    part_at = cache(inventory.part_at)
    result.shown |= {*result.declared, *filter(None, (part_at(_home(e)) for e in result.entries))}

    # In YOLO, an image among labelled ones belongs to the data even without a label file.
    homes = {_home(entry) for entry in labelled if entry.kind is Kind.YOLO and entry.found}
    for entry in bare if homes else ():
        entry.record["background"] = True  # as YOLO's tools score it
    divided = any(map(part_at, homes))
    result.entries = labelled + [
        entry
        for entry in bare
        if entry.parts or _home(entry) in homes or (divided and part_at(_home(entry)))
    ]
    if scope.chosen:
        result.entries = [entry for entry in result.entries if entry.parts]
    _follow_paths(scope, result)
    result.entries.sort(key=lambda entry: order.get(entry, len(order)))
    return result


def _home(entry: Entry) -> str:
    return os.path.dirname(entry.image)


def _lists(scope: Scope, result: Assignment) -> list[ImageList]:
    """The lists to follow. A YAML's folders are followed on the way."""
    if scope.chosen:
        return [ImageList(scope.chosen, "", read_lines(Path(scope.chosen)))]
    if not (yaml := scope.yaml):
        return find_lists(scope.inventory)
    lists, file = [], str(yaml.file)
    for part, entry in yaml.missing.items():
        result.shown.add(part)
        result.problems.append(Problem("missing_part", file, f"{file}: there is no {entry}."))
    for part, places in yaml.parts.items():
        result.declared[part] = {file}
        for place in places:
            if names_an_image(place.name):
                lists.append(ImageList(file, part, [str(place)]))
            elif place.is_file():
                lists.append(ImageList(os.path.abspath(place), part, read_lines(place)))
            else:
                _follow_folder(result.entries, place, part)
    others = [found for found in find_lists(scope.inventory) if found.part not in yaml.parts]
    taken = {found.file for found in lists}
    return lists + [x for x in others if x.file not in taken and x.part in PART_WORDS]


def _follow_folder(entries: list[Entry], place: Path, part: str) -> None:
    folder = os.path.abspath(place)
    labels = [*map(os.path.abspath, twins(place, IMAGE_FOLDERS, ["labels"])), folder]
    for e in entries:
        by_label = e.source and any(is_within(e.source, home) for home in labels)
        # Ultralytics would train on a test/ within the training folder.
        inner = part_of(filter(is_plain, steps_below(_home(e), folder)))
        held = part == TRAIN and inner in (VAL, TEST)
        if (by_label or is_within(e.image, folder)) and not held:
            e.parts += [part] * (part not in e.parts)


def _follow_lists(scope: Scope, result: Assignment, lists: list[ImageList]) -> dict[Entry, int]:
    """Gives each listed entry its place in the lists."""
    named, order = defaultdict(list), dict[Entry, int]()
    for entry in result.entries if lists else ():
        keys = {image_key(entry.image)}
        if entry.source and entry.kind in ONE_IMAGE_A_FILE:
            keys.add(image_key(os.path.splitext(entry.source)[0]))
        for key in keys:
            named[key, ""].append(entry)
            named[key, fold(os.path.basename(_home(entry)))].append(entry)

    def candidates(name: str) -> list[Entry]:
        key, folder = image_key(name), fold("".join(folders_of(name)[-1:]))
        return named.get((key, folder)) or named.get((key, ""), [])

    for file, part, lines in lists:
        unknown = []
        for line in dict.fromkeys(line for line in lines if not line.startswith("#")):
            found = (_best(candidates(n), n, file, part) for n in spellings(line))
            if not (entries := next(filter(None, found), [])):
                unknown.append(line)
            elif len({(e.kind, e.image) for e in entries}) > len({e.kind for e in entries}):
                one, other, *_ = sorted({entry.image for entry in entries})
                result.unclear.append(f"{line} in {file} could be {one} or {other}")
            for entry in entries:
                order.setdefault(entry, len(order))
                entry.parts += [part] * (part not in entry.parts)
        if lines and len(unknown) == len({*lines}) and not scope.chosen:
            scope.inventory.explain(file, "it names none of the images")
            if is_plain(Path(file).stem) and part in PART_WORDS:
                result.shown.add(part)
                result.unmatched[part] = file
            continue
        scope.inventory.use([file])
        result.declared.setdefault(part, set()).add(file)
        result.problems += [
            Problem("missing_image", None, f"{file} lists {line}, which has no image or label.")
            for line in unknown
            if line not in ("filename", "image") or not file.lower().endswith("sv")
        ]
    return order


def _best(entries: list[Entry], name: str, file: str, part: str) -> list[Entry]:
    """Of entries that share a name, those whose folders are most like a line's and its list's."""
    stated = folders_of(name)[::-1]
    if len(entries) < 2 and not stated:
        return entries
    scores, stated_part = {}, part_of(stated[:2])
    for entry in entries:
        paths = [path.split(os.sep)[:-1] for path in (entry.image, entry.source or entry.image)]
        own = part_of(paths[0][-2:])
        if not conflict(stated_part, own):
            scores[entry] = (
                max(shared(stated, reversed(steps)) for steps in paths),
                entry.source is not None,
                max(shared(file.split(os.sep), steps) for steps in paths),
                own == part,
            )
    best = max(scores.values(), default=None)
    images = {entry.image for entry in scores if scores[entry] == best}
    return [entry for entry in scores if entry.image in images]


def _origin(entry: Entry) -> str:
    """The path that tells an annotation's part: its folder, or a file of many images itself."""
    if entry.source is None:
        return _home(entry)
    return (os.path.dirname if entry.kind in ONE_IMAGE_A_FILE else _without_suffix)(entry.source)


def _without_suffix(file: str) -> str:
    return os.path.splitext(file)[0]


def _parts_below(paths: Iterable[str]) -> dict[str, str | None]:
    """What all paths have in common divides nothing, whatever it is called."""
    paths = {*paths}
    common = os.path.commonpath([*paths]) if paths else ""
    return {path: part_of(steps_below(path, common)) for path in paths}


def _follow_paths(scope: Scope, result: Assignment) -> None:
    origins = {entry: _origin(entry) for entry in result.entries}
    by_origin = _parts_below(origin for entry, origin in origins.items() if entry.source)
    by_image = _parts_below(map(_home, result.entries))
    if len(by_origin) == 1 and not any(e.kind in ONE_IMAGE_A_FILE for e in result.entries):
        # A lone train.json is what it says: COCO's own takes images from val2014.
        name = os.path.basename(only := next(iter(by_origin)))
        by_origin[only] = part_named(name) if is_plain(name) else None
    subsets = {entry.record.get("subset") for entry in result.entries} - {None, ""}
    for entry, origin in origins.items():
        subset = entry.record.pop("subset", None) or ""
        own = part_named(subset) or (subset if len(subsets) > 1 else None)
        part = own or by_origin.get(origin) or by_image[_home(entry)]
        # What a list of that part leaves out is not in it.
        if part and not entry.parts and part not in result.declared:
            entry.parts.append(part)
    if not any(entry.parts for entry in result.entries) and not result.declared:
        part_at = cache(scope.inventory.part_at)
        parts = {part_at(origin) or part_at(_home(entry)) for entry, origin in origins.items()}
        if len(parts) == 1 and (part := parts.pop()):
            for entry in result.entries:
                entry.parts.append(part)
