"""Methods x splits x shots x seeds, as a graph of stages."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from detectron2.config import CfgNode

from dape_d2.errors import DapeError
from dape_d2.files import hash_values
from dape_d2.weights import read_weights

from ..config import method_config
from ..methods import load_method
from ..protocol.benchmark import Benchmark
from ..protocol.shots import SAMPLER, ShotSampler
from ..report.record import Conditions, Result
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
        """Each run's last stage. Planning reads the data and draws the shots; it writes nothing."""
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
        return [Result.read(stage.folder / stage.product) for stage in self.stages]

    @property
    def table_name(self) -> Path:
        """Where the table goes, without a suffix. No other sweep's table has this name."""
        splits, shots = (",".join(map(str, numbers)) for numbers in (self.splits, self.shots))
        key = hash_values(*(stage.key for stage in self.stages))
        return self.out / f"table_split{splits}_{shots}shot-{key[:12]}"

    @cached_property
    def _sampler(self) -> ShotSampler:
        return ShotSampler(self.benchmark.train, self.benchmark.root)

    def _plan(self, name: str, split: int) -> Iterator[Stage]:
        benchmark, cfg = self.benchmark, method_config(name, self.preset, self.overrides)
        method, classes, keys = load_method(name), benchmark.split(split), config_keys(cfg)
        adapted_classes = classes.novel if self.setting == "novel" else classes.base + classes.novel
        folder, data_key = self.out / f"split{split}", benchmark.train.fingerprint

        _refuse_leaked_classes(cfg, classes.novel, len(self.splits))
        training_stage = partial(Stage, product=steps.MODEL_FILE, scratch=steps.CHECKPOINTS)

        # Images with novel objects stay in; only those boxes go.
        base = training_stage(
            name=folder / f"base_{self.preset}",
            key=hash_values(keys.base, method.train_base.__qualname__, data_key, classes.base),
            produce=partial(steps.train_base, method, cfg, benchmark.train.select(classes.base)),
        )
        for count, seed in itertools.product(self.shots, self.seeds):
            run = folder / f"{count}shot_seed{seed}"
            content = self._sampler.draw(adapted_classes, count, seed)
            shots = Stage(
                name=run / "shots",
                key=hash_values(content),
                produce=partial(steps.store_shots, content),
                product=steps.SHOTS_FILE,
            )
            adapted = training_stage(
                name=run / f"{name}_{self.preset}",
                key=hash_values(keys.adaptation, name, base.key, shots.key),
                produce=partial(steps.adapt, method, cfg, base, shots, benchmark.root, seed),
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
                name=run / "test",
                key=hash_values(keys.testing, adapted.key, conditions.test_set, conditions.metric),
                produce=partial(steps.score, cfg, benchmark, conditions, seed, base, adapted),
                product=steps.RECORD_FILE,
                parents=(base, adapted),
            )


def _refuse_leaked_classes(cfg: CfgNode, novel: Sequence[str], num_splits: int) -> None:
    for source in filter(None, (cfg.MODEL.WEIGHTS, cfg.MODEL.FOLDER)):
        known = read_weights(Path(source)).classes
        if not known and num_splits > 1:
            raise DapeError(
                f"{source} does not name its classes, and one split's base classes are another's "
                "novel ones. Run only the split that it was trained for."
            )
        if seen := [name for name in known if name in novel]:
            raise DapeError(f"{source} was trained on the novel classes {seen}.")
