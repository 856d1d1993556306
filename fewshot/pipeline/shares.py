"""`predict` and `eval` as several jobs, which an `Executor` runs like those of a sweep."""

import json
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from dape_d2.data.dataset import Dataset
from dape_d2.evaluation.predictions import PREDICTIONS_FILE
from dape_d2.predict.assessment import Finding, find_all
from dape_d2.predict.media import Annotator, hash_model
from dape_d2.predict.outputs import SHARES_FOLDER, Plan
from dape_d2.predict.predictor import Predictor
from dape_d2.utils.errors import DapeError
from dape_d2.utils.files import cache_root, hash_values, write_json

from .jobs import Executor, Job
from .stage import Stage

FINDINGS_FILE = "findings.json"


@dataclass(frozen=True)
class Shares:
    """The jobs take the inputs in turns. Each resumes by itself.

    Attributes:
        load: gives the predictor in a job's process, so it must pickle.
        device: that of its model.
    """

    executor: Executor
    count: int
    load: Callable[[], Predictor]
    device: str

    def annotate(self, annotator: Annotator, plan: Plan, done: set[str]) -> list[Plan]:
        """For `Annotator.run`."""
        stages, plans, settings = [], [], annotator.settings(plan)
        for files in self._split([*plan.pictures]):
            # Not by what is done, which changes as the jobs' results are taken in.
            key = hash_values(settings, [(x, plan.pictures[x], _stamp(x)) for x in files])
            if not (todo := {file: plan.pictures[file] for file in files if file not in done}):
                continue
            own = Plan(plan.out.absolute() / SHARES_FOLDER, todo, {}, draws=plan.draws)
            work = partial(_annotate, self.load, annotator.threshold, annotator.tiles, own)
            stages.append(_stage(own.out, key, work, PREDICTIONS_FILE))
            plans.append(replace(own, out=stages[-1].folder))
        self._run(stages)
        return plans

    def find_all(self, predictor: Predictor, dataset: Dataset, tiles: bool) -> list[Finding]:
        """As the function of that name. The jobs leave their results in the cache."""
        stages, model = [], (hash_model(predictor), predictor.wanted, tiles)
        for records in self._split(dataset.records):
            own = replace(dataset, records=records)
            work = partial(_find_all, self.load, own, tiles)
            key = hash_values(model, own.fingerprint)
            stages.append(_stage(cache_root().absolute() / "eval", key, work, FINDINGS_FILE))
        self._run(stages)
        findings = [
            Finding((share + image * self.count, *row), runner_up)
            for share, stage in enumerate(stages)
            for (image, *row), runner_up in json.loads((stage.folder / FINDINGS_FILE).read_bytes())
        ]
        for stage in stages:
            shutil.rmtree(stage.folder, ignore_errors=True)
        return sorted(findings, key=lambda finding: finding.row[0])

    def _split[T](self, items: Sequence[T]) -> Iterator[list[T]]:
        return ([*items[start :: self.count]] for start in range(min(self.count, len(items))))

    def _run(self, stages: Sequence[Stage]) -> None:
        jobs = [Job(stage) for stage in stages if not stage.done]
        if jobs and (errors := self.executor.run(jobs, self.device)):
            raise DapeError(
                f"{len(errors)} of {len(stages)} jobs failed; run the same command to go on. "
                f"The first: {next(iter(errors.values()))}"
            )


def _stage(folder: Path, key: str, produce: Callable[[Path], None], product: str) -> Stage:
    return Stage(name=folder / "share", key=key, produce=produce, product=Path(product))


def _stamp(file: str) -> tuple[int, int] | None:
    """It changes with the file. A missing one is for its job to report."""
    try:
        return (status := os.stat(file)).st_size, status.st_mtime_ns
    except OSError:
        return None


def _annotate(
    load: Callable[[], Predictor], threshold: float, tiles: bool, plan: Plan, folder: Path
) -> None:
    Annotator(load(), threshold, tiles).run(replace(plan, out=folder), overwrite=True)


def _find_all(load: Callable[[], Predictor], dataset: Dataset, tiles: bool, folder: Path) -> None:
    write_json(folder / FINDINGS_FILE, find_all(load(), dataset, tiles))
