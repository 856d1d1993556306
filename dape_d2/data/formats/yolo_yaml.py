"""Ultralytics' data.yaml: class names, and where each part lies."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...utils.errors import DapeError
from ..dataset import class_name, data_root, read_yaml
from .locate import IMAGE_FOLDERS, subfolders, tails, twins
from .part_names import PART_WORDS, TEST, is_plain, part_named
from .yolo import BOXES, POLYGONS

MAX_CLASSES = 100_000
TASKS = {"detect": BOXES, "pose": BOXES, "segment": POLYGONS, "obb": POLYGONS}


@dataclass(frozen=True)
class DataYaml:
    """
    Attributes:
        names: the classes, or none if it has only their `count`.
        shape: what the long lines of its label files are, if it says so.
        parts: each part's folders, image lists and images.
        missing: for each part, an entry that is nowhere to be found.
    """

    file: Path
    names: tuple[str, ...]
    count: int
    shape: str | None
    parts: dict[str, list[Path]]
    missing: dict[str, str]

    def unlisted_parts(self) -> list[Path]:
        """Folders such as test/ beside a listed train/, which Roboflow at times leaves out."""
        found = []
        for place in (place for places in self.parts.values() for place in places):
            for folder in (place, place.parent):
                if place.is_dir() and part_named(folder.name):
                    found += [
                        other
                        for other in subfolders(folder.parent)
                        if is_plain(other.name)
                        and part_named(other.name) not in (None, *self.parts)
                    ]
        return found


def read_data_yaml(file: Path) -> DataYaml:
    content = read_yaml(file)
    if not isinstance(content, dict):
        raise DapeError(f"{file}: `names` must list the classes, or map 0, 1, 2... to them.")
    parts, missing = dict[str, list[Path]](), {}
    for key, value in content.items():
        if (part := PART_WORDS.get(key.lower())) and value not in ("", "null", "~", []):
            for entry in map(str, value if isinstance(value, list) else [value]):
                if place := _resolve(file, str(content.get("path", "")), entry):
                    parts.setdefault(part, []).append(place)
                elif part != TEST or isinstance(value, list):  # Roboflow always lists a test part
                    missing[part] = entry
    count = str(content.get("nc", ""))
    if count.isdecimal() and int(count) > MAX_CLASSES:
        raise DapeError(f"{file}: `nc` is over {MAX_CLASSES}.")
    shape = BOXES if "kpt_shape" in content else TASKS.get(str(content.get("task")))
    names = _names(file, content["names"]) if content.get("names") else ()
    return DataYaml(file, names, int(count) if count.isdecimal() else 0, shape, parts, missing)


def distinct(file: Path, names: list[str]) -> tuple[str, ...]:
    names = [*map(class_name, names)]
    if not names or len(set(names)) < len(names):
        raise DapeError(f"{file} must name each class once, but has {names}.")
    return tuple(names)


def _names(file: Path, names: Any) -> tuple[str, ...]:
    if isinstance(names, dict):
        names = [names.get(str(index)) for index in range(len(names))]
    if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
        raise DapeError(f"{file}: `names` must list the classes, or map 0, 1, 2... to them.")
    return distinct(file, names)


def _resolve(file: Path, path: str, entry: str) -> Path | None:
    """`path` is relative to the YAML, the working folder or a datasets/, or another machine's."""
    home, path = file.parent, tails(path)[0]
    starts = [Path.cwd(), *home.parents[:2]]
    starts += [data_root(), *(start / "datasets" for start in (home, *starts))]
    roots = [home / path, home, *(start / path for start in starts if path.strip("./"))]
    # Roboflow writes ../train for ./train.
    names = [tails(entry.rstrip("/\\"))[0].removeprefix("../"), *tails(entry.rstrip("/\\"))]
    if path:
        names.pop(0)
    # A bare images/ cannot stand for a missing test/images: it holds some other part.
    names = [name for name in names if part_named(entry) in (None, part_named(name))]
    places = [root / name for name in names for root in roots]
    if not (path or home.joinpath(entry).exists()):  # YOLOv5 and v7 start from the working folder
        places.insert(2 * len(roots), Path.cwd() / entry)
    return next((p for p in places if p.exists() or twins(p, IMAGE_FOLDERS, ["labels"])), None)
