"""What tells rows apart, and the words that a table or plot gives them."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any

from .rows import Row

# What tells one system from another. The first are always shown, and the others if they differ.
ALWAYS = ("benchmark", "method", "preset", "setting")
TESTING = ("metric", "test_images", "test_set")
IF_DIFFERENT = (
    "dataset",
    "part",
    "backbone",
    "pretrained",
    "sampler",
    "overrides",
    "base",
    *TESTING,
)
HASHES = ("test_set", "config", "code", "base_checkpoint")


def headline(rows: Sequence[Row]) -> str:
    """The score that papers on this benchmark lead with."""
    return "nAP50" if any(row.get("metric", "").startswith("voc") for row in rows) else "nAP"


def systems(rows: Sequence[Row]) -> list[list[Row]]:
    """Rows that differ only in split and K. A split's second base model makes a second system."""
    groups, bases = defaultdict(list), defaultdict[Any, list[Any]](list)
    for row in rows:
        key = values_of(row, (*ALWAYS, *IF_DIFFERENT, "config", "code", "source", "protocol"))
        known, base = bases[key, row["split"]], row.get("base_checkpoint")
        known += [base] if base and base not in known else []
        groups[key, known.index(base) if base else 0].append(row)
    return list(groups.values())


def distinguishing(lines: Sequence[Sequence[Row]], shown: Sequence[str]) -> list[str]:
    """`shown`, and the further fields without which two measured lines would look alike."""
    rows = [line[0] for line in lines if not line[0].get("published")]
    fields = [*shown, *(n for n in IF_DIFFERENT if len({_text(row, n) for row in rows}) > 1)]
    for name in ("config", "base_checkpoint", "code"):
        same = [other for other in fields if other != "shots"]  # none may change with K
        before, after = (
            {values_of(r, f) for r in rows if r[name] or name == "code"}
            for f in (same, [*same, name])
        )
        fields += [name] if len(after) > len(before) else []
    return fields


def describe(row: Row, fields: Sequence[str]) -> list[str]:
    return [_text(row, name) for name in fields]


def count_runs(line: Sequence[Row]) -> str:
    counts, failed = sorted({row["runs"] for row in line}), sum(len(r["failed"]) for r in line)
    span = "–".join(map(str, dict.fromkeys([counts[0], counts[-1]])))
    return f"{span} ({failed} failed)" if failed else span


def source_of(row: Row) -> str:
    return f"{row['source']}. {row['protocol']}"


def number_sources(rows: Iterable[Row]) -> dict[str, int]:
    texts = dict.fromkeys(source_of(row) for row in rows if row.get("published"))
    return {text: number for number, text in enumerate(texts, start=1)}


def notes_on(rows: Sequence[Row], shown: Sequence[str]) -> list[str]:
    measured = [row for row in rows if not row.get("published")]
    common = [name for name in ("backbone", "sampler", "test_images") if name not in shown]
    facts = (f"{name.replace('_', ' ')} {_text(measured[0], name)}" for name in common)
    notes = [f"Measured with {'; '.join(facts)}."] if common else []
    if "overrides" not in shown and measured[0]["overrides"]:
        notes.append(f"Changed from the preset: {_text(measured[0], 'overrides')}.")
    if shared := sorted({name for row in measured for name in row["shared_classes"]}):
        notes.append(f"The base model was trained on classes of these names: {', '.join(shared)}.")
    if kept := dict.fromkeys(_text(r, "base_checkpoint") for r in measured if r["base"] == "kept"):
        notes.append(f"The base model was kept, not trained by this code: {', '.join(kept)}.")
    seeds = dict.fromkeys(_seed_ranges(row) for row in measured)
    if len(seeds) > 1:
        notes.append(f"The scores are over different seeds: {'; '.join(seeds)}.")
    if measured[0]["interval"] == "tfa":
        notes.append("Intervals are TFA's, which cover less than 95% for few seeds.")
    if versus := measured[0].get("versus"):
        reference = " ".join(describe(versus, list(versus))).strip()
        notes.append(f"Paired differences from {reference}, with Student's 95% interval.")
    failures = Counter(failure["error"] for row in measured for failure in row["failed"])
    notes += [f"{count} failed: {error}" for error, count in failures.items()]
    return notes + [f"[{n}] Published in the {text}." for text, n in number_sources(rows).items()]


def _seed_ranges(row: Row) -> str:
    seeds = sorted([*row["seeds"], *(failure["seed"] for failure in row["failed"])])
    spans = ([s for _, s in run] for _, run in groupby(enumerate(seeds), lambda p: p[1] - p[0]))
    return ",".join("-".join(map(str, dict.fromkeys([s[0], s[-1]]))) for s in spans)


def _text(row: Row, name: str) -> str:
    value = row.get(name)
    if name == "overrides":
        return shlex.join(value or ())
    if name == "benchmark" and row.get("published"):
        return row["published_on"]
    return "" if value is None else str(value)[:8] if name in HASHES else str(value)


def values_of(row: Row, names: Sequence[str]) -> tuple[Any, ...]:
    return tuple(row.get(name) for name in names)
