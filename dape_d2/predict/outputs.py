"""The plan of a `dape predict` run: its inputs, and the names of their annotated copies."""

import itertools
import logging
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..data.formats.locate import fold, is_within
from ..evaluation.predictions import PREDICTIONS_FILE
from ..utils.errors import DapeError
from .inputs import IN_OUT, find_media, is_video
from .saving.updates import protect_inputs, saved_paths

# Leaves room for a number and a suffix in the 255 bytes of a name.
MAX_STEM_BYTES = 240
MAX_SKIPPED_LINES = 10
# In `out`, where jobs that share a run work.
SHARES_FOLDER = ".shares"

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    """Paths are text: there may be millions.

    Attributes:
        pictures: by each input's absolute path, the name of its copy in `out`.
        skipped: by path, why a file or folder is not read.
        formats: what is saved besides predictions.json.
        draws: whether the copies are made.
    """

    out: Path
    pictures: dict[str, str]
    skipped: dict[str, str]
    formats: Sequence[str] = ()
    draws: bool = True

    def picture(self, file: str, page: int | None = None) -> str | None:
        """The name in `out` of an input's copy, or of a later page's, if there is to be one."""
        if not self.draws:
            return None
        return f"{self._pages(file)}/{page}.jpg" if page else self.pictures[file]

    def existing(self, file: str) -> Iterator[Path]:
        """What lies where an input's copies go."""
        if not self.draws:
            return
        if os.path.lexists(first := os.path.join(self.out, self.pictures[file])):
            yield Path(first)
        if os.path.isdir(pages := os.path.join(self.out, self._pages(file))):
            yield from (path for path in Path(pages).glob("*.jpg") if path.stem.isdecimal())

    def _pages(self, file: str) -> str:
        return f"{self.pictures[file].removesuffix('.jpg')}.pages"


def plan_outputs(
    inputs: Sequence[Path], out: Path, formats: Sequence[str] = (), draws: bool = True
) -> Plan:
    if os.path.lexists(out) and not out.is_dir():
        raise DapeError(f"{out} is a file, not a folder.")
    files: dict[str, str] = {}  # by their real paths
    skipped: dict[str, str] = {}
    saved = [*saved_paths(out), os.path.realpath(out / SHARES_FOLDER)]
    for path in inputs:
        readable, example = False, ""
        for file, reason in find_media(path, out):
            real = os.path.realpath(file)
            if not reason:
                files.setdefault(file if real == file else real, file)
                readable = True
            elif not any(is_within(real, place) for place in saved):
                skipped[file], example = reason, f" {file} is skipped: {reason}."
        if not readable:
            raise DapeError(f"{path} holds no images or videos.{example}")
    protect_inputs(out, formats, files.values())
    plan = Plan(out, _name_pictures(files.values()), skipped, formats, draws)
    taken = {_identity(path): path for file in plan.pictures for path in plan.existing(file)}
    taken.pop(None, None)
    for file in files if taken else ():
        if path_taken := taken.get(_identity(file)):
            raise DapeError(
                f"{path_taken} is an input, and would be replaced. Choose another --out."
            )
    for file, reason in list(skipped.items()):
        is_result = reason == IN_OUT and _identity(file) in taken
        if is_result or os.path.realpath(file) in files:  # it was also named by itself
            del skipped[file]
    return plan


def log_skipped(plan: Plan) -> None:
    for file, reason in itertools.islice(plan.skipped.items(), MAX_SKIPPED_LINES):
        logger.warning("%s is skipped: %s.", file, reason)
    if (more := len(plan.skipped) - MAX_SKIPPED_LINES) > 0:
        logger.warning("%d more are skipped. %s lists them.", more, PREDICTIONS_FILE)


def _name_pictures(files: Iterable[str]) -> dict[str, str]:
    pictures, taken, tried = {}, set(), Counter[str]()
    for file in files:
        stem = os.path.splitext(os.path.basename(file))[0]
        while len(os.fsencode(stem)) > MAX_STEM_BYTES:
            stem = stem[:-1]
        suffix = ".mp4" if is_video(file) else ".jpg"
        name = plain = stem + suffix
        while fold(name) in taken:
            tried[fold(plain)] += 1
            name = f"{stem}-{tried[fold(plain)] + 1}{suffix}"
        pictures[file] = name
        taken.add(fold(name))
    return pictures


def _identity(path: str | Path) -> tuple[int, int] | None:
    """The same through links, and on file systems that disregard case."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino
