"""The cross-domain benchmark. Its models learn and predict exactly as a user's would."""

import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode

from dape_d2.data.dataset import Dataset
from dape_d2.data.feature_cache import build_feature_cache
from dape_d2.data.formats import read_data
from dape_d2.data.formats.coco import read_coco
from dape_d2.engine.trainer import MODEL_FOLDER
from dape_d2.evaluation.scoring import to_detections
from dape_d2.predict.assessment import find_all
from dape_d2.utils.errors import DapeError
from dape_d2.utils.files import hash_values

from ..config import load_config, load_model_config
from ..heads import GENERAL_HEAD
from ..methods import load_method, method_name
from ..methods.class_maps import METHOD, ClassMaps
from ..pipeline import steps
from ..pipeline.keys import StageInputs, settings_hash
from ..pipeline.leaks import refuse_leaked_images, shared_classes
from ..pipeline.sweep import Run, Sweep, model_folder
from ..protocol.benchmark import Benchmark
from ..protocol.domains import SHOT_FILES
from ..protocol.exact_sampler import ExactSampler
from ..protocol.shots import Request, Sampler
from ..report.record import Conditions
from .adaptation import learn, refuse_superseded
from .examples import choose_examples
from .model import load
from .settings import CROSS_DOMAIN, IN_DOMAIN


class DomainShots(Sampler):
    """Those of a `K_shot.json`, or else those that `dape adapt --shots K` would draw."""

    def __init__(self, benchmark: Benchmark, file: Path | None) -> None:
        super().__init__(benchmark)
        self.file, self.name = file, SHOT_FILES if file else ExactSampler.name

    def choose(self, request: Request) -> Dataset:
        if not self.file:
            chosen = choose_examples(self.pool, self.benchmark.root, request.shots, request.seed)
            return chosen.including(request.classes)
        chosen = read_data(self.file, self.benchmark.root / "train")
        if others := [r["file_name"] for r in chosen.records if r["file_name"] not in self.by_file]:
            raise DapeError(f"{self.file} holds {others[0]}, which is not for training alone.")
        if unknown := [
            n for n, count in chosen.counts().items() if count and n not in request.classes
        ]:
            raise DapeError(f"{self.file} has the class {unknown[0]!r}, which train.json lacks.")
        return chosen.including(request.classes)


@dataclass(frozen=True, kw_only=True)
class DomainSweep(Sweep):
    """
    Attributes:
        others: the data sets beside `benchmark`.
        base: the model that methods start from. class-maps takes it only if it is one of its own,
            and otherwise the packaged general model.
    """

    others: Sequence[Benchmark] = ()

    @cached_property
    def runs(self) -> list[Run]:
        if self.splits != [1] or self.shots_from or self.retrain:
            raise DapeError("A folder of data sets takes no SPLIT, --shots-from or --retrain.")
        if self.sampler not in (None, ExactSampler.name):
            raise DapeError(f"A folder of data sets has no sampler {self.sampler!r}; choose exact.")
        singles = (
            replace(self, benchmark=one, others=()) for one in (self.benchmark, *self.others)
        )
        return [run for single in singles for run in single._plan_runs()]

    def _config(self, source: str, overrides: Sequence[str]) -> CfgNode:
        if not _is_adapt(source):
            return super()._config(source, overrides)
        if self.preset != "lite":
            raise DapeError(f"Here {source} is `dape adapt`, which has no preset {self.preset!r}.")
        refuse_superseded(overrides)
        return load_config(IN_DOMAIN, overrides, source)

    def _draw_shots(self) -> dict[int, list[dict[str, Any]]]:
        benchmark, files = self.benchmark, {} if self.sampler else self.benchmark.shot_files
        classes = benchmark.split(1).classes(self.setting)
        drawn = [
            DomainShots(benchmark, files.get(count)).draw(Request(1, classes, count, seed))
            for count in self.shots
            for seed in self.seeds or range(benchmark.num_seeds)
        ]
        return {1: drawn}

    def _steps(self, source: str) -> tuple[Callable[..., None], Callable[..., None]]:
        own = partial(adapt_as_user, self._overrides[source])
        return own if _is_adapt(source) else steps.adapt, partial(score_as_user, source)

    def _inputs(self, source: str) -> StageInputs:
        """A model is scored as it was saved, so every setting counts for its adaptation."""
        base, adaptation, testing = super()._inputs(source)
        settings = testing.settings_hash
        if _is_adapt(source):
            # The data chooses the recipe, and every setting that is not overridden.
            overrides = self._overrides[source]
            other = settings_hash(load_config(CROSS_DOMAIN, overrides, source))
            settings = hash_values(settings, other, sorted(overrides[::2]))
        return StageInputs(
            base, *(x._replace(settings_hash=settings) for x in (adaptation, testing))
        )

    def _given_base(self, source: str, cfg: CfgNode, split: int) -> Path | None:
        if _is_adapt(source):
            # Beside other methods, --base may be meant for those.
            if not self.base or (len(self.methods) > 1 and not self._is_class_maps(self.base)):
                return Path(cfg.MODEL.WEIGHTS or GENERAL_HEAD)
        elif not self.base:
            raise DapeError(
                f"All classes are novel here, so {method_name(source)} has none to train a base "
                "model on. Name one with --base."
            )
        return super()._given_base(source, cfg, split)

    def _is_class_maps(self, base: Path) -> bool:
        own = next(source for source in self._configs if not _is_adapt(source))
        found = load_model_config(model_folder(base), method=own).MODEL.META_ARCHITECTURE
        return found == ClassMaps.__name__

    def _refuse_leaks(self, weights: Path, split: int) -> None:
        """Classes that the base model knows are recorded instead."""
        refuse_leaked_images(weights, self.benchmark)

    def _folders(self, split: int) -> tuple[Path, Path]:
        return self.out, self.out / str(self.benchmark.dataset)


def _is_adapt(source: str) -> bool:
    return load_method(source) is METHOD


def adapt_as_user(
    overrides: Sequence[str],
    method: str,
    cfg: CfgNode,
    base: Path,
    shots: Path,
    root: Path,
    class_ids: Mapping[str, int | str],
    seed: int,
    folder: Path,
) -> None:
    """In the place of `steps.adapt`."""
    dataset = read_coco(file := shots / steps.SHOTS_FILE, root)
    ids = tuple(class_ids[name] for name in dataset.classes) if class_ids else None
    examples = choose_examples(replace(dataset, class_ids=ids), file, None, seed)
    shutil.rmtree(out := folder / MODEL_FOLDER, ignore_errors=True)
    learn(examples, [*overrides, "MODEL.WEIGHTS", str(base / MODEL_FOLDER)], seed, out)


def score_as_user(
    method: str,
    scoring: steps.Scoring,
    conditions: Conditions,
    seed: int,
    base: Path,
    shots_hash: str,
    adapted: Path,
    folder: Path,
) -> None:
    """In the place of `steps.score`. A class that the model lacks scores zero."""
    cfg, test = scoring.cfg, scoring.test
    predictor = load(adapted / MODEL_FOLDER, ["MODEL.DEVICE", cfg.MODEL.DEVICE], method)
    predictor.cache = build_feature_cache(predictor.cfg)
    detections = to_detections(test, [row for row, _ in find_all(predictor, test)])
    shared = shared_classes(base / MODEL_FOLDER, test.classes)
    scoring = scoring._replace(cfg=predictor.cfg, novel=test.classes)
    steps.record(scoring, detections, conditions, seed, base, shots_hash, folder, shared)
