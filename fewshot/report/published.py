"""The papers' own figures, as rows that are marked as published."""

import csv
from collections.abc import Sequence
from importlib import resources

from .rows import ALL_METRICS, METRICS, Row

# The published benchmark that one of ours stands beside, if it has another name.
COUNTERPARTS = {"voc07": "voc"}
TEXT = ("method", "backbone", "source", "protocol")


def published_rows(measured: Sequence[Row]) -> list[Row]:
    """Those for the benchmarks, splits and K that were measured."""
    cells = dict.fromkeys((row["benchmark"], row["split"], row["shots"]) for row in measured)
    text = resources.files(__package__).joinpath("published.csv").read_text(encoding="utf-8")
    return [
        {"benchmark": benchmark, "split": split, "shots": shots, "published": True, "runs": None}
        | {"published_on": line["benchmark"]}
        | {name: line[name] for name in TEXT}
        | {
            name: {"mean": float(line[name]) if line.get(name) else None, "ci95": None}
            for name in ALL_METRICS
            if name in METRICS or line.get(name)
        }
        for line in csv.DictReader(text.splitlines())
        for benchmark, split, shots in cells
        if line["benchmark"] == COUNTERPARTS.get(benchmark, benchmark)
        and (int(line["split"]), int(line["shots"])) == (split, shots)
    ]
