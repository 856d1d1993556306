"""Runs the readers over an inventory, and ties what they parsed to image files."""

import os
import re
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path

from ...utils.errors import DapeError
from ..dataset import Dataset, Record
from .coco import read_coco_export
from .cvat import read_cvat
from .inventory import Inventory
from .kinds import FORMATS, ONE_IMAGE_A_FILE, Kind
from .label_studio import read_label_studio
from .labelme import read_labelme
from .locate import ImageFinder, ImageIndex, image_key, tails
from .part_names import TRAIN, part_named
from .scope import Scope
from .table import read_class_table, read_table
from .voc import read_voc_exports
from .yolo import read_yolo
from .yolo_names import classes_of, yaml_above

READERS: dict[Kind, Callable[[Path], Dataset]] = {
    Kind.COCO: read_coco_export,
    Kind.LABELME: read_labelme,
    Kind.LABEL_STUDIO: read_label_studio,
    Kind.CVAT: read_cvat,
    Kind.CSV: read_table,
}
# Few-shot benchmarks keep the images of 10_shot.json in train/.
SHOTS = re.compile(r"(?i)\d[-_]?shots?(?![a-z])")


@dataclass(eq=False, slots=True)
class Entry:
    """What one annotation file says of one image.

    Attributes:
        source: the annotation file, or None if the image has none.
        dataset: the file's, whose classes the record's annotations index.
        found: whether `image` exists. If not, it is where the image should be.
    """

    source: str | None
    kind: Kind
    dataset: Dataset
    record: Record
    image: str
    found: bool
    parts: list[str] = field(default_factory=list)


def read_entries(scope: Scope, unread: Collection[str] = ()) -> list[Entry]:
    """Those of every annotation file but the `unread`."""
    inventory, locator = scope.inventory, _Locator(scope)
    entries, failed = [], {}
    for kind in FORMATS:
        files = [file for file in inventory.of(kind) if file not in unread]
        try:
            for file, dataset in zip(files, _parse(scope, kind, files) if files else ()):
                entries += locator.entries(file, kind, dataset)
        except DapeError as error:
            entries = [entry for entry in entries if entry.kind is not kind]
            failed[error] = files
    # Captions or a half-done conversion must not block the format that describes the images.
    covered = len({entry.image for entry in entries if entry.found})
    for failure, files in failed.items():
        lost = {inventory.part_at(os.path.splitext(file)[0]) for file in files} - {None}
        kept = {inventory.part_at(os.path.splitext(e.source or "")[0]) for e in entries}
        few = inventory.kinds[files[0]] in ONE_IMAGE_A_FILE and 2 * len(files) < len(entries)
        if lost - kept or not (few or 2 * covered > len(inventory.of(Kind.IMAGE))):
            raise failure
        for file in files:
            inventory.explain(file, str(failure).rstrip("."))
    return entries


def _parse(scope: Scope, kind: Kind, files: list[str]) -> list[Dataset]:
    paths = [*map(Path, files)]
    if kind is Kind.VOC:
        return read_voc_exports(paths)
    if kind is Kind.YOLO:
        yaml = scope.yaml or yaml_above(scope.inventory)
        lists = [
            file for file in scope.inventory.of(Kind.NAMES) if not file.lower().endswith(".csv")
        ]
        classes = cache(partial(classes_of, scope.inventory, lists, yaml))
        return read_yolo(paths, classes, yaml.shape if yaml else None)
    datasets = [*map(READERS[kind], paths)]
    if kind is Kind.CSV:
        tables = [file for file in scope.inventory.of(Kind.NAMES) if file.lower().endswith(".csv")]
        ids = read_class_table(Path(tables[0])) if len(tables) == 1 else {}
        if ids and all(ids.keys() >= {*dataset.classes} for dataset in datasets):
            scope.inventory.use(tables)
            names = sorted(ids, key=ids.__getitem__)
            numbered = (dataset.including(names).select(names) for dataset in datasets)
            return [Dataset(d.classes, d.records, tuple(sorted(ids.values()))) for d in numbered]
    return datasets


class _Locator:
    """Images are sought in the inventory, and then in the usual places around the annotations."""

    def __init__(self, scope: Scope) -> None:
        self.scope, known = scope, scope.inventory
        if scope.images and scope.images.is_dir():
            known = Inventory(scope.images)
            known.add(scope.images, only=[Kind.IMAGE])
        files = [] if scope.images and known is scope.inventory else known.of(Kind.IMAGE)
        self.index = ImageIndex(files, known.core, scope.inventory.core)
        self.near = cache(self._near)
        # Annotations that were exported without their images lie beside them.
        zipped = scope.path.suffix.lower() == ".zip"
        home = scope.path.absolute().parent if zipped else Path(scope.inventory.base)
        self.outside = [] if files or scope.images else [home]

    def _near(self, folder: str, name: str) -> list[ImageFinder]:
        homes = dict.fromkeys([Path(folder), *self.outside])
        return [ImageFinder.near(home, self.scope.images, name) for home in homes]

    def entries(self, file: str, kind: Kind, dataset: Dataset) -> list[Entry]:
        folder, stem = os.path.split(os.path.splitext(file)[0])
        origin = folder if kind in ONE_IMAGE_A_FILE else os.path.join(folder, stem)
        own_part, own_title = self.scope.inventory.part_at(origin), os.path.basename(origin)
        if not own_part and kind not in ONE_IMAGE_A_FILE and SHOTS.search(stem):
            own_part = own_title = TRAIN
        counts = Counter(image_key(record["file_name"]) for record in dataset.records)
        entries = []
        for record in dataset.records:
            first, subset = record["file_name"], record.get("subset") or ""
            place = os.path.join(origin, subset) if subset else origin
            title = subset or own_title.removeprefix("instances_")
            part, image = part_named(subset) or own_part, None
            # If b/x.jpg is missing, the a/x.jpg of another record is not it.
            movable = counts[image_key(first)] == 1
            for name in dict.fromkeys([first, *record.pop("other_names", ())]):
                image = self.index.find(name, place, part)
                for finder in () if image else self.near(folder, title):
                    image = image or finder.find(name)
                if image := image or (
                    self.index.find(name, place, part, True) if movable else None
                ):
                    break
            expected = image or os.path.join(self.scope.images or folder, tails(first)[0])
            entries.append(Entry(file, kind, dataset, record, expected, image is not None))
        return entries
