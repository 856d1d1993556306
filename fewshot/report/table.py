"""Result records -> rows of means and intervals -> Markdown."""

import math
import shlex
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from dape_d2.files import write_json, write_text
from dape_d2.markdown import markdown_table

from .record import METRICS, Result

Row = dict[str, Any]
LABELS = ("benchmark", "method", "preset", "setting", "split", "shots", "runs")


def mean_and_interval(values: Sequence[float | None]) -> dict[str, float | None]:
    """TFA's 95% interval: 1.96 population standard deviations over the root of n."""
    known = [value for value in values if value is not None]
    if not known:
        return {"mean": None, "ci95": None}
    ci95 = 1.96 * statistics.pstdev(known) / math.sqrt(len(known))
    return {"mean": statistics.fmean(known), "ci95": ci95}


def aggregate(results: Iterable[Result]) -> list[Row]:
    """One row for each set of results that differ in nothing but the seed."""
    groups = defaultdict(list)
    for result in results:
        groups[result.conditions, result.base_checkpoint].append(result)
    return [
        asdict(conditions)
        | {"base_checkpoint": base, "runs": len(runs), "seeds": [run.seed for run in runs]}
        | {name: mean_and_interval([run.metrics[name] for run in runs]) for name in METRICS}
        for (conditions, base), runs in groups.items()
    ]


def to_markdown(rows: Sequence[Row]) -> str:
    cells = [
        [str(row[label]) for label in LABELS]
        + [_format_score(row[name], row["runs"]) for name in METRICS]
        for row in rows
    ]
    table = markdown_table([*LABELS, *METRICS], cells)
    changes = dict.fromkeys(shlex.join(row["overrides"]) for row in rows if row["overrides"])
    return table + "".join(f"\nChanged from the preset:\n\n    {text}\n" for text in changes)


def _format_score(score: dict[str, float | None], runs: int) -> str:
    if score["mean"] is None:
        return "–"
    return f"{score['mean']:.1f}" + (f" ± {score['ci95']:.1f}" if runs > 1 else "")


def save_table(rows: Sequence[Row], name: Path) -> None:
    write_text(name.with_suffix(".md"), to_markdown(rows))
    write_json(name.with_suffix(".json"), rows)
