"""Side-by-side timing. Each system has its own process, so that peak memory is its own too."""

import importlib
import importlib.util
import multiprocessing
import resource
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch

from ...config import load_config
from ...engine.launch import end_with_parent
from ...utils.errors import DapeError
from ...utils.progress import track
from .dape import Model
from .workload import Job

# These systems are named after their packages.
PEERS = ("transformers", "rfdetr", "ultralytics")
TASKS = ("inference", "training", "attention")
# Each returns an object with a function for each task, from a workload and precision to a `Job`.
Systems = Mapping[str, Callable[[], Any]]


def _model(config: str) -> Model:
    return Model(load_config(config))


SYSTEMS: dict[str, Callable[[], Any]] = {
    "transformers": partial(importlib.import_module, ".transformers", __package__),
    "dape": partial(_model, "coco/dape_r50_1x.yaml"),
    "mask-dape": partial(_model, "coco/mask_dape_r50_1x.yaml"),
}


class Setting(Protocol):
    """What the systems are measured on."""

    @property
    def device(self) -> str: ...

    def precisions(self, task: str) -> list[str]: ...


class Subject(NamedTuple):
    task: str
    system: str
    precision: str


def check_choice(systems: Systems, tasks: Sequence[str], known_tasks: Sequence[str]) -> None:
    if unknown := [task for task in tasks if task not in known_tasks]:
        raise DapeError(f"There is no task {unknown[0]!r}; choose from {', '.join(known_tasks)}.")
    needed = [name for name in systems if name in PEERS] + ["onnxruntime"] * ("exported" in tasks)
    if missing := [name for name in needed if importlib.util.find_spec(name) is None]:
        raise DapeError(f"{missing[0]} is not installed. Run `pip install --upgrade {missing[0]}`.")
    if not any(hasattr(system(), task) for system in systems.values() for task in tasks):
        raise DapeError(f"None of these systems has the task {tasks[0]}.")


def benchmark(
    workload: Setting, systems: Systems, tasks: Sequence[str], repeats: int
) -> Iterator[dict[str, Any]]:
    """A row for each task, each system that has it, and each precision. Ratios are to the first."""
    for task in tasks:
        able = [name for name, system in systems.items() if hasattr(system(), task)]
        if subjects := [Subject(task, name, p) for name in able for p in workload.precisions(task)]:
            yield from summarise(_interleave(workload, systems, subjects, repeats))


def summarise(runs: dict[Subject, list[tuple[float, int]]]) -> list[dict[str, Any]]:
    """Median time and peak memory from (seconds, bytes) pairs; ratios are to the first subject."""
    seconds = {subject: statistics.median(s for s, _ in pairs) for subject, pairs in runs.items()}
    peaks = {subject: max(peak for _, peak in pairs) for subject, pairs in runs.items()}
    baseline = next(iter(runs))
    return [
        subject._asdict()
        | {
            "seconds": seconds[subject],
            "speedup": seconds[baseline] / seconds[subject],
            "peak_gib": peaks[subject] / 2**30,
            "memory_ratio": peaks[subject] / peaks[baseline],
        }
        for subject in runs
    ]


def _interleave(
    workload: Setting, systems: Systems, subjects: Iterable[Subject], repeats: int
) -> dict[Subject, list[tuple[float, int]]]:
    start = partial(ProcessPoolExecutor, 1, multiprocessing.get_context("spawn"), end_with_parent)
    with ExitStack() as stack:
        pools = {s: stack.enter_context(start()) for s in subjects}
        runs: dict[Subject, list[tuple[float, int]]] = {subject: [] for subject in pools}
        for subject in track(list(pools) * (1 + repeats), "Timing"):
            try:
                run = pools[subject].submit(_run_once, workload, systems[subject.system], subject)
                runs[subject].append(run.result())
            except (BrokenProcessPool, torch.OutOfMemoryError) as error:
                raise DapeError(
                    f"{' '.join(subject)} died, probably for want of memory. Try a smaller --size."
                ) from error
    # The first round compiles kernels and warms caches.
    return {subject: pairs[1:] for subject, pairs in runs.items()}


# The job of this process's subject, built on its first run.
_jobs: dict[Subject, Job] = {}


def _run_once(workload: Setting, system: Callable[[], Any], subject: Subject) -> tuple[float, int]:
    """In the subject's process: seconds taken, and peak bytes so far (on a GPU, of its memory)."""
    if subject not in _jobs:
        torch.manual_seed(0)
        _jobs[subject] = getattr(system(), subject.task)(workload, subject.precision)
    job, on_gpu = _jobs[subject], workload.device != "cpu"
    start = time.perf_counter()
    job()
    if on_gpu:
        torch.cuda.synchronize(workload.device)
    seconds = time.perf_counter() - start
    if on_gpu:
        return seconds, torch.cuda.max_memory_allocated(workload.device)
    unit = 1 if sys.platform == "darwin" else 1024
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
