"""Running a sweep's jobs on a Slurm cluster, through submitit."""

import logging
import os
import shutil
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import submitit

from dape_d2.utils.errors import DapeError
from dape_d2.utils.files import hash_values
from dape_d2.utils.precision import resolve_precision

from .jobs import Errors, Job, attempt
from .stage import Stage

SECONDS_BETWEEN_LOOKS = 10
MAX_ERRORS = 60
# A network file system may show a job's files only some time after it has ended.
LOOKS_FOR_LATE_FILES = 6
# A job that reaches its time limit is queued again and resumes, this many times at most.
MAX_TIMEOUTS = 100
DEFAULT_MINUTES = 240
# One for training, and the rest for loading.
MAX_CORES = 5

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Task(submitit.helpers.Checkpointable):
    """On pre-emption or timeout it is queued again as it is; its stage resumes by itself."""

    stage: Stage
    setup: Callable[[], object]

    def __call__(self) -> None:
        self.setup()
        if (error := attempt(self.stage)) is not None:
            raise DapeError(error)


@dataclass(frozen=True)
class Slurm:
    """An `Executor`. All jobs are queued at once, so they go on if this process ends.

    Attributes:
        logs: a folder that the nodes share.
        options: sbatch's, such as {"partition": "gpu"}.
        setup: called in each job, to set up logging.
    """

    logs: Path
    options: Mapping[str, str] = field(default_factory=dict)
    setup: Callable[[], object] = logging.basicConfig

    def hardware(self, overrides: Sequence[str]) -> list[str]:
        """GPUs if the partition has any. The precision is fixed here, since nodes may differ."""
        has_gpus = any("gpu" in resources for _, resources in self._nodes)
        wanted = dict(zip(overrides[::2], overrides[1::2]))
        device = wanted.get("MODEL.DEVICE", "cuda" if has_gpus else "cpu")
        precision = resolve_precision("auto", device) if device == "cpu" else "bf16"
        return ["MODEL.DEVICE", device, "MODEL.PRECISION", precision]

    def run(self, jobs: Sequence[Job], device: str) -> Errors:
        queue, ids = _queue(), dict[Path, str]()
        for job in jobs:
            # An earlier command's job for the same stage is taken over.
            folder, name = (
                job.stage.folder,
                f"dape-{hash_values(str(job.stage.folder.resolve()))[:12]}",
            )
            after = ids.get(job.base.folder) if job.base else None
            ids[folder] = queue.get(name) or self._submit(job, name, device, after)
            logger.info("Job %s: %s", ids[folder], folder)
        logger.info("Logs: %s. The jobs go on if you stop this command.", self.logs)
        _wait_for(set(ids.values()))
        for _ in range(LOOKS_FOR_LATE_FILES):
            if not all(job.stage.done for job in jobs):
                time.sleep(SECONDS_BETWEEN_LOOKS)
        return {j.stage.folder: self._cause(ids[j.stage.folder]) for j in jobs if not j.stage.done}

    @cached_property
    def _nodes(self) -> list[tuple[int, str]]:
        """The cores and other resources of each kind of node in the jobs' partitions."""
        wanted = self.options.get("partition", "").split(",")
        lines = map(
            str.split, _ask("sinfo", "--exact", "--noheader", "--format=%P %c %G").splitlines()
        )
        return [
            (int(cores), resources)
            for name, cores, resources in lines
            if (name.rstrip("*") in wanted if any(wanted) else name.endswith("*"))
        ]

    def _submit(self, job: Job, name: str, device: str, after: str | None) -> str:
        cores = min([MAX_CORES, *(cores for cores, _ in self._nodes)])
        options: dict[str, Any] = {"requeue": True, "cpus-per-task": cores}
        if device != "cpu" and not any(key.startswith(("gpus", "gres")) for key in self.options):
            options["gres"] = "gpu:1"
        options |= {key: value or True for key, value in self.options.items()} | {"job-name": name}
        if after:
            conditions = filter(None, [f"afterok:{after}", self.options.get("dependency")])
            options |= {"dependency": ",".join(conditions), "kill-on-invalid-dep": "yes"}
        minutes = self.options.get("time", "")
        executor = submitit.SlurmExecutor(self.logs, max_num_timeout=MAX_TIMEOUTS)
        executor.update_parameters(
            time=int(minutes) if minutes.isdigit() else DEFAULT_MINUTES,
            stderr_to_stdout=True,
            # From Slurm 22.05 to 23.02, srun does not take this from sbatch.
            srun_args=[f"--cpus-per-task={options['cpus-per-task']}"],
            additional_parameters={k.replace("-", "_"): value for k, value in options.items()},
        )
        try:
            return executor.submit(_Task(job.portable(), self.setup)).job_id
        except submitit.core.utils.FailedJobError as error:
            raise DapeError(f"Slurm refused the job for {job.stage.folder}: {error}") from error

    def _cause(self, job_id: str) -> str:
        paths = submitit.core.utils.JobPaths(self.logs, job_id)
        if paths.result_pickle.exists():
            return f"Slurm job {job_id} failed; see {paths.stdout}."
        return f"Slurm job {job_id} was cancelled or killed."


def _queue() -> dict[str, str]:
    """The user's job ids by name. submitit would ask the accounting database, which is optional."""
    text = _ask("squeue", f"--user={os.getuid()}", "--all", "--noheader", "--format=%i %j")
    return {name: id_ for id_, _, name in (line.partition(" ") for line in text.splitlines())}


def _wait_for(ids: set[str]) -> None:
    errors = 0
    while ids:
        time.sleep(SECONDS_BETWEEN_LOOKS)
        try:
            ids, errors = ids & set(_queue().values()), 0
        except DapeError:  # a busy controller must not end a sweep of days
            if (errors := errors + 1) > MAX_ERRORS:
                raise


def _ask(*command: str) -> str:
    if shutil.which(command[0]) is None:
        raise DapeError(f"--slurm needs Slurm's commands, and {command[0]} is not on the PATH.")
    answer = subprocess.run(command, capture_output=True, text=True)
    if answer.returncode:
        raise DapeError(f"{command[0]} failed: {answer.stderr.strip()}")
    return answer.stdout
