"""A unit of work whose output folder is named by its inputs."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Stage:
    """
    Attributes:
        name: where the output goes; the folder's name adds the key.
        key: a hash of everything that the output depends on, the parents' keys included.
        produce: fills the folder. After an interruption it is called again on what it left.
    """

    name: Path
    key: str
    produce: Callable[[Path], None]
    parents: tuple["Stage", ...] = ()

    @property
    def folder(self) -> Path:
        return self.name.with_name(f"{self.name.name}-{self.key[:12]}")

    @property
    def done(self) -> bool:
        return (self.folder / ".done").exists()

    def run(self) -> None:
        """Produce the output, and first those of the parents, unless it is there."""
        if self.done:
            return
        for parent in self.parents:
            parent.run()
        self.folder.mkdir(parents=True, exist_ok=True)
        with FileLock(self.folder / ".lock"):
            if not self.done:
                logger.info("Running %s", self.folder)
                self.produce(self.folder)
                (self.folder / ".done").touch()


def with_ancestors(stages: Iterable[Stage]) -> list[Stage]:
    """The stages and the ancestors that they still need, each once, in the order of running."""
    ordered: dict[Path, Stage] = {}
    for stage in stages:
        for needed in [*with_ancestors(() if stage.done else stage.parents), stage]:
            ordered.setdefault(needed.folder, needed)
    return list(ordered.values())
