"""Every file of a data set, and what became of it: used, plainly irrelevant, or named."""

import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Any

from ...utils.errors import DapeError
from ..problems import Problem
from .kinds import FORMATS, Kind, describe, kind_by_content, kind_by_name
from .locate import image_key, is_within, steps_below
from .part_names import is_plain, part_named, part_of

USED, IGNORED, UNUSED = "used", "ignored", "unused"
NOT_ENTERED = ("__MACOSX", "__pycache__", "node_modules", "site-packages", "@eaDir")
RUNS = re.compile(r"/runs/(detect|obb|pose|segment|(test|train|val)/exp\d*)$")
WHY_UNUSED = {
    Kind.IMAGE: "no annotation mentions it",
    Kind.LIST: "it does not say which of the labelled images are for training or testing",
    Kind.NAMES: "the classes are named elsewhere",
    Kind.YAML: "another YAML describes the data",
}


class Inventory:
    """Paths are absolute, and strings: a data set may have a million.

    Attributes:
        base: the folder that holds everything.
        kinds: of each file, in the order of their paths.
    """

    def __init__(self, base: Path) -> None:
        self.base = os.path.abspath(base)
        self.kinds: dict[str, Kind] = {}
        self._status: dict[str, str] = {}
        self._reasons: dict[str, str] = {}
        self._walked: set[str] = set()
        self._image_keys: set[str] = set()

    def add(self, *paths: Path, only: Collection[Kind] = tuple(Kind)) -> None:
        """Take in files, and whatever is in folders that were not yet walked."""
        unknown, found = [], {}
        for path in map(os.path.abspath, paths):
            is_folder = os.path.isdir(path)
            self.base = os.path.commonpath([self.base, path if is_folder else Path(path).parent])
            for file in self._walk(path, ()) if is_folder else [path]:
                folder, name = os.path.split(file)
                if (kind := kind_by_name(name, os.path.basename(folder))) is None:
                    unknown.append(file)
                    continue
                found[file] = kind
                if kind is Kind.IMAGE:
                    self._image_keys.add(image_key(name))
        for file in unknown if {*only} != {Kind.IMAGE} else ():
            found[file] = self._look_into(file)
        # An empty file without an image is a label file only among others.
        labels = [file for file in unknown if found.get(file) is Kind.YOLO]
        lone = {file for file in labels if not (self._has_image(file) or os.path.getsize(file))}
        homes = {os.path.dirname(file) for file in labels if file not in lone}
        found |= {file: Kind.OTHER for file in lone if os.path.dirname(file) not in homes}
        self.kinds |= {file: found[file] for file in sorted(found) if found[file] in only}

    def _walk(self, folder: str, above: tuple[str, ...]) -> Iterator[str]:
        """Follows links, which often stand for a folder of images, but never in a circle."""
        real = os.path.realpath(folder)
        if folder in self._walked or any(is_within(other, real) for other in above):
            return
        self._walked.add(folder)
        try:
            with os.scandir(folder) as listing:
                items = [(item.path, item.name, item.is_dir()) for item in listing]
        except OSError as error:
            if not above:
                raise DapeError(f"{folder}: {error.strerror}.") from error
            self._reasons[folder] = str(error.strerror).lower()
            yield folder
            return
        for path, name, is_folder in items:
            if is_folder and RUNS.search(path):
                self._reasons[path] = (
                    "it holds a YOLO run's output, which is read only if you name it"
                )
                yield path
            elif is_folder and not name.startswith(".") and name not in NOT_ENTERED:
                yield from self._walk(path, (*above, real))
            else:
                yield path

    def _look_into(self, file: str) -> Kind:
        name = os.path.basename(file)
        if name in NOT_ENTERED:
            return Kind.IRRELEVANT
        if not os.path.isfile(file):  # opening a pipe would wait for ever
            self._reasons.setdefault(file, "it is a broken link, or no plain file")
            return Kind.OTHER
        try:
            return kind_by_content(file, lambda name: image_key(name) in self._image_keys)
        except OSError as error:
            raise DapeError(f"{file}: {error.strerror}.") from error

    def _has_image(self, file: str) -> bool:
        return image_key(os.path.splitext(file)[0]) in self._image_keys

    def of(self, *kinds: Kind) -> list[str]:
        return [file for file, kind in self.kinds.items() if kind in kinds]

    def steps(self, path: str) -> list[str]:
        """The names on the way from the base to a path, or none if it lies outside."""
        return steps_below(path, self.base)

    @cached_property
    def core(self) -> str:
        """The base without folders that merely wrap the data, and may be called test_drive."""
        folders = {os.path.dirname(file) for file in self.of(*FORMATS, Kind.IMAGE, Kind.LIST)}
        steps = self.steps(os.path.commonpath([*folders])) if folders else []
        wrappers = takewhile(lambda step: not (is_plain(step) and part_named(step)), steps)
        return os.path.join(self.base, *wrappers)

    def part_at(self, path: str) -> str | None:
        """The part that a folder lies in, or that a file's path without its suffix names."""
        return part_of(steps_below(path, self.core))

    def use(self, files: Iterable[str]) -> None:
        self._status.update(dict.fromkeys(files, USED))

    def ignore(self, files: Iterable[str]) -> None:
        """Those that are not used are of no concern to the user."""
        for file in files:
            self._status.setdefault(file, IGNORED)

    def explain(self, file: str, reason: str) -> None:
        """Why a file is unused, should it remain so."""
        self._reasons.setdefault(file, reason)

    def status(self, file: str) -> str:
        return self._status.get(file, IGNORED if self.kinds[file] is Kind.IRRELEVANT else UNUSED)

    def reason(self, file: str) -> str:
        if file in self._reasons:
            return self._reasons[file]
        if (kind := self.kinds[file]) in FORMATS:
            return "it describes no image"
        return WHY_UNUSED.get(kind) or f"it is {describe(file) or 'of no format that DAPE reads'}"

    def problems(self) -> list[Problem]:
        """One for each unused file."""
        return [
            Problem(
                "unused_image" if kind is Kind.IMAGE else "unused_file",
                file,
                f"{file} is not used: {self.reason(file)}.",
            )
            for file, kind in self.kinds.items()
            if self.status(file) == UNUSED
        ]

    def summary(self) -> list[dict[str, Any]]:
        """How many files of each kind and status each folder has."""
        counts = Counter(
            (os.path.dirname(file), str(kind), self.status(file))
            for file, kind in self.kinds.items()
        )
        return [
            {"folder": "/".join(self.steps(folder)) or ".", "kind": kind, "status": s, "count": n}
            for (folder, kind, s), n in sorted(counts.items())
        ]
