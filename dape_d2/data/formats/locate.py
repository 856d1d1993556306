"""Finds the files that annotations name, wherever and however those were saved."""

import os
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from pathlib import Path

from ...utils.errors import DapeError
from ..images import IMAGE_SUFFIXES
from .part_names import PART_WORDS, conflict, is_plain, part_named, part_of

IMAGE_FOLDERS = ("images", "jpegimages", "imgs")
LABEL_FOLDERS = ("labels", "annotations", "annots")
MANY_ALIKE = 8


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


def image_key(name: str) -> str:
    """What is left of an image's name or path after a move, a conversion or a change of case."""
    name = fold(name.strip().replace("\\", "/").rpartition("/")[2])
    stem, dot, suffix = name.rpartition(".")
    return stem if dot + suffix in IMAGE_SUFFIXES else name


def folders_of(name: str) -> list[str]:
    """The folders that a path from any machine names."""
    return [step for step in name.replace("\\", "/").split("/")[:-1] if step.strip(".")]


def shared(one: Iterable[str], other: Iterable[str]) -> int:
    """How many leading steps two paths have in common."""
    count = 0
    for mine, theirs in zip(one, other):
        if mine != theirs and fold(mine) != fold(theirs):
            break
        count += 1
    return count


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(os.path.join(folder, ""))


def steps_below(path: str, folder: str) -> list[str]:
    prefix = os.path.join(folder, "")
    return path[len(prefix) :].split(os.sep) if path.startswith(prefix) else []


def twins(path: Path, old: Sequence[str], new: Sequence[str]) -> list[Path]:
    """What exists with a `new` name for the last `old` one: images/train <-> labels/train."""
    for folder in (path, *path.parents):
        if folder.name.lower() in old:
            others = (f for f in subfolders(folder.parent) if f.name.lower() in new)
            return [twin for f in others if (twin := f / path.relative_to(folder)).exists()]
    return []


class ImageIndex:
    """Finds, among known images, the one that lies where an annotation file suggests."""

    def __init__(self, files: Iterable[str], *bases: str) -> None:
        """`bases` hold the images and the annotations. Folders above them tell nothing."""
        self._bases, self._files = bases, dict[str, list[str]]()
        self._places: dict[str, tuple[list[str], frozenset[str], str | None]] = {}
        # The frames of a thousand videos share their names, and are not all compared.
        self._nearby: dict[tuple[str, str | frozenset[str]], list[str]] = {}
        for file in files:
            self._files.setdefault(image_key(file), []).append(file)
        for key, alike in self._files.items():
            for file in alike if len(alike) > MANY_ALIKE else ():
                folder = os.path.dirname(file)
                for place in (fold(os.path.basename(folder)), self._place(folder)[1]):
                    self._nearby.setdefault((key, place), []).append(file)

    def _place(self, folder: str) -> tuple[list[str], frozenset[str], str | None]:
        """The steps to a folder, those of them that tell it from others, and its part."""
        if folder not in self._places:
            base = next((base for base in self._bases if is_within(folder, base)), folder)
            steps = steps_below(folder, base)
            telling = {fold(s) for s in steps if not is_plain(s) or any(map(str.isdigit, s))}
            telling |= {part for step in steps if is_plain(step) and (part := part_named(step))}
            self._places[folder] = steps, frozenset(telling), part_of(steps)
        return self._places[folder]

    def find(self, name: str, origin: str, part: str | None, moved: bool = False) -> str | None:
        """
        Args:
            origin: the annotations' folder, followed by their name if they have many images.
            part: the annotations', whose image is never sought in another part's folder.
            moved: whether an image may lie in another folder than the one that `name` states.
        """
        stated, scores = folders_of(name)[::-1], {}
        key, (steps, telling, _) = image_key(name), self._place(origin)
        nearby = self._nearby.get((key, fold(stated[0]) if stated else telling))
        files = nearby or self._files.get(key, [])
        part = part_of(stated[:2]) or part
        for file in files:
            folder, own = os.path.split(file)
            its_steps, its_telling, its_part = self._place(folder)
            depth = shared(stated, reversed(folder.split(os.sep))) if stated else 0
            if conflict(part, its_part) or (stated and not depth and not moved):
                continue
            if len(files) == 1:
                return file
            last = tails(name)[-1]
            scores[file] = (
                depth,
                len((telling | {part}) & its_telling),
                fold(own) == fold(last),
                last in (own, os.path.splitext(own)[0]),
                shared(steps, its_steps),
                -len(its_telling - telling),
                -len(its_steps),
            )
        best = max(scores.values(), default=None)
        return _only([file for file in scores if scores[file] == best], name) if best else None


class ImageFinder:
    """Finds images that no inventory holds: in `roots` in turn, then within the first."""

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
            *twins(folder, LABEL_FOLDERS, IMAGE_FOLDERS),
            above / "images", above / "JPEGImages", above,
        ]  # fmt: skip
        part = part_named(name)
        words = [word for word in PART_WORDS if PART_WORDS[word] == part]
        names = [name, *words, *map(str.capitalize, words)]
        return cls((home / within for home in homes for within in ("", *names)), part)

    def find(self, name: str) -> str | None:
        if os.path.isfile(file := os.path.join(self.home, name)):
            return os.path.abspath(file)
        # A longer path says more than a nearer root, and an exact name more than a like one.
        for search in (self._exact, self._alike):
            for tail in tails(name):
                # If b/x.jpg is missing, a/x.jpg is not it.
                within = self._within if "/" in tail or tail == name else []
                for roots in (*([root] for root in self.roots), within):
                    if found := [file for root in roots for file in search(root, tail)]:
                        return os.path.abspath(_only(found, name))
        return None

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


def _only(files: Sequence[Path | str], name: str) -> str:
    if len(files) > 1:
        raise DapeError(
            f"The image {name} could be {files[0]} or {files[1]}. "
            "Give --images a folder that holds only the right one."
        )
    return str(files[0])
