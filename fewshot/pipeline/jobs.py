"""The units that a sweep hands out: each base model, and each run that builds on one."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, Protocol

from dape_d2.utils.errors import DapeError, explain

from .stage import Stage

# Why jobs failed, by their stage's folder. Those whose base failed need not be listed.
Errors = dict[Path, str]

logger = logging.getLogger(__name__)


class Job(NamedTuple):
    """A stage with those of its ancestors that no other job runs, after `base` if there is one."""

    stage: Stage
    base: Stage | None = None

    def portable(self) -> Stage:
        """The stage for another process, without base training and all the data that it holds."""

        def strip(stage: Stage) -> Stage:
            if self.base and stage.folder == self.base.folder:
                return replace(stage, produce=_refuse)
            return replace(stage, parents=tuple(map(strip, stage.parents)))

        return strip(self.stage)


class Executor(Protocol):
    def hardware(self, overrides: Sequence[str]) -> list[str]:
        """Config keys and values that describe where jobs run, if that is not this machine."""

    def run(self, jobs: Sequence[Job], device: str) -> Errors:
        """Run the jobs, which come after their bases. One that fails stops no other."""


def attempt(stage: Stage) -> str | None:
    """Run the stage, and return why it failed if it did."""
    try:
        stage.run()
    except Exception as error:
        known = explain(error)
        message = known or f"{type(error).__name__}: {error}"
        logger.error("%s failed: %s", stage.folder, message, exc_info=not known)
        return message
    return None


def _refuse(folder: Path) -> None:
    raise DapeError(f"The base model in {folder} is not finished.")
