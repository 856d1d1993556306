"""Methods x splits x shots x seeds, as a graph of stages."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from dape_d2.errors import DapeError
from dape_d2.files import hash_values, write_json

from ..config import method_config
from ..methods import load_method
from ..protocol.benchmark import Benchmark
from ..protocol.shots import SAMPLER, ShotSampler
from ..report.record import RECORD_FILE, Conditions, Result
from . import steps
from .keys import config_keys
from .stage import Stage

SETTINGS = ("generalized", "novel")


@dataclass(frozen=True, kw_only=True)
class Sweep:
    """
    Attributes:
        setting: "generalized" adapts to and tests all classes; "novel", the novel ones alone.
        overrides: alternating config keys and values.
    """

    benchmark: Benchmark
    splits: Sequence[int]
    shots: Sequence[int]
    seeds: Sequence[int]
    methods: Sequence[str]
    preset: str
    out: Path
    setting: str = "generalized"
    overrides: Sequence[str] = ()

    @cached_property
    def stages(self) -> list[Stage]:
        """Each run's last stage. Planning reads the data and draws all shots, but writes nothing."""
        if self.setting not in SETTINGS:
            raise DapeError(
                f"There is no setting {self.setting!r}; choose from {', '.join(SETTINGS)}."
            )
        return [
            stage
            for method, split in itertools.product(self.methods, self.splits)
            for stage in self._plan(method, split)
        ]

    def run(self) -> list[Result]:
        for stage in self.stages:
            stage.run()
        return [Result.read(stage.folder / RECORD_FILE) for stage in self.stages]

    @cached_property
    def _sampler(self) -> ShotSampler:
        return ShotSampler(self.benchmark.train, self.benchmark.root)

    def _plan(self, name: str, split: int) -> Iterator[Stage]:
        benchmark, cfg = self.benchmark, method_config(name, self.preset, self.overrides)
        method, classes, keys = load_method(name), benchmark.split(split), config_keys(cfg)
        adapted_classes = classes.novel if self.setting == "novel" else classes.base + classes.novel
        folder, data_key = self.out / f"split{split}", benchmark.train.fingerprint

        # Images with novel objects stay in; only those boxes go.
        base = Stage(
            folder / f"base_{self.preset}",
            hash_values(keys.base, method.train_base.__qualname__, data_key, classes.base),
            partial(steps.train_base, method, cfg, benchmark.train.select(classes.base)),
        )
        for count, seed in itertools.product(self.shots, self.seeds):
            run = folder / f"{count}shot_seed{seed}"
            content = self._sampler.draw(adapted_classes, count, seed)
            shots = Stage(run / "shots", hash_values(content), partial(_write_shots, content))
            adapted = Stage(
                run / f"{name}_{self.preset}",
                hash_values(keys.adaptation, name, base.key, shots.key),
                partial(steps.adapt, method, cfg, base.folder, shots.folder, benchmark.root, seed),
                parents=(base, shots),
            )
            conditions = Conditions(
                benchmark=benchmark.name,
                split=split,
                shots=count,
                setting=self.setting,
                sampler=SAMPLER,
                method=name,
                preset=self.preset,
                backbone=cfg.MODEL.TIMM.NAME,
                pretrained=bool(cfg.MODEL.TIMM.PRETRAINED or cfg.MODEL.TIMM.FILE),
                overrides=tuple(self.overrides),
                config=keys.testing,
                metric=benchmark.metric.__name__,
                test_images=len(benchmark.test.records),
                test_set=benchmark.test.fingerprint,
            )
            yield Stage(
                run / "test",
                hash_values(keys.testing, adapted.key, conditions.test_set, conditions.metric),
                partial(steps.score, cfg, benchmark, conditions, seed, adapted.folder),
                parents=(adapted,),
            )


def _write_shots(content: dict[str, Any], folder: Path) -> None:
    write_json(folder / steps.SHOTS_FILE, content)
