"""Rows -> tables in the papers' layouts, not yet in any format."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dape_d2.errors import DapeError

from .rows import ALL_METRICS, METRICS, PROTOCOL, Row

# What tells one system from another. The first are always shown, and the others if they differ.
ALWAYS = ("benchmark", "method", "preset", "setting")
IF_DIFFERENT = (
    "backbone",
    "pretrained",
    "sampler",
    "overrides",
    "metric",
    "test_images",
    "test_set",
)
HASHES = ("test_set", "config", "base_checkpoint")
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
    """

    labels: list[str]
    columns: list[tuple[str, str]]
    lines: list[Line]
    notes: list[str] = field(default_factory=list)
    signed: bool = False


# A row's {"mean", "ci95"} by the column that each goes in.
Columns = dict[tuple[str, str], dict[str, float | None]]


def headline(rows: Sequence[Row]) -> str:
    """The score that papers on this benchmark lead with."""
    return "nAP50" if any(row.get("metric", "").startswith("voc") for row in rows) else "nAP"


def by_benchmark(rows: Iterable[Row]) -> list[list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[row["benchmark"]].append(row)
    return list(groups.values())


def build_table(rows: Sequence[Row], layout: str | None = None, metric: str | None = None) -> Table:
    """One benchmark's table: by default VOC's grid, or COCO's columns of metrics."""
    if metric not in (None, *ALL_METRICS):
        raise DapeError(f"There is no metric {metric!r}; choose from {', '.join(ALL_METRICS)}.")
    layout = layout or ("grid" if headline(rows) == "nAP50" else "metrics")
    if layout not in LAYOUTS:
        raise DapeError(f"There is no layout {layout!r}; choose from {', '.join(LAYOUTS)}.")
    table = LAYOUTS[layout](rows, metric or headline(rows))
    table.notes += _notes(rows, table.labels)
    table.signed = any("versus" in row for row in rows)
    return table


def grid(rows: Sequence[Row], metric: str) -> Table:
    """One line a system, and one column of `metric` for each split and K."""

    def column(row: Row) -> tuple[str, str]:
        return f"split {row['split']}", f"{row['shots']}-shot"

    order = [column(row) for row in sorted(rows, key=lambda row: _values(row, CELL))]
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


LAYOUTS = {"grid": grid, "metrics": metrics, "classes": classes}


def systems(rows: Sequence[Row]) -> list[list[Row]]:
    """Rows that differ only in split and K. A split's second base model makes a second system."""
    groups, bases = defaultdict(list), defaultdict[Any, list[Any]](list)
    for row in rows:
        key = _values(row, (*ALWAYS, *IF_DIFFERENT, "config", "source", "protocol"))
        known, base = bases[key, row["split"]], row.get("base_checkpoint")
        known += [base] if base and base not in known else []
        groups[key, known.index(base) if base else 0].append(row)
    return list(groups.values())


def distinguishing(lines: Sequence[Sequence[Row]], shown: Sequence[str]) -> list[str]:
    """`shown`, and the further fields without which two measured lines would look alike."""
    rows = [line[0] for line in lines if not line[0].get("published")]
    fields = [*shown, *(n for n in IF_DIFFERENT if len({_text(row, n) for row in rows}) > 1)]
    for name in ("config", "base_checkpoint"):
        same = [other for other in fields if other != "shots"]  # neither may change with K
        before, after = ({_values(r, f) for r in rows if r[name]} for f in (same, [*same, name]))
        fields += [name] if len(after) > len(before) else []
    return fields


def describe(row: Row, fields: Sequence[str]) -> list[str]:
    return [_text(row, name) for name in fields]


def _by_cell(rows: Sequence[Row]) -> list[list[Row]]:
    return [[row] for row in sorted(rows, key=lambda row: _values(row, CELL))]


def _table(
    lines: Sequence[Sequence[Row]],
    cell: Sequence[str],
    order: Iterable[tuple[str, str]],
    scores: Callable[[Row], Columns],
) -> Table:
    lines = sorted(lines, key=lambda line: bool(line[0].get("published")))
    rows, columns = [row for line in lines for row in line], list(dict.fromkeys(order))
    fields = distinguishing(lines, [*ALWAYS, *cell])
    if (sources := _sources(rows)) and "backbone" not in fields:
        fields.append("backbone")

    rivals = defaultdict(list)
    for row in rows:
        for column, score in scores(row).items():
            if score.get("mean") is not None and not (row.get("published") or "versus" in row):
                rivals[_values(row, PROTOCOL), column].append(round(score["mean"] or 0, 1))

    def to_score(row: Row, column: tuple[str, str], score: dict[str, float | None]) -> Score:
        mean, means = score.get("mean"), rivals[_values(row, PROTOCOL), column]
        best = len(means) > 1 and mean is not None and round(mean, 1) == max(means)
        return Score(mean, score.get("ci95"), row["runs"], len(row.get("failed", ())), best)

    table = Table([*fields, "runs"], columns, [])
    for line in lines:
        found = {c: to_score(row, c, s) for row in line for c, s in scores(row).items()}
        published, labels = bool(line[0].get("published")), describe(line[0], fields)
        runs = f"published [{sources[_source(line[0])]}]" if published else _count_runs(line)
        table.lines.append(Line([*labels, runs], [found.get(c) for c in columns], published))
    return table


def _count_runs(line: Sequence[Row]) -> str:
    counts, failed = sorted({row["runs"] for row in line}), sum(len(r["failed"]) for r in line)
    span = "–".join(map(str, dict.fromkeys([counts[0], counts[-1]])))
    return f"{span} ({failed} failed)" if failed else span


def _source(row: Row) -> str:
    return f"{row['source']}. {row['protocol']}"


def _sources(rows: Iterable[Row]) -> dict[str, int]:
    texts = dict.fromkeys(_source(row) for row in rows if row.get("published"))
    return {text: number for number, text in enumerate(texts, start=1)}


def _notes(rows: Sequence[Row], shown: Sequence[str]) -> list[str]:
    measured = [row for row in rows if not row.get("published")]
    common = [name for name in ("backbone", "sampler", "test_images") if name not in shown]
    facts = (f"{name.replace('_', ' ')} {_text(measured[0], name)}" for name in common)
    notes = [f"Measured with {'; '.join(facts)}."] if common else []
    if "overrides" not in shown and measured[0]["overrides"]:
        notes.append(f"Changed from the preset: {_text(measured[0], 'overrides')}")
    if versus := measured[0].get("versus"):
        reference = " ".join(describe(versus, list(versus))).strip()
        notes.append(f"Paired differences from {reference}, with Student's 95% interval.")
    failures = Counter(failure["error"] for row in measured for failure in row["failed"])
    notes += [f"{count} failed: {error}" for error, count in failures.items()]
    return notes + [f"[{n}] Published in the {text}." for text, n in _sources(rows).items()]


def _text(row: Row, name: str) -> str:
    value = row.get(name)
    if name == "overrides":
        return shlex.join(value or ())
    if name == "benchmark" and row.get("published"):
        return row["published_on"]
    return "" if value is None else str(value)[:8] if name in HASHES else str(value)


def _values(row: Row, names: Sequence[str]) -> tuple[Any, ...]:
    return tuple(row.get(name) for name in names)
