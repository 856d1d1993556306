"""Result records -> one row of means and intervals for each method, split and K."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, replace
from operator import attrgetter, itemgetter
from typing import Any

from dape_d2.utils.errors import DapeError
from dape_d2.utils.files import hash_values

from ..protocol.domains import MEAN
from .record import Conditions, Failure, Outcome, Result, Scores

Row = dict[str, Any]
# Every row has these; COCO's have size columns too.
METRICS = ("nAP", "nAP50", "nAP75", "bAP", "bAP50", "bAP75")
ALL_METRICS = tuple(f"{g}AP{kind}" for g in "nb" for kind in ("", "50", "75", "s", "m", "l"))
# Runs that agree in these conditions and in their seed had the same shots and the same test.
PROTOCOL = ("benchmark", "setting", "sampler", "metric", "test_set", "split", "shots")
# What the rows of one line of a cross-domain table have in common.
SYSTEM = ("benchmark", "part", "method", "preset", "config", "code", "base_checkpoint", "shots")
Interval = Callable[[Sequence[float]], float | None]


def tfa_interval(values: Sequence[float]) -> float:
    """1.96 population standard deviations over the root of n, as published tables have it."""
    return 1.96 * statistics.pstdev(values) / math.sqrt(len(values))


def student_interval(values: Sequence[float]) -> float | None:
    """Unlike TFA's, it covers 95% for few values too."""
    from scipy.special import stdtrit  # it takes longer to load than a table to print

    if (count := len(values)) < 2:
        return None
    return float(stdtrit(count - 1, 0.975)) * statistics.stdev(values) / math.sqrt(count)


INTERVALS: dict[str, Interval] = {"student": student_interval, "tfa": tfa_interval}


def mean_and_interval(values: Iterable[float | None], interval: Interval) -> Scores:
    known = [value for value in values if value is not None]
    if not known:
        return {"mean": None, "ci95": None}
    return {"mean": statistics.fmean(known), "ci95": interval(known)}


def aggregate(outcomes: Sequence[Outcome], formula: str = "student") -> list[Row]:
    """One row for each set of results that differ in nothing but the seed."""
    interval = INTERVALS[formula]
    rows = [(r[0].conditions, _row(r[0].conditions, r, interval)) for r in _groups(outcomes)]
    latest = dict(rows)
    for failure in outcomes:
        if isinstance(failure, Failure):
            if failure.conditions not in latest:
                latest[failure.conditions] = _row(failure.conditions, [], interval)
                rows.append((failure.conditions, latest[failure.conditions]))
            if failure.seed not in (row := latest[failure.conditions])["seeds"]:
                row["failed"].append({"seed": failure.seed, "error": failure.error})
    table = [row for _, row in rows]
    return [row | {"interval": formula} for row in (*table, *_means(table, interval))]


def differences(outcomes: Sequence[Outcome], references: Sequence[Outcome]) -> list[Row]:
    """Each other run minus the reference that had the same shots and the same test."""
    if len({attrgetter("method", "config", "code")(run.conditions) for run in references}) != 1:
        raise DapeError("--versus must name one method, with one config and code; a folder may.")
    known = {(_protocol(r), r.seed): r for r in references if isinstance(r, Result)}
    if len(known) < sum(isinstance(run, Result) for run in references):
        raise DapeError("--versus names runs on several base models; name a folder with one.")
    paired: list[Outcome] = []
    for run in outcomes:
        if run not in references and (other := known.get((_protocol(run), run.seed))):
            if not isinstance(run, Result):
                paired.append(run)
            elif len({run.shots_hash, other.shots_hash} - {None}) < 2:
                paired.append(_subtract(run, other))
    if not paired:
        raise DapeError("No other run shares its shots and test set with one that --versus names.")
    versus = {n: getattr(references[0].conditions, n) for n in ("method", "preset", "overrides")}
    return [row | {"versus": versus} for row in aggregate(paired)]


def over_datasets(rows: Iterable[Row]) -> list[list[Row]]:
    """Rows that differ only in their data set. One that was run twice starts a further group."""
    groups, seen = defaultdict(list), Counter[Any]()
    for row in rows:
        system = tuple(map(row.get, SYSTEM))
        groups[system, seen[system, row["dataset"]]].append(row)
        seen[system, row["dataset"]] += 1
    return list(groups.values())


def _means(rows: Sequence[Row], interval: Interval) -> Iterator[Row]:
    """A system has a mean only if it ran on all its benchmark's data sets, with the same seeds."""
    rows = [row for row in rows if row["dataset"]]
    groups = over_datasets(rows)
    systems = Counter(tuple(group[0][name] for name in SYSTEM) for group in groups)
    for first, *others in groups:
        group, place = [first, *others], itemgetter("benchmark", "part")
        datasets = {row["dataset"] for row in rows if place(row) == place(first)}
        alike = all(row["seeds"] == first["seeds"] and not row["failed"] for row in group)
        if len(group) < len(datasets) or not alike or systems[tuple(first[n] for n in SYSTEM)] > 1:
            continue
        by_seed = [
            {name: _mean(scores.get(name) for scores in runs) for name in runs[0]}
            for runs in zip(*(row["by_seed"] for row in group))
        ]
        yield first | {
            "dataset": MEAN,
            "sampler": " and ".join(sorted({row["sampler"] for row in group})),
            "test_images": sum(row["test_images"] for row in group),
            "test_set": hash_values(sorted(row["test_set"] for row in group)),
            "shared_classes": sorted({name for row in group for name in row["shared_classes"]}),
            **{n: mean_and_interval((s[n] for s in by_seed), interval) for n in by_seed[0]},
            "by_seed": by_seed,
            "per_class": {},
        }


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.fmean(known) if known else None


def _groups(outcomes: Iterable[Outcome]) -> list[list[Result]]:
    groups = defaultdict(list)
    for result in outcomes:
        if isinstance(result, Result):
            groups[result.conditions, result.base_checkpoint].append(result)
    return [sorted(runs, key=lambda run: run.seed) for runs in groups.values()]


def _protocol(run: Outcome) -> tuple[Any, ...]:
    return tuple(getattr(run.conditions, name) for name in PROTOCOL)


def _subtract(run: Result, other: Result) -> Result:
    def subtract(first: Scores, second: Scores) -> Scores:
        pairs = ((name, value, second.get(name)) for name, value in first.items())
        return {name: None if a is None or b is None else a - b for name, a, b in pairs}

    per_class = {c: subtract(s, other.per_class.get(c, {})) for c, s in run.per_class.items()}
    return replace(run, metrics=subtract(run.metrics, other.metrics), per_class=per_class)


def _row(conditions: Conditions, runs: Sequence[Result], interval: Interval) -> Row:
    def over_runs(scores: Sequence[Scores], names: Iterable[str]) -> dict[str, Scores]:
        return {name: mean_and_interval((s.get(name) for s in scores), interval) for name in names}

    metrics, classes = [run.metrics for run in runs], runs[0].per_class if runs else {}
    return {
        **asdict(conditions),
        "base_checkpoint": runs[0].base_checkpoint if runs else None,
        "runs": len(runs),
        "seeds": [run.seed for run in runs],
        "failed": [],
        "shared_classes": runs[0].shared_classes if runs else [],
        **over_runs(metrics, metrics[0] if runs else METRICS),
        "by_seed": metrics,
        "per_class": {
            name: over_runs([run.per_class[name] for run in runs], ("AP", "AP50", "AP75"))
            for name in classes
        },
    }
