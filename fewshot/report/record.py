"""The result of one run, with how it was obtained."""

import json
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from pathlib import Path

import numpy as np

from dape_d2.errors import DapeError
from dape_d2.evaluation import summarise
from dape_d2.files import write_json

FORMAT_VERSION = 1
METRICS = ("nAP", "nAP50", "nAP75", "bAP", "bAP50", "bAP75")
PACKAGES = ("dape", "detectron2", "torch", "timm", "numba", "numpy")

Scores = dict[str, float | None]


@dataclass(frozen=True, kw_only=True)
class Conditions:
    """What runs must have in common to be averaged.

    Attributes:
        backbone: a timm name; the part after the dot names its pre-training.
        overrides: the KEY VALUE arguments, for the reader; `config` holds their effect.
        config, test_set: hashes of all settings, and of the test images and annotations.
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


@dataclass(frozen=True, kw_only=True)
class Result:
    """Scores are percentages; None stands for a group or class without test objects."""

    conditions: Conditions
    seed: int
    base_checkpoint: str
    metrics: Scores
    per_class: dict[str, Scores]
    versions: dict[str, str]

    @classmethod
    def of(
        cls,
        conditions: Conditions,
        *,
        seed: int,
        base_checkpoint: str,
        precision: Mapping[str, np.ndarray],
        novel: Collection[str],
    ) -> "Result":
        """`precision` maps each class to its average precision at the ten IoU thresholds."""
        rows = np.stack(list(precision.values()))
        is_novel = np.array([name in novel for name in precision])
        return cls(
            conditions=conditions,
            seed=seed,
            base_checkpoint=base_checkpoint,
            metrics={
                prefix + name: value
                for prefix, group in (("n", is_novel), ("b", ~is_novel))
                for name, value in summarise(rows[group]).items()
            },
            per_class={name: summarise(row[None]) for name, row in precision.items()},
            versions={package: version(package) for package in PACKAGES},
        )

    def write(self, path: Path) -> None:
        write_json(path, {"format_version": FORMAT_VERSION} | asdict(self))

    @classmethod
    def read(cls, path: Path) -> "Result":
        try:
            content = json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise DapeError(f"{path}: cannot read the result: {error}") from error
        if content.pop("format_version") > FORMAT_VERSION:
            raise DapeError(f"{path} was written by a newer release. Upgrade DAPE.")
        conditions = content.pop("conditions")
        conditions["overrides"] = tuple(conditions["overrides"])
        return cls(conditions=Conditions(**conditions), **content)
