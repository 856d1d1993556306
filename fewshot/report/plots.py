"""How a score grows with K, and how its mean settles with the number of seeds."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from dape_d2.utils.errors import DapeError

from .labels import describe, distinguishing, headline, systems
from .rows import INTERVALS, Row, mean_and_interval

PANEL_INCHES = (4.2, 3.2)
LEGEND_INCHES_A_LINE = 0.22
PUBLISHED_MARKERS = "sv^Dx+*<>p"


def plot_shots(rows: Sequence[Row], metric: str | None = None) -> Figure:
    """A panel for each split, with 95% intervals. Published figures are grey."""
    figure, metric = Figure(layout="constrained"), metric or headline(rows)
    for axes, style, points in _series(figure, rows, metric, ("benchmark", "split"), 3):
        shots = [row["shots"] for row in points]
        means, errors = ([row[metric][key] or 0 for row in points] for key in ("mean", "ci95"))
        axes.errorbar(shots, means, errors, markersize=4, capsize=3, **style)
        axes.set(xscale="log", xlabel="Shots a class")
        ticks = sorted({row["shots"] for row in rows})
        axes.set_xticks(ticks, map(str, ticks))
        axes.set_xticks([], minor=True)
    return figure


def plot_seeds(rows: Sequence[Row], metric: str | None = None) -> Figure:
    """A panel for each split and K: the mean of the first n seeds, in its 95% interval."""
    rows = [row for row in rows if not row.get("published")]
    figure, metric = Figure(layout="constrained"), metric or headline(rows)
    width = len({row["shots"] for row in rows})
    for axes, style, (row,) in _series(
        figure, rows, metric, ("benchmark", "split", "shots"), width
    ):
        counts, values = np.arange(1, row["runs"] + 1), [run[metric] for run in row["by_seed"]]
        interval = INTERVALS[row["interval"]]
        running = [[*mean_and_interval(values[:n], interval).values()] for n in counts]
        means, errors = np.array(running, dtype=float).T
        axes.plot(counts, means, markersize=3, **style)
        low, high = (means - errors)[1:], (means + errors)[1:]  # one seed has no interval
        axes.fill_between(counts[1:], low, high, color=style["color"], alpha=0.15, linewidth=0)
        axes.set_xlabel("Seeds")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return figure


def _series(
    figure: Figure, rows: Sequence[Row], metric: str, by: Sequence[str], width: int
) -> Iterator[tuple[Any, dict[str, Any], list[Row]]]:
    """Lay out a panel for each value of `by`, and yield each system's rows for each panel."""
    if not (rows := [row for row in rows if row.get(metric, {}).get("mean") is not None]):
        raise DapeError(f"No run has a score for {metric}, so there is nothing to plot.")
    lines, panels = systems(rows), sorted({tuple(row[name] for name in by) for row in rows})
    shown = [n for n in ("preset", "setting") if len({r[n] for r in rows if n in r}) > 1]
    fields, width = distinguishing(lines, ["method", *shown]), min(width, len(panels))
    height, legend = -(-len(panels) // width), {}
    for place, panel in enumerate(panels, start=1):
        axes = figure.add_subplot(height, width, place)
        title = ", ".join(map(str.format, ("{}", "split {}", "{}-shot"), panel))
        axes.set(
            title=_plain_text(title), ylabel=("Difference in " * ("versus" in rows[0])) + metric
        )
        axes.grid(alpha=0.3)
        for index, line in enumerate(lines):
            if points := [row for row in line if tuple(row[name] for name in by) == panel]:
                style = _style(index, line[0])
                first = len(axes.lines)
                yield axes, style, sorted(points, key=lambda row: row["shots"])
                legend[index] = (axes.lines[first], _label(line[0], fields))
    figure.legend(*zip(*legend.values()), loc="outside lower center", fontsize="small")
    inches = PANEL_INCHES[1] * height + LEGEND_INCHES_A_LINE * len(legend)
    figure.set_size_inches(max(6.0, PANEL_INCHES[0] * width), inches)


def _style(index: int, row: Row) -> dict[str, Any]:
    if row.get("published"):
        marker = PUBLISHED_MARKERS[index % len(PUBLISHED_MARKERS)]
        return {"color": "grey", "marker": marker, "linestyle": "--", "linewidth": 0.6, "zorder": 1}
    return {"color": f"C{index}", "marker": "o"}


def _label(row: Row, fields: Sequence[str]) -> str:
    if row.get("published"):
        return f"{row['method']}, published: {row['backbone']}, {row['protocol']}"
    versus = f" minus {row['versus']['method']}" if "versus" in row else ""
    return _plain_text(", ".join(filter(None, describe(row, fields))) + versus)


def _plain_text(text: str) -> str:
    """Matplotlib would read text between dollar signs as a formula."""
    return text.replace("$", r"\$")
