"""A unit of work whose output folder is named by its inputs."""

import logging
import shutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from dape_d2.utils.files import hash_file, hash_file_once, write_text

# The first holds the parents' digests from when work began; the second, the stage's own.
PARENTS_FILE, DONE_FILE = ".parents", ".done"

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Stage:
    """
    Attributes:
        name: where the output goes; the folder's name adds the key.
        key: a hash of everything that the output depends on, the parents' keys included.
        produce: fills the folder. After an interruption it is called again on what it left.
        product: the file in the folder that later stages build on.
        scratch: patterns of files that serve only to resume.
    """

    name: Path
    key: str
    produce: Callable[[Path], None]
    product: Path
    parents: tuple["Stage", ...] = ()
    scratch: tuple[str, ...] = ()

    @property
    def folder(self) -> Path:
        return self.name.with_name(f"{self.name.name}-{self.key[:12]}")

    @property
    def digest(self) -> str | None:
        """The hash that the product had when the stage finished."""
        return self._read(DONE_FILE)

    @property
    def done(self) -> bool:
        return self._is_intact() and all(p.done for p in self.parents) and self._is_current()

    @property
    def busy(self) -> bool:
        """Whether another process is at this stage or an ancestor."""
        try:
            if self.folder.exists():
                with self._lock().acquire(blocking=False):
                    pass
        except Timeout:
            return True
        return any(parent.busy for parent in self.parents)

    def run(self) -> None:
        """Produce the output, and first those of the parents, unless it is there."""
        if self.done:
            return
        for parent in self.parents:
            parent.run()
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        with self._lock():
            if self.done:
                return
            # It has been damaged since it finished, or a parent was run again and came out
            # differently, as training on a GPU may.
            if self.folder.exists() and (self.digest is not None or not self._is_current()):
                shutil.rmtree(self.folder)
            # What a killed process was in the middle of.
            for path in [self.folder / self.product, *self.folder.rglob(".*.tmp")]:
                path.unlink(missing_ok=True)
            write_text(self.folder / PARENTS_FILE, self._parent_digests())
            logger.info("Running %s", self.folder)
            self.produce(self.folder)
            write_text(self.folder / DONE_FILE, hash_file(self.folder / self.product))
            for path in [path for pattern in self.scratch for path in self.folder.glob(pattern)]:
                path.unlink()

    def _lock(self) -> FileLock:
        return FileLock(self.folder.with_name(f".{self.folder.name}.lock"))

    def _parent_digests(self) -> str:
        return "".join(f"{parent.digest}\n" for parent in self.parents)

    def _is_intact(self) -> bool:
        product = self.folder / self.product
        return bool(self.digest) and product.exists() and self.digest == hash_file_once(product)

    def _is_current(self) -> bool:
        return self._read(PARENTS_FILE) == self._parent_digests()

    def _read(self, name: str) -> str | None:
        return (self.folder / name).read_text() if (self.folder / name).exists() else None


def with_ancestors(stages: Iterable[Stage]) -> list[Stage]:
    """The stages and their ancestors, each once, in the order of running."""
    ordered: dict[Path, Stage] = {}
    for stage in stages:
        for needed in [*with_ancestors(stage.parents), stage]:
            ordered.setdefault(needed.folder, needed)
    return list(ordered.values())
