"""Methods x splits x shots x seeds, as a graph of stages."""

import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

from detectron2.config import CfgNode

from dape_d2.config.keys import flatten
from dape_d2.engine.trainer import MODEL_FOLDER
from dape_d2.utils.errors import DapeError
from dape_d2.utils.files import hash_file, hash_values
from dape_d2.weights import read_manifest, weights_file

from ..config import fewshot_defaults, load_model_config, method_config
from ..heads import FOLDER as HEADS
from ..heads import shipped_head
from ..methods import load_method, method_name, method_source
from ..protocol.benchmark import Benchmark
from ..protocol.samplers import build_sampler
from ..protocol.shots import Request, Sampler
from ..report.record import FAILURE_FILE, RECORD_FILE, Conditions, Failure, Outcome, Result
from . import steps
from .jobs import Executor, Job
from .keys import StageInputs, backbone_hash, same_base_recipe, stage_inputs, trains_plainly
from .leaks import refuse_leaked_classes, refuse_leaked_images
from .local import Local
from .stage import Stage

logger = logging.getLogger(__name__)


class Run(NamedTuple):
    conditions: Conditions
    seed: int
    base: Stage
    test: Stage


@dataclass(frozen=True, kw_only=True)
class Sweep:
    """
    Attributes:
        methods: the names of ours, or the paths or import names of other modules.
        seeds: by default, the sampler's.
        setting: "generalized" adapts to and tests all classes; "novel", the novel ones alone.
        sampler, shots_from: where shots come from, if not from the exact sampler.
        retrain: train the base model even where the package has it.
        base: a model to keep as the base model, whatever settings and code made it.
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
    base: Path | None = None
    overrides: Sequence[str] = ()
    executor: Executor = field(default_factory=Local)

    @cached_property
    def runs(self) -> list[Run]:
        """Planning reads the data and draws the shots; it writes nothing."""
        return self._plan_runs()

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
        device = next(iter(self._configs.values())).MODEL.DEVICE
        errors = self.executor.run(list(jobs.values()), device) if jobs else {}
        outcomes: list[Outcome] = []
        for conditions, seed, base, test in self.runs:
            if test.done:
                _forget_failures(test.folder.parent, conditions)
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

    def _plan_runs(self) -> list[Run]:
        self.benchmark.require_everything()
        inputs = {source: self._inputs(source) for source in self._configs}
        read = {key for own in inputs.values() for key in flatten(own.testing.cfg)}
        if unread := ({*self.overrides[::2]} & {*flatten(fewshot_defaults())}) - read:
            logger.warning("No method of this sweep reads %s.", ", ".join(sorted(unread)))
        shot_files = self._draw_shots()
        return [
            run
            for source, split in itertools.product(inputs, self.splits)
            for run in self._plan(source, inputs[source], split, shot_files[split])
        ]

    @cached_property
    def _overrides(self) -> dict[str, list[str]]:
        """By each method's source. The keys of a researcher's module are unknown to the others."""
        sources = list(dict.fromkeys(map(method_source, self.methods)))
        if len({*map(method_name, sources)}) < len(sources):
            raise DapeError(f"Two of the methods {', '.join(sources)} have one name.")
        pairs = [*itertools.batched([*self.executor.hardware(self.overrides), *self.overrides], 2)]
        keys = {source: {*flatten(fewshot_defaults(source))} for source in sources}
        known = set().union(*keys.values())
        return {
            source: [word for pair in pairs if pair[0] not in known - own for word in pair]
            for source, own in keys.items()
        }

    @cached_property
    def _configs(self) -> dict[str, CfgNode]:
        return {source: self._config(source, own) for source, own in self._overrides.items()}

    def _config(self, source: str, overrides: Sequence[str]) -> CfgNode:
        return method_config(source, self.preset, overrides, self.benchmark.family)

    def _steps(self, source: str) -> tuple[Callable[..., None], Callable[..., None]]:
        """Those that adapt and score."""
        return steps.adapt, steps.score

    def _inputs(self, source: str) -> StageInputs:
        return stage_inputs(
            self._configs[source], source, self.benchmark.metric, *self._steps(source)
        )

    def _folders(self, split: int) -> tuple[Path, Path]:
        """Of the base models, and of the runs."""
        return (self.out / f"split{split}",) * 2

    def _refuse_leaks(self, weights: Path, split: int) -> None:
        refuse_leaked_classes(weights, self.benchmark.split(split).novel, len(self.splits))
        refuse_leaked_images(weights, self.benchmark)

    def _draw_shots(self) -> dict[int, list[dict[str, Any]]]:
        """The content of each split's shot files."""
        sampler, drawn = build_sampler(self.benchmark, self.sampler, self.shots_from), {}
        for split in self.splits:
            classes = self.benchmark.split(split).classes(self.setting)
            cells = itertools.product(self.shots, self.seeds or sampler.default_seeds(split))
            drawn[split] = [sampler.draw(Request(split, classes, *cell)) for cell in cells]
        _refuse_foreign_images(sampler, [file for files in drawn.values() for file in files])
        return drawn

    def _given_base(self, source: str, cfg: CfgNode, split: int) -> Path | None:
        """The user's base model, or else the packaged one, unless a setting asks for another."""
        if self.base:
            return _kept_base(self.base, source, cfg)
        head = shipped_head(self.benchmark.name, split)
        if self.retrain or not (head and self.benchmark.family):
            return None
        if not (
            trains_plainly(load_method(source)) and same_base_recipe(cfg, load_model_config(head))
        ):
            return None
        other = cfg.MODEL.TIMM.FILE and backbone_hash(cfg) != read_manifest(head)["backbone_hash"]
        return None if other else head

    def _plan(
        self, source: str, inputs: StageInputs, split: int, shot_files: Sequence[dict[str, Any]]
    ) -> Iterator[Run]:
        benchmark, name, cfg = self.benchmark, method_name(source), self._configs[source]
        classes, (bases, folder) = benchmark.split(split), self._folders(split)
        adapt_step, score_step = self._steps(source)
        training, adaptation, testing = inputs
        ids = dict(zip(benchmark.train.classes, benchmark.train.class_ids or ()))

        given = self._given_base(source, cfg, split)
        for weights in filter(None, (cfg.MODEL.WEIGHTS, cfg.MODEL.FOLDER, given)):
            self._refuse_leaks(Path(weights), split)
        training_stage = partial(Stage, product=steps.MODEL_FILE, scratch=steps.CHECKPOINTS)
        base_stage = partial(training_stage, name=bases / f"base_{self.preset}")
        if given:
            key = hash_values(hash_file(weights_file(given)), read_manifest(given)["classes"])
            base = base_stage(key=key, produce=partial(steps.copy_base, given))
        else:
            train = partial(steps.train_base, source, training.cfg, benchmark.train, classes.base)
            key = hash_values(training.key, benchmark.train.fingerprint, classes.base, ids)
            base = base_stage(key=key, produce=training.guarded(source, train))
        code = hash_values(
            not given and training.code_hash, adaptation.code_hash, testing.code_hash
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
            adapt = partial(
                adapt_step,
                source,
                adaptation.cfg,
                base.folder,
                shots.folder,
                benchmark.root,
                ids,
                seed,
            )
            adapted = training_stage(
                name=run / f"{name}_{self.preset}",
                # A given base model's key does not cover the shots' pixels.
                key=hash_values(
                    adaptation.key, base.key, shots.key, benchmark.train.fingerprint, ids
                ),
                produce=adaptation.guarded(source, adapt),
                parents=(base, shots),
            )
            conditions = Conditions(
                benchmark=benchmark.name,
                dataset=benchmark.dataset,
                part=benchmark.part,
                split=split,
                shots=count,
                setting=self.setting,
                sampler=sampler,
                method=name,
                preset=self.preset,
                backbone=cfg.MODEL.TIMM.NAME,
                pretrained=bool(cfg.MODEL.TIMM.PRETRAINED or cfg.MODEL.TIMM.FILE),
                overrides=tuple(self.overrides),
                config=testing.settings_hash,
                code=code,
                base="trained" if not given else "packaged" if given.parent == HEADS else "kept",
                metric=benchmark.metric.__name__,
                test_images=len(benchmark.test.records),
                test_set=benchmark.test.fingerprint,
            )
            scoring = steps.Scoring(testing.cfg, benchmark.test, benchmark.metric, classes.novel)
            score = partial(
                score_step, scoring, conditions, seed, base.folder, shots.key, adapted.folder
            )
            test = Stage(
                name=run / "test",
                key=hash_values(adapted.key, asdict(replace(conditions, overrides=()))),
                produce=testing.guarded(source, score),
                product=RECORD_FILE,
                parents=(base, adapted),
                scratch=(FAILURE_FILE.name,),
            )
            yield Run(conditions, seed, base, test)


def _forget_failures(run: Path, conditions: Conditions) -> None:
    """Also those of earlier code, which has since been mended."""
    for file in run.glob(f"*/{FAILURE_FILE}"):
        with suppress(DapeError):
            if replace(Failure.read(file).conditions, code=conditions.code) == conditions:
                file.unlink(missing_ok=True)


def model_folder(path: Path) -> Path:
    """`path` is a model folder, or a base stage's."""
    return path / MODEL_FOLDER if (path / MODEL_FOLDER).is_dir() else path


def _kept_base(path: Path, source: str, cfg: CfgNode) -> Path:
    folder = model_folder(path)
    found = load_model_config(folder, method=source).MODEL.META_ARCHITECTURE
    if found != (wanted := cfg.MODEL.META_ARCHITECTURE):
        raise DapeError(f"{path} is a {found}, but {method_name(source)} starts from a {wanted}.")
    return folder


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
