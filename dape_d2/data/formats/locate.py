"""Finds the files that annotations name, wherever and however those were saved."""

import os
import re
import unicodedata
from collections.abc import Collection, Iterable
from functools import cached_property
from pathlib import Path

from ...utils.errors import DapeError
from ..images import IMAGE_SUFFIXES

PART_WORDS = {
    "train": "train", "training": "train", "trainval": "trainval", "val": "val", "valid": "val",
    "validation": "val", "test": "test", "testing": "test",
}  # fmt: skip


def part_named(name: str) -> str | None:
    """The part of a data set that a name such as `instances_val2017` stands for."""
    parts = {PART_WORDS[word] for word in re.findall("[a-z]+", name.lower()) if word in PART_WORDS}
    return parts.pop() if len(parts) == 1 else None


def list_files(folder: Path, suffixes: Collection[str], nested: bool = False) -> list[Path]:
    """Sorted files with these suffixes in any case. Hidden ones, like macOS's `._x`, are none."""
    files = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if nested and not name.startswith(".")]
        files += [
            Path(parent, name)
            for name in names
            if os.path.splitext(name)[1].lower() in suffixes and not name.startswith(".")
        ]
    return sorted(files)


def subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("[!.]*") if path.is_dir())


def tails(name: str) -> list[str]:
    """A path from any machine, and then the same with ever fewer of its leading folders."""
    steps = name.strip().replace("\\", "/").split("/")
    return ["/".join(steps[start:]) for start in range(len(steps))]


def fold(name: str) -> str:
    """A file name without what Windows and macOS disregard: case and Unicode composition."""
    return unicodedata.normalize("NFC", name).casefold()


class ImageFinder:
    """Looks in `roots` in turn, and last in the folders within the first."""

    def __init__(self, roots: Iterable[Path], part: str | None = None) -> None:
        self.part = part
        self.home, *others = dict.fromkeys(roots)
        self.roots = [self.home, *filter(Path.is_dir, others)]
        self._listings: dict[str, dict[str, list[Path]]] = {}

    @classmethod
    def near(cls, folder: Path, images: Path | None, name: str = "") -> "ImageFinder":
        """In `images` if that is given, or else in the usual places around annotations.

        Args:
            folder: the one that holds the annotations.
            name: that of the annotations, which their images' folder may share.
        """
        above = Path(os.path.normpath(folder / ".."))
        homes = [images] if images else [
            folder, folder / "images", folder / "JPEGImages", folder / "data",
            above / "images", above / "JPEGImages", above,
        ]  # fmt: skip
        part = part_named(name)
        names = [name, *(word for word in PART_WORDS if PART_WORDS[word] == part)]
        return cls((home / within for home in homes for within in ("", *names)), part)

    def __call__(self, *names: str) -> str:
        """The file of the first name that has one, or else where the first one should be."""
        for name in names:
            if os.path.isfile(file := self.home / name):
                return str(file)
            # A longer path says more than a nearer root, and an exact name more than a like one.
            for search in (self._exact, self._alike):
                for tail in tails(name):
                    # If b/x.jpg is missing, a/x.jpg is not it.
                    within = self._within if "/" in tail or tail == name else []
                    for roots in (*([root] for root in self.roots), within):
                        if found := [file for root in roots for file in search(root, tail)]:
                            return _only(found, name)
        return str(self.home / tails(names[0])[0])

    @cached_property
    def _within(self) -> list[Path]:
        """Parts often number their images alike, so another part's folder is no place to look."""
        folders = subfolders(self.home)
        return [f for f in folders if not self.part or part_named(f.name) in (None, self.part)]

    def _exact(self, root: Path, name: str) -> list[Path]:
        return [root / name] if os.path.isfile(os.path.join(root, name)) else []

    def _alike(self, root: Path, name: str) -> list[Path]:
        """Images of that name but for its case or suffix."""
        folder, name = os.path.split(os.path.join(root, name))
        if folder not in self._listings:
            listing = self._listings[folder] = {}
            for file in list_files(Path(folder), IMAGE_SUFFIXES):
                for key in (file.name, file.stem):
                    listing.setdefault(fold(key), []).append(file)
        listing, (stem, suffix) = self._listings[folder], os.path.splitext(fold(name))
        return listing.get(stem + suffix) or listing.get(stem, []) * (suffix in IMAGE_SUFFIXES)


def _only(files: list[Path], name: str) -> str:
    if len(files) > 1:
        raise DapeError(
            f"The image {name} could be {files[0]} or {files[1]}. "
            "Give --images a folder that holds only the right one."
        )
    return str(files[0])
