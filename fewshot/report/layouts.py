"""Rows -> tables in the papers' layouts, not yet in any format."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from dape_d2.utils.errors import DapeError

from ..protocol.domains import MEAN
from .labels import (
    ALWAYS,
    count_runs,
    describe,
    distinguishing,
    headline,
    notes_on,
    number_sources,
    source_of,
    systems,
    values_of,
)
from .rows import ALL_METRICS, METRICS, PROTOCOL, Row, over_datasets

CELL = ("split", "shots")


class Score(NamedTuple):
    """`runs` is None for a published figure. `best` is among measured rows of one protocol."""

    mean: float | None
    ci95: float | None
    runs: int | None
    failed: int = 0
    best: bool = False


class Line(NamedTuple):
    labels: list[str]
    scores: list[Score | None]
    published: bool


@dataclass
class Table:
    """
    Attributes:
        labels: the headings of the text columns.
        columns: each score column's group, which may be empty, and its own heading.
        signed: whether the scores are differences.
        covered: fields that differ between the columns, and so get no note.
    """

    labels: list[str]
    columns: list[tuple[str, str]]
    lines: list[Line]
    notes: list[str] = field(default_factory=list)
    signed: bool = False
    covered: Sequence[str] = ()


# A row's {"mean", "ci95"} by the column that each goes in.
Columns = dict[tuple[str, str], dict[str, float | None]]


def by_benchmark(rows: Iterable[Row]) -> list[list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[row["benchmark"]].append(row)
    return list(groups.values())


def build_table(rows: Sequence[Row], layout: str | None = None, metric: str | None = None) -> Table:
    """One benchmark's table: by default VOC's grid, COCO's metrics, or a column a data set."""
    if metric not in (None, *ALL_METRICS):
        raise DapeError(f"There is no metric {metric!r}; choose from {', '.join(ALL_METRICS)}.")
    usual = "grid" if headline(rows) == "nAP50" else "metrics"
    layout = layout or ("datasets" if rows[0].get("dataset") else usual)
    if layout not in LAYOUTS:
        raise DapeError(f"There is no layout {layout!r}; choose from {', '.join(LAYOUTS)}.")
    table = LAYOUTS[layout](rows, metric or headline(rows))
    table.notes += notes_on(rows, [*table.labels, *table.covered])
    table.signed = any("versus" in row for row in rows)
    return table


def grid(rows: Sequence[Row], metric: str) -> Table:
    """One line a system, and one column of `metric` for each split and K."""

    def column(row: Row) -> tuple[str, str]:
        return f"split {row['split']}", f"{row['shots']}-shot"

    order = [column(row) for row in sorted(rows, key=lambda row: values_of(row, CELL))]
    table = _table(systems(rows), (), order, lambda row: {column(row): row.get(metric, {})})
    table.notes.append(f"Scores are {metric}.")
    return table


def metrics(rows: Sequence[Row], metric: str) -> Table:
    """One line for each system, split and K, with every metric."""
    order = [("", n) for n in ALL_METRICS if n in METRICS or any(n in row for row in rows)]
    return _table(_by_cell(rows), CELL, order, lambda r: {c: r.get(c[1], {}) for c in order})


def classes(rows: Sequence[Row], metric: str) -> Table:
    """One line for each system, split and K, with each class's AP, AP50 or AP75."""
    if (kind := metric[1:]) not in ("AP", "AP50", "AP75"):
        raise DapeError(f"Classes have no {metric} in a table; choose nAP, nAP50 or nAP75.")

    def scores(row: Row) -> Columns:
        return {("", name): by_kind[kind] for name, by_kind in row["per_class"].items()}

    if any(row.get("published") for row in rows):
        raise DapeError("There are no published figures for each class.")
    table = _table(_by_cell(rows), CELL, [c for row in rows for c in scores(row)], scores)
    table.notes.append(f"Scores are {kind}.")
    return table


def datasets(rows: Sequence[Row], metric: str) -> Table:
    """One line for each system and K, with a column of `metric` a data set, and their mean."""
    if not all(row.get("dataset") for row in rows):
        raise DapeError(f"{rows[0]['benchmark']} is not a folder of data sets.")
    names = sorted({row["dataset"] for row in rows}, key=lambda name: (name == MEAN, name))
    lines = []
    for group in sorted(over_datasets(rows), key=lambda group: group[0]["shots"]):
        sampler = " and ".join(sorted({r["sampler"] for r in group if r["dataset"] != MEAN}))
        shared = {"sampler": sampler, "dataset": None, "test_images": None, "test_set": None}
        lines.append([row | shared | {"column": ("", row["dataset"])} for row in group])
    order = [("", name) for name in names]
    table = _table(
        lines, ("part", "sampler", "shots"), order, lambda r: {r["column"]: r.get(metric, {})}
    )
    table.notes.append(f"Scores are {metric}.")
    table.covered = ["test_images"]
    return table


LAYOUTS = {"grid": grid, "datasets": datasets, "metrics": metrics, "classes": classes}


def _by_cell(rows: Sequence[Row]) -> list[list[Row]]:
    return [[row] for row in sorted(rows, key=lambda row: values_of(row, CELL))]


def _table(
    lines: Sequence[Sequence[Row]],
    cell: Sequence[str],
    order: Iterable[tuple[str, str]],
    scores: Callable[[Row], Columns],
) -> Table:
    lines = sorted(lines, key=lambda line: bool(line[0].get("published")))
    rows, columns = [row for line in lines for row in line], list(dict.fromkeys(order))
    fields = distinguishing(lines, [*ALWAYS, *cell])
    if (sources := number_sources(rows)) and "backbone" not in fields:
        fields.append("backbone")

    rivals = defaultdict(list)
    for row in rows:
        for column, score in scores(row).items():
            if score.get("mean") is not None and not (row.get("published") or "versus" in row):
                rivals[values_of(row, PROTOCOL), column].append(round(score["mean"] or 0, 1))

    def to_score(row: Row, column: tuple[str, str], score: dict[str, float | None]) -> Score:
        mean, means = score.get("mean"), rivals[values_of(row, PROTOCOL), column]
        best = len(means) > 1 and mean is not None and round(mean, 1) == max(means)
        return Score(mean, score.get("ci95"), row["runs"], len(row.get("failed", ())), best)

    table = Table([*fields, "runs"], columns, [])
    for line in lines:
        found = {c: to_score(row, c, s) for row in line for c, s in scores(row).items()}
        published, labels = bool(line[0].get("published")), describe(line[0], fields)
        runs = f"published [{sources[source_of(line[0])]}]" if published else count_runs(line)
        table.lines.append(Line([*labels, runs], [found.get(c) for c in columns], published))
    return table
