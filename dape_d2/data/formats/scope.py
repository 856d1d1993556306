"""Which files a `DATA` argument stands for. A named file never brings in its siblings."""

import logging
import os
import re
from dataclasses import dataclass
from pathlib import Path

from ...utils.errors import DapeError
from ..dataset import read_lines
from ..problems import Problem
from .archive import unpack
from .inventory import Inventory
from .kinds import BY_SUFFIX, FORMATS, ONE_IMAGE_A_FILE, Kind, describe, names_an_image
from .lists import LIST_FOLDERS, spellings
from .locate import (
    IMAGE_FOLDERS,
    LABEL_FOLDERS,
    folders_of,
    image_key,
    list_files,
    subfolders,
    twins,
)
from .part_names import part_named
from .yolo_yaml import DataYaml, read_data_yaml

FORMAT_NAMES = ", ".join(FORMATS[:-1]) + f" or {FORMATS[-1]}"
YOLO_KINDS = (Kind.YOLO, Kind.IMAGE, Kind.NAMES, Kind.OTHER, Kind.IRRELEVANT)

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Scope:
    """
    Attributes:
        path: as the user gave it.
        images: the folder that the user named for them.
        chosen: the list that the user named. Images that it leaves out do not concern them.
    """

    path: Path
    images: Path | None
    inventory: Inventory
    yaml: DataYaml | None = None
    chosen: str | None = None

    def as_given(self, text: str) -> str:
        """A path or message with paths from the working folder, if the user's was one."""
        if self.path.is_absolute():
            return text
        return re.sub(rf"(?<!\S){re.escape(os.path.join(os.getcwd(), ''))}", "", text)

    def problems(self, found: list[Problem]) -> list[Problem]:
        """Those found in the layout, and the unused files."""
        return [
            Problem(kind, file and self.as_given(file), self.as_given(message))
            for kind, file, message in (*found, *self.inventory.problems())
        ]


def survey(path: Path, images: Path | None) -> Scope:
    if not path.exists():
        raise DapeError(f"{path}: no such file or folder.")
    if images and not images.exists():
        logger.warning("%s: no such folder of images.", images)
    images, suffix = images and Path(os.path.abspath(images)), path.suffix.lower()
    place = unpack(path) if suffix == ".zip" and path.is_file() else Path(os.path.abspath(path))
    if place.is_dir():
        scope = _folder(path, images, place)
    else:
        (inventory := Inventory(place.parent)).add(place)
        kind = inventory.kinds[str(place)]
        if suffix in (".yaml", ".yml"):
            inventory.kinds[str(place)] = Kind.YAML
            scope = _named_yaml(path, images, inventory, read_data_yaml(place))
        elif kind is Kind.LIST and suffix not in (".csv", ".json", ".tsv"):
            scope = _named_list(path, images, inventory, place)
        else:
            if kind not in FORMATS and suffix in BY_SUFFIX and not describe(str(place)):
                inventory.kinds[str(place)] = BY_SUFFIX[suffix]
            scope = Scope(path, images, inventory)
    if not scope.inventory.of(*FORMATS):
        raise DapeError(_nothing_to_read(scope))
    return scope


def _folder(path: Path, images: Path | None, folder: Path) -> Scope:
    (inventory := Inventory(folder)).add(folder)
    # One half of a YOLO part, such as images/val, stands for both.
    if not inventory.of(*FORMATS):
        inventory.add(*twins(folder, IMAGE_FOLDERS, ["labels"]), only=YOLO_KINDS)
    elif inventory.of(Kind.YOLO) and not inventory.of(Kind.IMAGE) and not images:
        inventory.add(*twins(folder, ["labels"], IMAGE_FOLDERS), only=[Kind.IMAGE])
    if folder.name.lower() in (*IMAGE_FOLDERS, *LABEL_FOLDERS):  # its lists lie beside it
        lists = [file for file in list_files(folder.parent, [".txt"]) if part_named(file.stem)]
        sets = [other for other in subfolders(folder.parent) if other.name.lower() in LIST_FOLDERS]
        if lists or sets:
            inventory.add(*lists, *sets, only=[Kind.LIST])
    files = sorted(inventory.of(Kind.YAML), key=lambda file: len(inventory.steps(file)))
    if not (files and (inventory.of(Kind.YOLO) or not inventory.of(*FORMATS))):
        inventory.ignore(files)
        return Scope(path, images, inventory)
    depth = len(inventory.steps(files[0]))
    yamls = [read_data_yaml(Path(file)) for file in files if len(inventory.steps(file)) == depth]
    first, *others = [yaml for yaml in yamls if yaml.names] or yamls
    for other in others:
        if (other.names, other.parts) != (first.names, first.parts):
            names = ("/".join(inventory.steps(str(yaml.file))) for yaml in (first, other))
            raise DapeError(f"{path} holds both {' and '.join(names)}. Name one.")
    _add_listed(inventory, first)
    return Scope(path, images, inventory, first)


def _named_yaml(path: Path, images: Path | None, inventory: Inventory, yaml: DataYaml) -> Scope:
    _add_listed(inventory, yaml)
    others = yaml.unlisted_parts() if yaml.parts or yaml.missing else [yaml.file.parent]
    _add_yolo(inventory, others)
    return Scope(path, images, inventory, yaml)


def _add_listed(inventory: Inventory, yaml: DataYaml) -> None:
    inventory.use([str(yaml.file)])
    for place in (place for places in yaml.parts.values() for place in places):
        if names_an_image(place.name):
            _add_yolo(inventory, [place.parent])
        elif place.is_file():
            inventory.add(place)
            _add_yolo(inventory, _folders_in(place, yaml.file.parent))
        else:
            _add_yolo(inventory, [place])


def _add_yolo(inventory: Inventory, folders: list[Path]) -> None:
    for folder in folders:
        places = [folder, *twins(folder, IMAGE_FOLDERS, ["labels"])]
        places += twins(folder, ["labels"], IMAGE_FOLDERS)
        inventory.add(*filter(Path.is_dir, places), only=YOLO_KINDS)


def _folders_in(image_list: Path, root: Path) -> list[Path]:
    """Where the images of a list lie, or their labels, even if another machine wrote it."""
    found = []
    stated = {line.replace("\\", "/").rpartition("/")[0] for line in read_lines(image_list)}
    for folder in sorted(stated):
        steps = folders_of(f"{folder}/")
        names = [folder, *("/".join(steps[start:]) for start in range(len(steps) + 1))]
        places = (home / name for name in names for home in (image_list.parent, root))
        found.append(next(p for p in places if p.is_dir() or twins(p, IMAGE_FOLDERS, ["labels"])))
    return found


def _named_list(path: Path, images: Path | None, inventory: Inventory, file: Path) -> Scope:
    """A list has only names, so it takes the label files of those names."""
    homes = (f for f in file.parents[:2] if f.name.lower() in LIST_FOLDERS)
    root = next(homes, file).parent
    wanted = {image_key(name) for line in read_lines(file) for name in spellings(line)}
    inventory.add(root, only=(*ONE_IMAGE_A_FILE, Kind.IMAGE))
    if not inventory.of(*FORMATS):
        _add_yolo(inventory, _folders_in(file, root))
    for other, kind in [*inventory.kinds.items()]:
        name = other if kind is Kind.IMAGE else os.path.splitext(other)[0]
        # A VOC file may name an image that is called otherwise.
        if other != str(file) and image_key(name) not in wanted:
            if kind is Kind.IMAGE:
                inventory.ignore([other])
            else:
                del inventory.kinds[other]
    return Scope(path, images, inventory, chosen=str(file))


def _nothing_to_read(scope: Scope) -> str:
    inventory = scope.inventory
    if scope.yaml and scope.yaml.missing:
        return f"{scope.yaml.file}: there is no {next(iter(scope.yaml.missing.values()))}."
    if scope.yaml:
        return f"{scope.yaml.file}: no .txt label files, beside the images or in labels/."
    if scope.chosen:
        return f"{scope.path}: none of the images that it lists has a label file."
    message = f"{scope.path} has no annotations as {FORMAT_NAMES}."
    reasons = {inventory.reason(file): file for file in reversed(inventory.of(Kind.OTHER))}
    found = [f" {os.path.basename(file)}: {reason}." for reason, file in reasons.items()]
    return message + "".join(found[:5])
