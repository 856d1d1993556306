"""The classes of YOLO labels, which only number them."""

from pathlib import Path

from ...utils.errors import DapeError
from ..dataset import Dataset, read_lines
from .inventory import Inventory
from .kinds import NAMES, Kind
from .locate import list_files, shared
from .yolo_yaml import DataYaml, distinct, read_data_yaml

# How many folders above the data its class names may lie, as they do above images/val.
LEVELS_ABOVE = 2


def yaml_above(inventory: Inventory) -> DataYaml | None:
    """The YAML of which the user named a piece. Only its classes count."""
    base = Path(inventory.base)
    for folder in () if inventory.of(Kind.NAMES) else (base, *base.parents[:LEVELS_ABOVE]):
        if _names_in(folder):
            break
        (near := Inventory(folder)).add(*list_files(folder, (".yaml", ".yml")))
        if files := near.of(Kind.YAML):
            return read_data_yaml(Path(files[0]))
    return None


def classes_of(
    inventory: Inventory, files: list[str], yaml: DataYaml | None, folder: Path
) -> Dataset:
    """The YAML's names, or those in the nearest of `files` to the labels, or else numbers."""
    if yaml and (names := yaml.names):
        near = _nearest(files, folder, folder) if files else []
        inventory.ignore(file for file in near if tuple(read_lines(Path(file))) == names)
    else:
        nearest = _nearest(files, folder, Path(inventory.base))
        lists = {distinct(Path(file), read_lines(Path(file))): file for file in nearest}
        if len(lists) > 1:
            one, other, *_ = lists.values()
            raise DapeError(f"{one} and {other} name different classes. Remove one.")
        inventory.use(nearest)
        names = next(iter(lists), tuple(map(str, range(yaml.count if yaml else 0))))
    if not names:
        raise DapeError(
            f"{folder} has YOLO labels, but no class names: add a classes.txt or a data.yaml."
        )
    return Dataset(names, [], tuple(range(len(names))))


def _nearest(files: list[str], folder: Path, base: Path) -> list[str]:
    if not files:
        places = (folder, base, base / "labels", *base.parents[:LEVELS_ABOVE])
        return next(filter(None, map(_names_in, places)), [])
    homes = {file: Path(file).parent.parts for file in files}
    ranks = {file: (shared(home, folder.parts), -len(home)) for file, home in homes.items()}
    best = max(ranks.values())
    return [file for file in files if ranks[file] == best]


def _names_in(folder: Path) -> list[str]:
    files = list_files(folder, (".names", ".labels", ".txt"))
    return [str(file) for file in files if NAMES.fullmatch(file.name.lower())]
