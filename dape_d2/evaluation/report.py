"""How good a model is at its threshold: by class, with its confusions and what to label next."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ..data.dataset import Dataset
from ..utils.errors import DapeError
from ..utils.files import require_new, write_text
from ..utils.markdown import escape_markdown, markdown_table
from . import METRICS
from .matching import Matches, match
from .metrics import Metric
from .predictions import Row, read_predictions
from .scoring import check_classes, held_out, notes_on, rows_of, score, to_detections, with_images

COLUMNS = ("precision", "recall", "F1", "AP50")
RECALLS = np.linspace(0, 1, 101)
# A class below this F1, or recall, needs more labels. Only the worst few are named.
GOOD_ENOUGH, MAX_NAMED = 80, 3
# With fewer objects, a share's 95% interval can be wider than 18 points each way.
FEW_OBJECTS = 30
# For a list of COCO results, which states none.
LISTS_THRESHOLD = 0.5


@dataclass(frozen=True, kw_only=True, repr=False)
class Report:
    """Scores are from 0 to 100, and None where the data cannot show them.

    Attributes:
        rows: every detection, which average precision needs.
        shown: those that a user gets at the `threshold`.
        complete: whether every object is labelled. If not, no detection can be called wrong.
        notes: what the scores rest on.
        facts: further entries of `scores`.
    """

    dataset: Dataset
    rows: Sequence[Row]
    shown: Sequence[Row]
    threshold: float
    complete: bool = True
    notes: Sequence[str] = ()
    facts: Mapping[str, Any] = field(default_factory=dict)
    metric: Metric = METRICS["coco"]

    @cached_property
    def matches(self) -> Matches:
        return match(self.dataset, to_detections(self.dataset, self.shown))

    @cached_property
    def averages(self) -> dict[str, Any]:
        return score(self.dataset, self.rows, self.metric)

    @cached_property
    def scores(self) -> dict[str, Any]:
        """The mean APs, the other scores over all objects, and both for each of "per_class"."""
        (detections, right, objects, _), names = self.matches, self.dataset.classes
        counts = np.stack(
            [
                np.bincount(own, minlength=len(names))
                for own in (objects.classes, detections.classes, detections.classes[right])
            ],
            axis=1,
        )
        averages = self.averages if self.complete else {}
        per_class = {
            name: self._rates(*own.tolist()) | averages.get("per_class", {}).get(name, {})
            for name, own in zip(names, counts)
            if own.any()
        }
        totals = self._rates(*counts.sum(0).tolist()) | {"threshold": self.threshold}
        return totals | averages | {"per_class": per_class, **self.facts}

    @cached_property
    def confusion(self) -> Counter[tuple[str | None, str | None]]:
        """Counts by (labelled as, detected as). None stands for nothing."""
        (detections, right, objects, found), names = self.matches, self.dataset.classes
        wrong, missed = (pairs := self.matches.confusions()).T
        cells = Counter[tuple[str | None, str | None]]()
        cells.update((names[i], names[i]) for i in objects.classes[found])
        cells.update((names[objects.classes[g]], names[detections.classes[d]]) for d, g in pairs)
        cells.update((names[i], None) for i in np.delete(objects.classes, [*missed, *_at(found)]))
        if self.complete:
            alarms = np.delete(detections.classes, [*wrong, *_at(right)])
            cells.update((None, names[i]) for i in alarms)
        return cells

    def curves(self) -> dict[str, np.ndarray]:
        """Each class's precision at the `RECALLS`, as COCO interpolates it."""
        detections, right, objects, _ = match(self.dataset, to_detections(self.dataset, self.rows))
        order, curves = np.argsort(-detections.scores, kind="stable"), {}
        for label, count in zip(*np.unique(objects.classes, return_counts=True)):
            hits = right[order[detections.classes[order] == label]].cumsum()
            precision = np.append(hits / np.arange(1, len(hits) + 1), 0)
            envelope = np.maximum.accumulate(precision[::-1])[::-1]
            curves[self.dataset.classes[label]] = envelope[np.searchsorted(hits / count, RECALLS)]
        return curves

    def advice(self) -> list[str]:
        key, lines = "F1" if self.complete else "recall", []
        classes = {name: own for name, own in self.scores["per_class"].items() if own["objects"]}
        weak = [name for name, own in classes.items() if own[key] < GOOD_ENOUGH]
        if weak := sorted(weak, key=lambda name: classes[name][key])[:MAX_NAMED]:
            named = ", ".join(f"{name} ({key} {classes[name][key]:.0f})" for name in weak)
            lines.append(f"More labels are needed most for {named}.")
        confused = [
            f"{truth} is taken for {guess} in {count} of {classes[truth]['objects']} cases."
            for (truth, guess), count in self.confusion.most_common()
            if truth is not None and guess not in (None, truth)
        ]
        lines += confused[:MAX_NAMED]
        if few := [name for name, own in classes.items() if own["objects"] < FEW_OBJECTS]:
            lines.append(f"With under {FEW_OBJECTS} objects, scores are rough: {some(few)}.")
        if absent := [name for name in self.dataset.classes if name not in classes]:
            lines.append(f"These images hold no object of {some(absent)}.")
        return lines

    def table(self) -> tuple[list[str], list[list[str]]]:
        """The header, and a line for each class and for all."""
        lines = [
            [name, str(own["objects"]), *(percent(own.get(column)) for column in COLUMNS)]
            for name, own in (*self.scores["per_class"].items(), ("all", self.scores))
        ]
        return ["class", "objects", *COLUMNS], lines

    def save(self, path: str | Path, pictures: bool = True) -> None:
        """Write a new HTML page that needs no other file. It shows pieces of the images."""
        require_new(Path(path))
        write_text(Path(path), self.html(pictures))

    def html(self, pictures: bool = True) -> str:
        from .page import render

        return render(self, pictures)

    def __repr__(self) -> str:
        lines = [f"At the threshold {self.threshold:g}.", *self.notes, *self.advice()]
        return "\n".join([markdown_table(*self.table()), *map(escape_markdown, lines)])

    _repr_markdown_ = __repr__

    def _rates(self, objects: int, shown: int, right: int) -> dict[str, Any]:
        def share(part: int, whole: int, known: bool = True) -> float | None:
            return 100 * part / whole if known and whole else None

        return {
            "objects": objects,
            "detections": shown,
            "precision": share(right, shown, self.complete),
            "recall": share(right, objects),
            "F1": share(2 * right, shown + objects, self.complete),
        }


def report_on_file(
    path: Path, dataset: Dataset, threshold: float | None, metric: str, with_training_images: bool
) -> Report:
    """Of saved predictions, by default at their own threshold."""
    saved = read_predictions(path, dataset)
    scored, counts = held_out(dataset, saved.seen, with_training_images)
    check_classes(dataset := with_images(dataset, scored), saved.classes)
    rows, notes = rows_of(saved.rows, scored), notes_on(counts, saved.seen)
    shown = rows if saved.threshold is None else rows_of(saved.shown, scored)
    if (threshold := saved.threshold if threshold is None else threshold) is None:
        threshold = LISTS_THRESHOLD
    # Its weaker detections hold runners-up, which no threshold would report.
    if threshold < (saved.threshold or 0):
        raise DapeError(f"{path} was made at the threshold {saved.threshold:g}. Choose no lower.")
    shown = [row for row in shown if row[2] >= threshold]
    more: dict[str, Any] = {"notes": notes, "facts": counts, "metric": METRICS[metric]}
    return Report(dataset=dataset, rows=rows, shown=shown, threshold=threshold, **more)


def percent(value: float | None) -> str:
    return "–" if value is None else f"{value:.1f}"


def _at(flags: np.ndarray) -> list[int]:
    return np.flatnonzero(flags).tolist()


def some(names: Sequence[str], most: int = 10) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
