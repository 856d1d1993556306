"""Files that say which images are in which part."""

import csv
import json
import os
import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from ..dataset import read_bytes, read_lines
from .inventory import Inventory
from .kinds import Kind
from .part_names import PART_WORDS, is_plain, part_named
from .shapes import parsing

# VOC's lists for one class say with it whether an image shows the class.
CLASS_FLAG = re.compile(r"\s+(-1|0|1)$")
LIST_FOLDERS = ("imagesets", "splits", "split", "lists")


class ImageList(NamedTuple):
    file: str
    part: str
    lines: list[str]


def spellings(line: str) -> list[str]:
    """The names that a line could give: names have spaces, and lists have further columns."""
    if len(words := line.split()) == 1:
        return [line.strip("\"'")]
    return [line.strip("\"'"), CLASS_FLAG.sub("", line), words[0]]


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
        elif part := part_named(name) or inventory.part_at(str(path.parent)):
            lists.append(ImageList(file, part, read_lines(path)))
        elif folders & {*LIST_FOLDERS}:
            lists.append(ImageList(file, name, read_lines(path)))
    # Beside train.txt, train_small.txt is a variant.
    plain = {found.part for found in lists if is_plain(Path(found.file).stem)}
    return [x for x in lists if x.part not in plain or is_plain(Path(x.file).stem)]


def _is_class_list(file: str) -> bool:
    with open(file, "rb") as stream:
        lines = stream.read(512).decode("ascii", errors="ignore").splitlines()[:2]
    return "_" in Path(file).stem and all(CLASS_FLAG.search(line.rstrip()) for line in lines)


def _stated_parts(path: Path) -> dict[str, list[str]]:
    """Those of a file for several: {"train": [...]}, or a table of images and their parts."""
    parts: dict[str, list[str]] = defaultdict(list)
    with parsing(path, "as a list of parts"):
        if path.suffix.lower() == ".json":
            for key, names in json.loads(read_bytes(path)).items():
                if (part := part_named(key)) and isinstance(names, list):
                    parts[part] += map(str, names)
        elif path.suffix.lower() in (".csv", ".tsv"):
            lines = read_lines(path)
            delimiter = next((mark for mark in ",;\t" if lines and mark in lines[0]), ",")
            for row in csv.reader(lines, delimiter=delimiter):
                for name, word in zip(row, row[::-1]) if len(row) == 2 else ():
                    if part := PART_WORDS.get(word.strip().lower()):
                        parts[part].append(name.strip())
    return parts
