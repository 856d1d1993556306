"""Entries -> one data set, with the classes and image ids of its annotation files."""

import os
from collections.abc import Iterable, Sequence

from ..dataset import Dataset, Record
from ..problems import Problem, find_problems
from ..repairs import repair
from .entries import Entry
from .kinds import ONE_IMAGE_A_FILE

# What only the readers and the inventory need of a record.
PASSING = ("notes", "subset", "other_names")


def assemble(
    entries: Sequence[Entry], everything: Iterable[Entry]
) -> tuple[Dataset, list[Problem]]:
    """`everything` has the other parts too: classes that go by name are numbered alike in all."""
    known = _classes(entries, everything)
    labels = {name: label for label, name in enumerate(known.classes)}
    records, problems = [], []
    for entry, image_id in zip(entries, _image_ids(entries)):
        record = {key: value for key, value in entry.record.items() if key not in PASSING}
        record |= {"file_name": entry.image, "image_id": image_id}
        if (own := entry.dataset.classes) != known.classes:
            record["annotations"] = [
                annotation | {"category_id": labels[own[annotation["category_id"]]]}
                for annotation in record["annotations"]
            ]
        records.append(record)
        problems += _notes(entry.record, entry.image)
    dataset, repaired = repair(Dataset(known.classes, records, known.class_ids))
    return dataset, repaired + problems + find_problems(dataset)


def _notes(record: Record, file: str) -> list[Problem]:
    return [Problem(kind, file, f"{file}: {text}.") for kind, text in record.get("notes", ())]


def _classes(entries: Sequence[Entry], everything: Iterable[Entry]) -> Dataset:
    sources = {id(e.dataset.classes): e.dataset for e in entries if e.source}.values()
    others = {id(e.dataset.classes): e.dataset for e in everything if e.source}.values()
    sources = sources or others
    if not (numbered := [dataset for dataset in sources if dataset.class_ids]):
        names = {name for dataset in others if not dataset.class_ids for name in dataset.classes}
        return Dataset(tuple(sorted(names)), [])
    first = Dataset(numbered[0].classes, [], numbered[0].class_ids)
    return first.including([name for dataset in sources for name in dataset.classes])


def _image_ids(entries: Sequence[Entry]) -> Sequence[int | str]:
    """The files' own, or else names, or else paths: the first of these that tell all apart."""
    paths = [
        os.path.splitext(e.source if e.source and e.kind in ONE_IMAGE_A_FILE else e.image)[0]
        for e in entries
    ]
    ids = [e.record.get("image_id", os.path.basename(path)) for e, path in zip(entries, paths)]
    if len({*ids}) < len(ids):
        common = os.path.commonpath([os.path.dirname(os.path.abspath(path)) for path in paths])
        ids = [os.path.relpath(path, common) for path in paths]
    return ids if len({*ids}) == len(ids) else range(1, len(ids) + 1)
