"""Running a sweep's jobs on a Slurm cluster, through submitit."""

import logging
import shutil
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import submitit

from dape_d2.errors import DapeError
from dape_d2.precision import resolve_precision

from .jobs import Errors, Job, attempt
from .stage import Stage

SECONDS_BETWEEN_LOOKS = 10
# A job that reaches its time limit is queued again and resumes, this many times at most.
MAX_TIMEOUTS = 100
DEFAULT_MINUTES = 240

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
        partition = (
            ["--partition", self.options["partition"]] if "partition" in self.options else []
        )
        has_gpus = "gpu" in _ask("sinfo", "--noheader", "--format=%G", *partition)
        wanted = dict(zip(overrides[::2], overrides[1::2]))
        device = wanted.get("MODEL.DEVICE", "cuda" if has_gpus else "cpu")
        precision = resolve_precision("auto", device) if device == "cpu" else "bf16"
        return ["MODEL.DEVICE", device, "MODEL.PRECISION", precision]

    def run(self, jobs: Sequence[Job], device: str) -> Errors:
        queued: dict[Path, Any] = {}
        for job in jobs:
            after = queued.get(job.base.folder) if job.base else None
            queued[job.stage.folder] = self._submit(job, device, after)
            logger.info("Job %s: %s", queued[job.stage.folder].job_id, job.stage.folder)
        logger.info("Logs: %s. The jobs go on if you stop this command.", self.logs)
        ids = {job.job_id for job in queued.values()}
        # From the queue itself: submitit would ask the accounting database, which is optional.
        while ids:
            time.sleep(SECONDS_BETWEEN_LOOKS)
            try:
                ids &= set(_ask("squeue", "--me", "--all", "--noheader", "--format=%i").split())
            except DapeError as error:  # a busy controller must not end a sweep of days
                logger.warning("%s", error)
        failed = (job.stage.folder for job in jobs if not job.stage.done)
        return {folder: _cause(queued[folder]) for folder in failed}

    def _submit(self, job: Job, device: str, after: Any) -> Any:
        options: dict[str, Any] = {"requeue": True}
        if device != "cpu" and not any(key.startswith(("gpus", "gres")) for key in self.options):
            options["gres"] = "gpu:1"
        if after:
            options |= {"dependency": f"afterok:{after.job_id}", "kill-on-invalid-dep": "yes"}
        options |= {key: value or True for key, value in self.options.items()}
        executor = submitit.SlurmExecutor(self.logs, max_num_timeout=MAX_TIMEOUTS)
        executor.update_parameters(
            job_name="dape",
            time=DEFAULT_MINUTES,
            stderr_to_stdout=True,
            additional_parameters={k.replace("-", "_"): value for k, value in options.items()},
        )
        try:
            return executor.submit(_Task(job.portable(), self.setup))
        except submitit.core.utils.FailedJobError as error:
            raise DapeError(f"Slurm refused the job for {job.stage.folder}: {error}") from error


def _ask(*command: str) -> str:
    if shutil.which(command[0]) is None:
        raise DapeError(f"--slurm needs Slurm's commands, and {command[0]} is not on the PATH.")
    answer = subprocess.run(command, capture_output=True, text=True)
    if answer.returncode:
        raise DapeError(f"{command[0]} failed: {answer.stderr.strip()}")
    return answer.stdout


def _cause(job: Any) -> str:
    if job.paths.result_pickle.exists():
        return f"Slurm job {job.job_id} failed; see {job.paths.stdout}."
    return f"Slurm job {job.job_id} was cancelled or killed."
