"""The papers' own figures, as rows that are marked as published."""

import csv
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from importlib import resources

from ..protocol.domains import MEAN, SHOT_FILES
from .rows import ALL_METRICS, METRICS, Row

# The published benchmark that one of ours stands beside, if it has another name.
COUNTERPARTS = {"voc07": "voc"}
TEXT = ("method", "backbone", "source", "protocol")
CD_FSOD_SETS = {"artaxor", "clipart1k", "dior", "deepfish", "neu-det", "uodd"}
# As the benchmark's download names its folder.
CD_FSOD_FOLDERS = {"fish": "deepfish"}
CD_FSOD = {
    "benchmark": "CD-FSOD",
    "source": "FT-FSOD paper (arXiv 2603.28182)",
    "protocol": "CD-FSOD's own shots and whole test sets",
}


def published_rows(measured: Sequence[Row]) -> list[Row]:
    """Those for the benchmarks, splits or data sets, and K that were measured."""
    return [
        *_on_splits([row for row in measured if not row["dataset"]]),
        *_on_cd_fsod([row for row in measured if row["dataset"] not in (None, MEAN)]),
    ]


def _on_splits(measured: Sequence[Row]) -> Iterator[Row]:
    cells = dict.fromkeys((row["benchmark"], row["split"], row["shots"]) for row in measured)
    for line in _read("published.csv"):
        for benchmark, split, shots in cells:
            own = line["benchmark"], int(line["split"]), int(line["shots"])
            if own == (COUNTERPARTS.get(benchmark, benchmark), split, shots):
                yield _row(line) | {"benchmark": benchmark, "split": split, "shots": shots}


def _on_cd_fsod(measured: Sequence[Row]) -> Iterator[Row]:
    """Its data sets are known by their folders' names. Its mean needs all six, and no other."""
    columns = defaultdict[tuple[str, int], dict[str, str]](dict)
    for row in measured:
        name = CD_FSOD_FOLDERS.get(row["dataset"].lower(), row["dataset"].lower())
        if name in CD_FSOD_SETS and (row["part"], row["sampler"]) == ("test", SHOT_FILES):
            columns[row["benchmark"], row["shots"]][row["dataset"]] = name
    for (benchmark, shots), names in columns.items():
        folders = {row["dataset"] for row in measured if row["benchmark"] == benchmark}
        if folders == {*names} and sorted(names.values()) == sorted(CD_FSOD_SETS):
            names[MEAN] = MEAN
        place = {"benchmark": benchmark, "split": 1, "shots": shots, "part": "test"}
        for line in _read("published_cdfsod.csv"):
            for folder, name in names.items() if int(line["shots"]) == shots else ():
                row = _row(line | CD_FSOD | {"nAP": line[name]})
                yield row | place | {"dataset": folder, "sampler": SHOT_FILES}


def _read(name: str) -> Iterator[dict[str, str]]:
    text = resources.files(__package__).joinpath(name).read_text(encoding="utf-8")
    return csv.DictReader(text.splitlines())


def _row(line: Mapping[str, str]) -> Row:
    scores = {
        name: {"mean": float(line[name]) if line.get(name) else None, "ci95": None}
        for name in ALL_METRICS
        if name in METRICS or line.get(name)
    }
    marks = {"published": True, "runs": None, "published_on": line["benchmark"]}
    return marks | {name: line[name] for name in TEXT} | scores
