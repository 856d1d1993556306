"""Running a sweep's jobs on this machine, in this process or in one for each GPU."""

import logging
import multiprocessing
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass

from dape_d2.engine.launch import check_processes, end_with_parent, take_share

from .jobs import Errors, Job, attempt

SECONDS_BETWEEN_LOOKS = 0.5

logger = logging.getLogger(__name__)


class _ThisProcess:
    def submit(self, job: Job) -> Future[str | None]:
        future: Future[str | None] = Future()
        future.set_result(attempt(job.stage))
        return future

    def stop(self) -> None:
        pass


class _Worker:
    """A process that is started on demand, and so again if a job kills it."""

    def __init__(self, index: int, count: int, device: str, setup: Callable[[], object]) -> None:
        self.arguments = (index, count, device, setup)
        self.pool: ProcessPoolExecutor | None = None

    def submit(self, job: Job) -> Future[str | None]:
        context = multiprocessing.get_context("spawn")
        self.pool = self.pool or ProcessPoolExecutor(1, context, _prepare, self.arguments)
        try:
            return self.pool.submit(attempt, job.portable())
        except BrokenProcessPool:  # it was killed while idle
            self.stop()
            return self.submit(job)

    def stop(self) -> None:
        if self.pool:
            self.pool.shutdown()
        self.pool = None


def _prepare(index: int, count: int, device: str, setup: Callable[[], object]) -> None:
    setup()
    take_share(index, count, device)
    end_with_parent()


@dataclass(frozen=True)
class Local:
    """An `Executor`.

    Attributes:
        processes: how many jobs run at once, each with a GPU or a share of the cores.
        setup: called in each new process, to set up logging.
    """

    processes: int = 1
    setup: Callable[[], object] = logging.basicConfig

    def hardware(self, overrides: Sequence[str]) -> list[str]:
        return []

    def run(self, jobs: Sequence[Job], device: str) -> Errors:
        workers: list[_ThisProcess | _Worker] = [_ThisProcess()]
        if self.processes > 1:
            check_processes(self.processes, device)
        # After an error on a GPU, its process may be of no further use.
        if self.processes > 1 or device != "cpu":
            workers = [
                _Worker(i, self.processes, device, self.setup) for i in range(self.processes)
            ]
        try:
            return _schedule(jobs, workers)
        finally:
            for worker in workers:
                worker.stop()


def _schedule(jobs: Sequence[Job], workers: Sequence[_ThisProcess | _Worker]) -> Errors:
    """Start jobs in order, passing over those that another command is at, until it is through."""
    waiting, idle, errors = {job.stage.folder: job for job in jobs}, list(workers), Errors()
    running, unfinished, announced = {}, set(waiting), False
    while unfinished:
        for folder, job in list(waiting.items()):
            base = job.base and job.base.folder
            if base in errors:
                unfinished.remove(folder)
                del waiting[folder]
            elif idle and base not in unfinished and not job.stage.busy:
                worker = idle.pop()
                running[worker.submit(waiting.pop(folder))] = (folder, worker)
        if unfinished and not running:
            if not announced:
                logger.info("Waiting for another command, which is at the remaining stages")
            announced = True
            time.sleep(SECONDS_BETWEEN_LOOKS)
        for future in wait(running, SECONDS_BETWEEN_LOOKS, FIRST_COMPLETED).done:
            folder, worker = running.pop(future)
            try:
                error = future.result()
            except BrokenProcessPool:
                error = "Its process was killed, perhaps for want of memory."
            if error is not None:
                worker.stop()
                errors[folder] = error
            unfinished.remove(folder)
            idle.append(worker)
    return errors
