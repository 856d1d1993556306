"""Methods x splits x shots x seeds, as a graph of stages."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

from detectron2.config import CfgNode

from dape_d2.utils.errors import DapeError
from dape_d2.utils.files import hash_file, hash_values
from dape_d2.weights import read_manifest, weights_file

from ..config import method_config
from ..heads import RECIPE, shipped_head
from ..methods import load_method
from ..protocol.benchmark import Benchmark
from ..protocol.samplers import build_sampler
from ..protocol.shots import Request, Sampler
from ..report.record import FAILURE_FILE, RECORD_FILE, Conditions, Failure, Outcome, Result
from . import steps
from .jobs import Executor, Job
from .keys import backbone_hash, config_keys, same_base_recipe
from .leaks import refuse_leaked_classes
from .local import Local
from .stage import Stage


class Run(NamedTuple):
    conditions: Conditions
    seed: int
    base: Stage
    test: Stage


@dataclass(frozen=True, kw_only=True)
class Sweep:
    """
    Attributes:
        seeds: by default, the sampler's.
        setting: "generalized" adapts to and tests all classes; "novel", the novel ones alone.
        sampler, shots_from: where shots come from, if not from the exact sampler.
        retrain: train the base model even where the package has it.
        overrides: alternating config keys and values.
    """

    benchmark: Benchmark
    splits: Sequence[int]
    shots: Sequence[int]
    methods: Sequence[str]
    preset: str
    out: Path
    seeds: Sequence[int] | None = None
    setting: str = "generalized"
    sampler: str | None = None
    shots_from: Path | None = None
    retrain: bool = False
    overrides: Sequence[str] = ()
    executor: Executor = field(default_factory=Local)

    @cached_property
    def runs(self) -> list[Run]:
        """Planning reads the data and draws the shots; it writes nothing."""
        self.benchmark.require_everything()
        configs, shot_files = self._configs, self._draw_shots()
        return [
            run
            for (method, cfg), split in itertools.product(configs.items(), self.splits)
            for run in self._plan(method, cfg, split, shot_files[split])
        ]

    @property
    def stages(self) -> list[Stage]:
        """Each run's last stage."""
        return [run.test for run in self.runs]

    def run(self) -> list[Outcome]:
        """Do what is left. A run that fails stops no other, and leaves a record of the cause."""
        jobs: dict[Path, Job] = {}
        for run in self.runs:
            for job in (Job(run.base), Job(run.test, run.base)):
                if not job.stage.done:
                    jobs[job.stage.folder] = job
        device = self._configs[self.methods[0]].MODEL.DEVICE
        errors = self.executor.run(list(jobs.values()), device) if jobs else {}
        outcomes: list[Outcome] = []
        for conditions, seed, base, test in self.runs:
            if test.done:
                (test.folder / FAILURE_FILE).unlink(missing_ok=True)
                outcomes.append(Result.read(test.folder / RECORD_FILE))
                continue
            cause = errors.get(base.folder) or errors.get(test.folder, "Its files were removed.")
            outcomes.append(failure := Failure(conditions=conditions, seed=seed, error=cause))
            failure.write(test.folder / FAILURE_FILE)
        return outcomes

    @property
    def table_name(self) -> Path:
        """Where the table goes, without a suffix. No other sweep's table has this name."""
        splits, shots = (",".join(map(str, numbers)) for numbers in (self.splits, self.shots))
        key = hash_values(*(stage.key for stage in self.stages))
        return self.out / f"table_split{splits}_{shots}shot-{key[:12]}"

    @cached_property
    def _configs(self) -> dict[str, CfgNode]:
        overrides = [*self.executor.hardware(self.overrides), *self.overrides]
        return {
            name: method_config(name, self.preset, overrides, self.benchmark.family)
            for name in self.methods
        }

    def _draw_shots(self) -> dict[int, list[dict[str, Any]]]:
        """The content of each split's shot files."""
        sampler, drawn = build_sampler(self.benchmark, self.sampler, self.shots_from), {}
        for split in self.splits:
            classes = self.benchmark.split(split).classes(self.setting)
            cells = itertools.product(self.shots, self.seeds or sampler.default_seeds(split))
            drawn[split] = [sampler.draw(Request(split, classes, *cell)) for cell in cells]
        _refuse_foreign_images(sampler, [file for files in drawn.values() for file in files])
        return drawn

    def _shipped_head(self, method: str, cfg: CfgNode, split: int) -> Path | None:
        """The packaged base model, unless an override asks for another one."""
        benchmark = self.benchmark
        if self.retrain or not benchmark.family or (method, self.preset) != RECIPE:
            return None
        head = shipped_head(benchmark.name, split)
        if not (head and same_base_recipe(cfg, method_config(*RECIPE))):
            return None
        other = cfg.MODEL.TIMM.FILE and backbone_hash(cfg) != read_manifest(head)["backbone_hash"]
        return None if other else head

    def _plan(
        self, name: str, cfg: CfgNode, split: int, shot_files: Sequence[dict[str, Any]]
    ) -> Iterator[Run]:
        benchmark, method = self.benchmark, load_method(name)
        keys = config_keys(cfg, method)
        classes, folder = benchmark.split(split), self.out / f"split{split}"

        head = self._shipped_head(name, cfg, split)
        for source in filter(None, (cfg.MODEL.WEIGHTS, cfg.MODEL.FOLDER, head)):
            refuse_leaked_classes(Path(source), classes.novel, len(self.splits))
        training_stage = partial(Stage, product=steps.MODEL_FILE, scratch=steps.CHECKPOINTS)
        if head:
            origin, produce = hash_file(weights_file(head)), partial(steps.copy_base, head)
            keys = keys._replace(testing=hash_values(keys.testing, origin))
        else:
            origin = benchmark.train.fingerprint
            produce = partial(steps.train_base, method, cfg, benchmark.train, classes.base)
        base = training_stage(
            name=folder / f"base_{self.preset}",
            key=hash_values(keys.base, method.train_base.__qualname__, origin, classes.base),
            produce=produce,
        )
        for content in shot_files:
            count, seed, sampler = (content["info"][key] for key in ("shots", "seed", "sampler"))
            run = folder / f"{count}shot_seed{seed}"
            shots = Stage(
                name=run / "shots",
                key=hash_values(content),
                produce=partial(steps.store_shots, content),
                product=steps.SHOTS_FILE,
            )
            adapted = training_stage(
                name=run / f"{name}_{self.preset}",
                # A packaged base model's key does not cover the shots' pixels.
                key=hash_values(
                    keys.adaptation, name, base.key, shots.key, benchmark.train.fingerprint
                ),
                produce=partial(
                    steps.adapt, method, cfg, base.folder, shots.folder, benchmark.root, seed
                ),
                parents=(base, shots),
            )
            conditions = Conditions(
                benchmark=benchmark.name,
                split=split,
                shots=count,
                setting=self.setting,
                sampler=sampler,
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
            scoring = steps.Scoring(cfg, benchmark.test, benchmark.metric, classes.novel)
            test = Stage(
                name=run / "test",
                key=hash_values(adapted.key, asdict(replace(conditions, overrides=()))),
                produce=partial(
                    steps.score, scoring, conditions, seed, base.folder, shots.key, adapted.folder
                ),
                product=RECORD_FILE,
                parents=(base, adapted),
                scratch=(FAILURE_FILE.name,),
            )
            yield Run(conditions, seed, base, test)


def _refuse_foreign_images(sampler: Sampler, shot_files: Sequence[dict[str, Any]]) -> None:
    """Published files may name images whose content no stage's key covers."""
    benchmark = sampler.benchmark
    for content in shot_files if benchmark.image_folder else ():
        for image in content["images"]:
            if str(benchmark.root / image["file_name"]) not in sampler.by_file:
                raise DapeError(
                    f"The shots {sampler.name} hold {image['file_name']}, which is not a training "
                    f"image of {benchmark.name}."
                )
