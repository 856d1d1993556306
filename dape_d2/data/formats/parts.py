"""Divides data into parts that hold each image once, and keeps test images from training."""

import os
import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path

from ...utils.errors import DapeError
from ..dataset import xyxy
from ..problems import Problem
from .assign import Assignment, assign
from .entries import Entry, read_entries
from .inventory import Inventory
from .kinds import FORMATS, ONE_IMAGE_A_FILE, Kind
from .locate import image_key
from .part_names import (
    TEST,
    TRAIN,
    TRAINVAL,
    UNASSIGNED,
    VAL,
    WHOLE,
    is_plain,
    part_named,
)
from .scope import Scope

Parts = dict[str, list[Entry]]
ORDER = (TRAIN, VAL, TRAINVAL, TEST)
OTHER_TASKS = re.compile("^(captions|image_info|labels|panoptic|person_keypoints|stuff)_")


@dataclass(frozen=True)
class Division:
    """
    Attributes:
        shown: every part that the data hints at, also one without labels or images.
        problems: those of the layout and of unused files, not of single annotations.
        unclear: why it cannot be told which images are for testing.
    """

    parts: Parts
    shown: set[str]
    problems: list[Problem]
    unclear: list[str]


def divide(scope: Scope, training: bool = True) -> Division:
    """Without `training`, a COCO file that is plainly for training stays unread: it is large.

    The train part is then empty.
    """
    inventory = scope.inventory
    superseded = _superseded(inventory)
    unread = [] if training else _only_for_training(inventory, superseded)
    found = assign(scope, read_entries(scope, {*superseded, *unread}))
    parts = _claim(scope, found.entries)
    if scope.chosen:
        parts = {WHOLE: parts.get("", [])}
    elif unread:
        parts[TRAIN] = []
    else:
        _place_the_rest(parts, found)
    _hold_out(scope, parts, found)
    _doubt(scope, parts, found)
    entries = [entry for members in parts.values() for entry in members]
    inventory.use(file for entry in entries for file in (entry.source, entry.image) if file)
    if unread:
        inventory.ignore([*unread, *inventory.of(Kind.IMAGE)])
    if not any(entry.kind is Kind.YOLO for entry in entries):
        inventory.ignore(inventory.of(Kind.NAMES))
    for part in sorted(found.declared.keys() - {*parts, ""}) if WHOLE not in parts else ():
        file = min(found.declared[part])
        found.problems.append(Problem("missing_part", file, f"{file}: {part} has no images."))
    names = sorted(parts, key=lambda name: ORDER.index(name) if name in ORDER else len(ORDER))
    shown = found.shown - {""} | {*parts}
    problems, unclear = scope.problems(found.problems), [*map(scope.as_given, found.unclear)]
    for entry in {*entries}:
        entry.image = scope.as_given(entry.image)
    return Division({name: parts[name] for name in names}, shown, problems, unclear)


def _superseded(inventory: Inventory) -> list[str]:
    """Files such as all.json or captions_val.json, beside those that give each part its boxes."""
    files = inventory.of(*(kind for kind in FORMATS if kind not in ONE_IMAGE_A_FILE))
    parts = {file: inventory.part_at(os.path.splitext(file)[0]) for file in files}
    divided = {TRAIN, TRAINVAL} & {*parts.values()} and {VAL, TEST} & {*parts.values()}
    found = []
    for file in files:
        folder, name = os.path.split(file)
        boxes = os.path.join(folder, OTHER_TASKS.sub("instances_", name))
        if boxes != file and boxes in parts:
            inventory.explain(file, f"{boxes} is read in its place")
        elif divided and not parts[file]:
            inventory.explain(file, "it is of no part, and the parts have files of their own")
        else:
            continue
        found.append(file)
    return found


def _only_for_training(inventory: Inventory, superseded: list[str]) -> list[str]:
    files = [file for file in inventory.of(*FORMATS, Kind.LIST) if file not in superseded]
    if any(inventory.kinds[file] is not Kind.COCO for file in files):
        return []
    parts = {file: inventory.part_at(os.path.splitext(file)[0]) for file in files}
    if None in parts.values() or not {VAL, TEST} & {*parts.values()}:
        return []
    return [file for file in files if parts[file] in (TRAIN, TRAINVAL)]


def _claim(scope: Scope, entries: list[Entry]) -> Parts:
    """Of several files that describe an image, one is read."""
    coverage = Counter(kind for kind, _ in {(e.kind, e.image) for e in entries if e.found})
    present = {entry.kind for entry in entries}
    kinds = sorted((kind for kind in FORMATS if kind in present), key=lambda kind: -coverage[kind])
    ranks = {entry: _rank(scope, entry, [*kinds, Kind.IMAGE]) for entry in entries}
    owners: dict[tuple[str | None, str], Entry] = {}
    members: dict[str, set[Entry]] = defaultdict(set)
    for entry in sorted(entries, key=lambda entry: (not entry.parts, ranks[entry])):
        if not entry.found and entry.kind is not kinds[0]:
            scope.inventory.explain(entry.source or "", "its images are not there")
            continue
        key = image_key(entry.image)
        for part in list[str | None](entry.parts) or [None]:
            owner = owners.get((part, entry.image))
            # A conversion to another format copies the images too.
            if not owner and (like := owners.get((part, key))) and like.kind is not entry.kind:
                owner = like if entry.source else None
            if owner and owner.source != entry.source:
                if ranks[owner] == ranks[entry] and owner.parts == entry.parts:
                    _refuse_rivals(scope, owner, entry)
                scope.inventory.explain(entry.source or "", f"{owner.source} is read in its place")
                scope.inventory.explain(entry.image, f"{owner.image} is read in its place")
                continue
            members[UNASSIGNED if part is None else part].add(entry)
            for name in (entry.image, key):
                owners.setdefault((part, name), entry)
                owners.setdefault((None, name), entry)
    parts = {name: [entry for entry in entries if entry in own] for name, own in members.items()}
    # Files in one folder, with names that say nothing, may well be a training and a test set.
    siblings: dict[tuple[Kind, str], Entry] = {}
    for entry in parts.get(UNASSIGNED, []) if len(parts) == 1 else ():
        if entry.source and entry.kind not in ONE_IMAGE_A_FILE:
            first = siblings.setdefault((entry.kind, os.path.dirname(entry.source)), entry)
            if first.source != entry.source:
                _refuse_rivals(scope, first, entry)
    return parts


def _rank(scope: Scope, entry: Entry, kinds: list[Kind]) -> tuple[int, bool, bool]:
    """Lower for the format with most images, for plain names, and for a file named as its image."""
    if entry.source is None or entry.kind not in ONE_IMAGE_A_FILE:
        stem = Path(entry.source or "").stem
        return kinds.index(entry.kind), not (is_plain(stem) and part_named(stem)), False
    folder, name = os.path.split(os.path.splitext(entry.source)[0])
    usual = folder == os.path.dirname(entry.image) or all(
        map(is_plain, scope.inventory.steps(folder))
    )
    return kinds.index(entry.kind), not usual, image_key(name) != image_key(entry.image)


def _refuse_rivals(scope: Scope, one: Entry, other: Entry) -> None:
    names = ["/".join(scope.inventory.steps(entry.source or "")) for entry in (one, other)]
    if one.kind not in ONE_IMAGE_A_FILE:
        raise DapeError(
            f"{scope.path} holds several {one.kind} files: {', '.join(names)}. Name one."
        )
    objects = [
        sorted((e.dataset.classes[a["category_id"]], xyxy(a)) for a in e.record["annotations"])
        for e in (one, other)
    ]
    if objects[0] != objects[1]:
        raise DapeError(
            f"{scope.path}: {' and '.join(names)} describe {one.image} differently. "
            "Remove one, or name the folder of the right one."
        )


def _place_the_rest(parts: Parts, found: Assignment) -> None:
    """Decide on the images that no part claims."""
    rest = parts.pop(UNASSIGNED, [])
    if not parts:
        parts[WHOLE] = rest
    elif not rest and len(parts) == 1 and (name := next(iter(parts))) not in ORDER:
        parts[WHOLE] = parts.pop(name)  # such as CVAT's "default"
        found.shown.discard(name)
    elif rest:
        labelled = [entry for entry in rest if entry.source]
        if {VAL, TEST} & {*parts} and not {TRAIN, TRAINVAL} & {*parts, *found.declared}:
            parts[TRAIN] = rest
        elif labelled:
            parts[UNASSIGNED] = rest
            found.problems.extend(
                Problem("unassigned_image", e.image, f"{e.image} is in no part, and is left out.")
                for e in labelled
            )
            if not ({VAL, TEST} & {*parts} or found.declared):
                found.unclear.append(
                    f"some are in {next(iter(parts))}, but {labelled[0].source} is in no part"
                )


def _hold_out(scope: Scope, parts: Parts, found: Assignment) -> None:
    """An image that is listed for training and for testing is for testing."""
    if TRAIN not in parts and TEST not in parts and {TRAINVAL, VAL} <= {*parts}:
        held = {entry.image for entry in parts[VAL]}
        if rest := [entry for entry in parts[TRAINVAL] if entry.image not in held]:
            parts[TRAIN] = rest
    for training, testing in ((TRAIN, TEST), (TRAINVAL, TEST), (TRAIN, VAL)):
        held = {entry.image for entry in parts.get(testing, []) if entry.found}
        if not (both := [e.image for e in parts.get(training, []) if e.image in held]):
            continue
        if len(lists := sorted(found.declared.get(testing, ()))) > 1 and not scope.yaml:
            found.unclear.append(f"{lists[0]} and {lists[1]} divide them differently")
        # Ultralytics needs a val part, so data without one names its training images again.
        same = len(both) == len(parts[training])
        if not same:
            parts[training] = [entry for entry in parts[training] if entry.image not in held]
        elif len(held) > len(both):
            found.unclear.append(f"every image of {training} is in {testing} too")
        outcome = "" if same else f" It is left out of {training}."
        found.problems.extend(
            Problem("repeated_image", file, f"{file} is in {training} and {testing}.{outcome}")
            for file in both
        )


def _doubt(scope: Scope, parts: Parts, found: Assignment) -> None:
    """Files that divide the images in a way that could not be followed."""
    if {VAL, TEST} & {*parts} or scope.chosen:
        return
    for part, file in found.unmatched.items():
        if part in (VAL, TEST) and not found.declared:
            found.unclear.append(f"{file} names none of them")
    others = {part_named(Path(file).stem): file for file in scope.inventory.of(Kind.OTHER)}
    if WHOLE in parts and TRAIN in others and (held := others.get(TEST) or others.get(VAL)):
        found.unclear.append(f"{held} seems to say, but {scope.inventory.reason(held)}")
    keys = {image_key(entry.image) for entry in parts.get(WHOLE, ())}
    if keys and found.shown & {VAL, TEST} and TRAIN in found.shown:
        images = (file for file in scope.inventory.of(Kind.IMAGE) if image_key(file) in keys)
        copies = {scope.inventory.part_at(os.path.dirname(file)): file for file in images}
        if TRAIN in copies and (held := copies.get(TEST) or copies.get(VAL)):
            found.unclear.append(f"{held} is named like a labelled image, but has no labels")
