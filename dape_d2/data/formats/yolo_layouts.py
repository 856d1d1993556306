"""Where Darknet, Ultralytics and the tools that export for them keep names and parts."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from ...utils.errors import DapeError
from ..dataset import Dataset, class_name, read_bytes, read_lines, read_yaml
from .locate import PART_WORDS, list_files, part_named, subfolders, tails
from .yolo import is_image_list, read_yolo, twin

YAML_SUFFIXES = (".yaml", ".yml")
# A reader for each part of a data set, by the part's name.
Parts = dict[str, Callable[[], Dataset]]
WHOLE = "all"


def yaml_parts(file: Path, images: Path | None) -> Parts:
    """The parts that an Ultralytics `data.yaml` lists."""
    content = read_yaml(file)
    names = _yaml_names(file, content)

    def read(entries: list[str]) -> Dataset:
        sources = [_resolve(file, content, entry) for entry in entries]
        if None in sources:
            raise DapeError(f"{file}: there is no {entries[sources.index(None)]}.")
        return read_yolo([*filter(None, sources)], names, images, "kpt_shape" in content)

    parts: Parts = {}
    for key, value in content.items():
        if (part := PART_WORDS.get(key.lower())) and value not in ("", "null", "~", []):
            entries = [*map(str, value)] if isinstance(value, list) else [str(value)]
            # Roboflow lists a test part even if the export has none.
            if part != "test" or _resolve(file, content, entries[0]):
                parts[part] = partial(read, entries)
    return parts or _parts_within(file.parent, names, images, "kpt_shape" in content)


def folder_parts(folder: Path, images: Path | None) -> Parts:
    """The parts of a YOLO folder; none if it is not one."""
    if files := _data_yamls(folder):
        if len(files) > 1:
            raise DapeError(f"{folder} holds both {files[0].name} and {files[1].name}. Name one.")
        return yaml_parts(files[0], images)
    here = folder.resolve()
    if not _has_labels(here):
        return {}
    # A single part, such as images/val, has its names further up.
    for place in (here, here / "labels", *here.parents[:2]):
        for file in (*list_files(place, [".names", ".labels"]), place / "classes.txt"):
            if file.is_file():
                return _parts_within(folder, _distinct(file, read_lines(file)), images)
        for file in _data_yamls(place):
            content = read_yaml(file)
            return _parts_within(folder, _yaml_names(file, content), images, "kpt_shape" in content)
    return {}


def _parts_within(
    folder: Path, names: list[str], images: Path | None, keypoints: bool = False
) -> Parts:
    lists = [
        file
        for file in list_files(folder, [".txt"])
        if file.stem.lower() in PART_WORDS and is_image_list(file)
    ]
    sources: dict[str, list[Path]] = {}
    for path in lists or subfolders(folder / "labels") or subfolders(folder):
        if (part := part_named(path.stem)) and (lists or _has_labels(path)):
            sources.setdefault(part, []).append(path)
    return {
        part: partial(read_yolo, paths, names, images, keypoints)
        for part, paths in (sources or {WHOLE: [folder]}).items()
    }


def _has_labels(folder: Path) -> bool:
    places = (folder, twin(folder, "images", "labels"))
    return any(list_files(place, [".txt"], nested=True) for place in places)


def _data_yamls(folder: Path) -> list[Path]:
    return [file for file in list_files(folder, YAML_SUFFIXES) if b"names:" in read_bytes(file)]


def _yaml_names(file: Path, content: Any) -> list[str]:
    names = content.get("names") if isinstance(content, dict) else None
    if isinstance(names, dict):
        names = [names.get(str(index)) for index in range(len(names))]
    if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
        raise DapeError(f"{file}: `names` must list the classes, or map 0, 1, 2... to them.")
    return _distinct(file, names)


def _distinct(file: Path, names: list[str]) -> list[str]:
    names = [*map(class_name, names)]
    if not names or len(set(names)) < len(names):
        raise DapeError(f"{file} must name each class once, but has {names}.")
    return names


def _resolve(file: Path, content: dict[str, Any], entry: str) -> Path | None:
    """`path` is often another machine's, and Roboflow writes ../train for ./train."""
    roots = (file.parent / tails(str(content.get("path", "")))[0], file.parent)
    # A bare images/ cannot stand for a missing test/images: it holds some other part.
    names = [t for t in tails(entry.rstrip("/\\")) if part_named(entry) in (None, part_named(t))]
    places = (root / name for name in names for root in roots)
    return next((p for p in places if p.exists() or twin(p, "images", "labels").exists()), None)
