"""Files that say which images are in which part."""

import csv
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ..dataset import read_bytes, read_lines, read_yaml
from .inventory import Inventory
from .kinds import Kind, names_an_image
from .part_names import PART_WORDS, TEST, TRAIN, VAL, is_plain, part_named
from .shapes import parsing

# VOC's lists for one class say with it whether an image shows the class.
CLASS_FLAG = re.compile(r"\s+(-1|0|1)$")
LABEL_SUFFIX = re.compile(r"(?i)\.(json|txt|xml)$")
LIST_FOLDERS = ("imagesets", "splits", "split", "lists")


class ImageList(NamedTuple):
    file: str
    part: str
    lines: list[str]


def spellings(line: str) -> list[str]:
    """The names that a line could give: names have spaces, and lists have further columns."""
    name = LABEL_SUFFIX.sub("", line.strip("\"'"))
    if len(words := line.split()) < 2:
        return [name]
    return [name, CLASS_FLAG.sub("", line), words[0]]


def find_lists(inventory: Inventory) -> list[ImageList]:
    """The lists that divide the data. Those that merely repeat them are ignored."""
    folders = defaultdict(list)
    for file in inventory.of(Kind.LIST):
        folders[os.path.dirname(file)].append(file)
    lists = []
    for folder, files in folders.items():
        above, name = os.path.split(folder.lower())
        has_main = any(other.lower() == os.path.join(above, "main") for other in folders)
        if os.path.basename(above) == "imagesets" and name != "main" and has_main:
            inventory.ignore(files)  # those of VOC's other tasks
        else:
            lists += _in_folder(inventory, files, {name, os.path.basename(above)})
    known = [found for found in lists if found.part in PART_WORDS]
    return known or lists


def _in_folder(inventory: Inventory, files: list[str], folders: set[str]) -> list[ImageList]:
    lists = []
    flagged = [file for file in files if _is_class_list(file)]
    if others := [file for file in files if file not in flagged]:
        stems = {Path(file).stem for file in others}
        repeats = [file for file in flagged if Path(file).stem.rpartition("_")[2] in stems]
        inventory.ignore(repeats)
        files = [file for file in files if file not in repeats]
    for file in files:
        path = Path(file)
        name = path.stem.rpartition("_")[2] if file in flagged else path.stem
        name = name if part_named(name) or not part_named(path.stem) else path.stem
        if parts := _stated_parts(path):
            lists += [ImageList(file, part, lines) for part, lines in parts.items()]
        elif path.suffix.lower() in (".json", ".yaml", ".yml"):
            continue
        elif part := part_named(name) or inventory.part_at(str(path.parent)):
            lists.append(ImageList(file, part, read_lines(path)))
        elif folders & {*LIST_FOLDERS} or len(files) > 1:
            lists.append(ImageList(file, name, read_lines(path)))
    # Beside train.txt, train_small.txt is a variant.
    plain = {found.part for found in lists if is_plain(Path(found.file).stem)}
    return [x for x in lists if x.part not in plain or is_plain(Path(x.file).stem)]


def _is_class_list(file: str) -> bool:
    with open(file, "rb") as stream:
        lines = stream.read(512).decode("ascii", errors="ignore").splitlines()[:2]
    return "_" in Path(file).stem and all(CLASS_FLAG.search(line.rstrip()) for line in lines)


def _stated_parts(path: Path) -> dict[str, list[str]]:
    """Those of a file for several, whose rows or keys pair images with parts."""
    with parsing(path, "as a list of parts"):
        match path.suffix.lower():
            case ".json":
                rows = [*_pairs(json.loads(read_bytes(path)))]
            case ".yaml" | ".yml":
                rows = [*_pairs(read_yaml(path))]
            case ".csv" | ".tsv":
                lines = read_lines(path)
                delimiter = next((mark for mark in ",;\t" if lines and mark in lines[0]), ",")
                rows = [*csv.reader(lines, delimiter=delimiter)]
            case _:
                rows = [line.rsplit(maxsplit=1) for line in read_lines(path)]
    parts: dict[str, list[str]] = defaultdict(list)
    for row in rows:
        cells = [cell.strip() for cell in row]
        if words := [cell for cell in cells if cell.lower() in PART_WORDS]:
            names = [cell for cell in cells if cell not in words]
            parts[PART_WORDS[words[-1].lower()]] += ([*filter(names_an_image, names)] or names)[:1]
    # In a log of losses, every epoch is both "train" and "val".
    is_log = TRAIN in parts and {*parts[TRAIN]} in ({*parts.get(p, ())} for p in (VAL, TEST))
    # In train.txt, "stress test" is an image.
    enough = 2 if part_named(path.stem) else 1
    return parts if sum(map(bool, parts.values())) >= enough and not is_log else {}


def _pairs(node: Any, key: str = "") -> Iterator[list[str]]:
    """Rows from {"train": [name]}, {name: "train"} and [{"file": name, "split": "train"}]."""
    if isinstance(node, dict):
        for name, value in node.items():
            yield from _pairs(value, key if key.lower() in PART_WORDS else name)
    elif isinstance(node, list):
        for item in node:
            cells = item.values() if isinstance(item, dict) else [item]
            yield [*(str(cell) for cell in cells if isinstance(cell, str | int)), key]
    else:
        yield [key, str(node)]
