"""Detections and their counts, for spreadsheets."""

import csv
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from ...data.dataset import Record
from ...utils.files import atomic_path
from ...utils.text import csv_text
from .samples import Add, Sample

PLACE = ("file", "page", "frame", "time")


@contextmanager
def detection_writer(classes: Sequence[Record], path: Path) -> Iterator[Add]:
    def add(sample: Sample) -> None:
        for found in sample.entry["detections"]:
            write(*map(sample.entry.get, PLACE), found["name"], found["score"], *found["bbox"])

    with _table(path) as write:
        write(*PLACE, "class", "score", "x", "y", "width", "height")
        yield add


@contextmanager
def count_writer(classes: Sequence[Record], path: Path) -> Iterator[Add]:
    names, fixed = [c["name"] for c in classes], (*PLACE, "total")

    def add(sample: Sample) -> None:
        counts = Counter(found["name"] for found in sample.entry["detections"])
        write(*map(sample.entry.get, PLACE), counts.total(), *(counts[name] for name in names))

    with _table(path) as write:
        write(*fixed, *(f"{name} (class)" if name in fixed else name for name in names))
        yield add


@contextmanager
def _table(path: Path) -> Iterator[Callable[..., None]]:
    with (
        atomic_path(path) as temporary,
        temporary.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        rows = csv.writer(file)
        yield lambda *cells: rows.writerow(csv_text(c) if isinstance(c, str) else c for c in cells)
