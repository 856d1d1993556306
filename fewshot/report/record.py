"""The result of one run, with how it was obtained."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

import numpy as np

from dape_d2.data.dataset import finite, read_bytes
from dape_d2.evaluation import summarise
from dape_d2.utils.errors import DapeError
from dape_d2.utils.files import write_json

FORMAT_VERSION = 2
RECORD_FILE, FAILURE_FILE = Path("result.json"), Path("failure.json")
PACKAGES = ("dape", "detectron2", "torch", "timm", "numba", "numpy")

Scores = dict[str, float | None]


@dataclass(frozen=True, kw_only=True)
class Conditions:
    """What runs must have in common to be averaged.

    Attributes:
        backbone: a timm name; the part after the dot names its pre-training.
        overrides: the KEY VALUE arguments, for the reader; `config` holds their effect.
        config, test_set: hashes of all settings, and of the test images and annotations.
        code: a hash of the code that the run's stages ran.
        base: whether the base model was "trained" by that code, "packaged", or "kept" by the user.
            Records of format version 1 know neither this nor the code.
        dataset, part: in a cross-domain benchmark, the data set and its part that was scored.
    """

    benchmark: str
    split: int
    shots: int
    setting: str
    sampler: str
    method: str
    preset: str
    backbone: str
    pretrained: bool
    overrides: tuple[str, ...] = field(compare=False)
    config: str
    metric: str
    test_images: int
    test_set: str
    code: str | None = None
    base: str | None = None
    dataset: str | None = None
    part: str | None = None


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """What became of one run."""

    conditions: Conditions
    seed: int

    def write(self, path: Path) -> None:
        write_json(path, {"format_version": FORMAT_VERSION} | asdict(self))

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            content = json.loads(read_bytes(path), parse_constant=finite)
            if (format_version := content.pop("format_version")) > FORMAT_VERSION:
                raise DapeError(f"{path} was written by a newer release. Upgrade DAPE.")
            if format_version == 1:
                _name_class_maps(content)
            conditions = content.pop("conditions")
            conditions["overrides"] = tuple(conditions["overrides"])
            outcome = cls(conditions=Conditions(**conditions), **content)
            # Values of the wrong kind fail here, where the file is known, and not in the table.
            hash((outcome.conditions, outcome.seed))
            for scores in (content.get("metrics", {}), *content.get("per_class", {}).values()):
                sum(value for value in scores.values() if value is not None)
        except KeyError as error:
            raise DapeError(f"{path} is not a readable result record: no {error}.") from error
        except (AttributeError, TypeError, ValueError) as error:
            raise DapeError(f"{path} is not a readable result record: {error}.") from error
        return outcome


@dataclass(frozen=True, kw_only=True)
class Failure(Outcome):
    error: str


@dataclass(frozen=True, kw_only=True)
class Result(Outcome):
    """Scores are percentages; None stands for a group or class without test objects.

    Attributes:
        shared_classes: in a cross-domain benchmark, those that the base model was trained on too.
    """

    base_checkpoint: str
    metrics: Scores
    per_class: dict[str, Scores]
    versions: dict[str, str]
    shots_hash: str | None = None
    shared_classes: list[str] = field(default_factory=list)

    @classmethod
    def of(
        cls,
        conditions: Conditions,
        *,
        seed: int,
        base_checkpoint: str,
        precision: Mapping[str, np.ndarray],
        novel: Collection[str],
        shots_hash: str | None = None,
        shared_classes: Sequence[str] = (),
    ) -> "Result":
        """`precision` maps each class to its row of a `Metric`."""
        rows = np.stack(list(precision.values()))
        is_novel = np.array([name in novel for name in precision])
        return cls(
            conditions=conditions,
            seed=seed,
            base_checkpoint=base_checkpoint,
            shots_hash=shots_hash,
            shared_classes=list(shared_classes),
            metrics=summarise(rows[is_novel], "n") | summarise(rows[~is_novel], "b"),
            per_class={name: summarise(row[None]) for name, row in precision.items()},
            versions={package: version(package) for package in PACKAGES},
        )


def _name_class_maps(record: dict[str, Any]) -> None:
    """From 0.4.0 on, format version 1 called our own method by the name of the paper's."""
    conditions, release = record["conditions"], record.get("versions", {}).get("dape", "")
    words = conditions["overrides"]
    ours = conditions["preset"] in ("lite", "large") and not release.startswith(("0.2.", "0.3."))
    if architecture := dict(zip(words[::2], words[1::2])).get("MODEL.META_ARCHITECTURE"):
        ours = architecture == "MetaDAPEOnMaps"
    if ours and conditions["method"] == "meta-dape":
        conditions["method"] = "class-maps"


def read_outcomes(paths: Sequence[Path]) -> list[Outcome]:
    """The records in the given files and below the given folders, each run once."""
    found: dict[tuple[object, ...], tuple[Path, Outcome]] = {}
    for path in paths:
        names = (RECORD_FILE.name, FAILURE_FILE.name)
        files = [path] if path.is_file() else sorted(f for n in names for f in path.rglob(n))
        if not files:
            raise DapeError(f"{path} holds no {RECORD_FILE}; name the --out folder of a sweep.")
        for file in files:
            if file.name == RECORD_FILE.name and file.with_name(FAILURE_FILE.name).exists():
                continue  # it is from before its base model changed
            outcome = (Failure if file.name == FAILURE_FILE.name else Result).read(file)
            run = (outcome.conditions, outcome.seed, getattr(outcome, "base_checkpoint", None))
            first, same = found.setdefault(run, (file, outcome))
            if getattr(same, "metrics", None) != getattr(outcome, "metrics", None):
                raise DapeError(f"{first} and {file} give one run different scores. Name only one.")
    return [outcome for _, outcome in found.values()]
