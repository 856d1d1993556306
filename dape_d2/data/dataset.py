"""A data set in memory: Detectron2 dataset dicts together with their class names."""

import hashlib
import math
import os
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml

from ..utils.errors import DapeError
from ..utils.files import hash_file_once, hash_files, hash_values

Record = dict[str, Any]
# Four times COCO's training file. Parsing takes about five times a file's size in memory.
MAX_ANNOTATION_BYTES = 2 * 10**9


class BoxMode(IntEnum):
    """Equal to Detectron2's, whose import would make reading annotations wait for PyTorch."""

    XYXY_ABS = 0
    XYWH_ABS = 1


def data_root() -> Path:
    return Path(os.environ.get("DETECTRON2_DATASETS", "datasets")).expanduser()


def xyxy(annotation: Record) -> list[float]:
    """An annotation's box as zero-based (x0, y0, x1, y1) pixel edges."""
    # Detectron2's conversion goes through a float32 tensor: slow, and it rounds.
    x, y, third, fourth = map(float, annotation["bbox"])
    match annotation["bbox_mode"]:
        case BoxMode.XYXY_ABS:
            return [x, y, third, fourth]
        case BoxMode.XYWH_ABS:
            return [x, y, x + third, y + fourth]
        case other:
            raise DapeError(f"Boxes must be XYXY_ABS or XYWH_ABS, not {other!r}.")


def xywh(annotation: Record) -> list[float]:
    """An annotation's box as COCO has it."""
    if annotation["bbox_mode"] == BoxMode.XYWH_ABS:  # not through its corners, which would round
        return [float(value) for value in annotation["bbox"]]
    x0, y0, x1, y1 = xyxy(annotation)
    return [x0, y0, x1 - x0, y1 - y0]


def make_annotation(box: Sequence[float], category_id: int, **flags: Any) -> Record:
    """The annotation of an (x0, y0, x1, y1) box."""
    return {"bbox": list(box), "bbox_mode": BoxMode.XYXY_ABS, "category_id": category_id, **flags}


def finite(value: str | float) -> float:
    """A number from an annotation file, quoted or not."""
    if not math.isfinite(number := float(value)):
        raise ValueError(f"the number {value} is not finite")
    return number


def class_name(text: object) -> str:
    """Classes match by name, so names that look alike must be equal."""
    return unicodedata.normalize("NFC", str(text)).strip()


def choose_classes(names: Iterable[str], classes: Sequence[str]) -> tuple[str, ...]:
    """The `classes` that a user names, in their order. A name that is none is split at commas."""
    chosen: list[str] = []
    for item in map(class_name, [names] if isinstance(names, str) else names):
        chosen += [item] if item in classes else map(class_name, filter(None, item.split(",")))
    unknown = ", ".join(repr(name) for name in chosen if name not in classes)
    if unknown or not chosen:
        cause = f"There is no class {unknown}" if unknown else "No class is chosen"
        raise DapeError(f"{cause}. The classes are {', '.join(map(repr, classes))}.")
    return tuple(name for name in classes if name in chosen)


def read_bytes(path: Path) -> bytes:
    """The content of an annotation file."""
    try:
        if path.stat().st_size > MAX_ANNOTATION_BYTES:
            raise DapeError(f"{path} is over {MAX_ANNOTATION_BYTES / 1e9:g} GB. Split it.")
        return path.read_bytes()
    except OSError as error:
        raise DapeError(f"{path}: {error.strerror}.") from error


def read_text(path: Path) -> str:
    try:
        return read_bytes(path).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise DapeError(f"{path} is not UTF-8 text. Save it as such.") from error


def read_lines(path: Path) -> list[str]:
    """A text file's lines, stripped, without the blank ones."""
    return [line.strip() for line in read_text(path).splitlines() if line.strip()]


def read_yaml(path: Path) -> Any:
    """Every value stays text, so classes may be called "no" or "1"."""
    try:
        return yaml.load(read_bytes(path), yaml.BaseLoader)
    except (RecursionError, yaml.YAMLError) as error:
        raise DapeError(f"{path}: not valid YAML: {error}") from error


def image_of(record: Record) -> Any:
    """Its pixels if it is in memory, or else its file."""
    return record.get("pixels", record["file_name"])


def hash_pixels(pixels: Any) -> str:
    """Of an (H, W, 3) uint8 array."""
    (digest := hashlib.sha256(b"%d " % len(pixels))).update(pixels.ravel())
    return digest.hexdigest()


def hash_image(record: Record) -> str:
    """Of its file, or of the pixels of an image in memory."""
    try:
        return record.get("pixels_hash") or hash_file_once(Path(record["file_name"]))
    except OSError as error:
        raise DapeError(f"{record['file_name']}: {error.strerror}.") from error


def hash_images(records: Sequence[Record]) -> list[str]:
    """`hash_image` of each, remembered between processes."""
    try:
        files = iter(hash_files([r["file_name"] for r in records if "pixels" not in r]))
    except OSError as error:
        raise DapeError(f"{error.filename}: {error.strerror}.") from error
    return [record.get("pixels_hash") or next(files) for record in records]


@dataclass(frozen=True)
class Dataset:
    """
    Attributes:
        classes: names, indexed by the annotations' `category_id`.
        records: one Detectron2 dataset dict an image. Annotations may carry the flags
            `iscrowd` (COCO) and `difficult` (VOC), and their `position` in a COCO file. An image
            without annotations is known to be empty, unless its record has `unlabelled`.
        class_ids: what the annotation files call the classes, if they number them. For outputs.
    """

    classes: tuple[str, ...]
    records: list[Record]
    class_ids: tuple[int | str, ...] | None = field(default=None, compare=False)

    def select(self, classes: Sequence[str]) -> "Dataset":
        """Keep every image but only the boxes of `classes`, renumbered in that order."""
        if unknown := [name for name in classes if name not in self.classes]:
            raise DapeError(f"The data has no class {unknown}; it has {list(self.classes)}.")
        new_ids = {self.classes.index(name): index for index, name in enumerate(classes)}
        records = [
            record
            | {
                "annotations": [
                    annotation | {"category_id": new_ids[annotation["category_id"]]}
                    for annotation in record["annotations"]
                    if annotation["category_id"] in new_ids
                ]
            }
            for record in self.records
        ]
        ids = self.class_ids and tuple(self.class_ids[old] for old in new_ids)
        return Dataset(tuple(classes), records, ids)

    def including(self, classes: Sequence[str]) -> "Dataset":
        """The same data, which now also knows `classes`, if only as ones without objects."""
        names, ids = tuple(dict.fromkeys([*self.classes, *classes])), self.class_ids
        if ids:
            first = max((id_ for id_ in ids if isinstance(id_, int)), default=0) + 1
            ids = (*ids, *range(first, first + len(names) - len(ids)))
        return Dataset(names, self.records, ids)

    def counts(self) -> dict[str, int]:
        """How many objects each class has."""
        counts = Counter(a["category_id"] for record in self.records for a in record["annotations"])
        return {name: counts[label] for label, name in enumerate(self.classes)}

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the classes, annotations and image contents, but not of where images lie."""
        contents = [
            {key: value for key, value in record.items() if key != "pixels"} | {"file_name": hash_}
            for record, hash_ in zip(self.records, hash_images(self.records))
        ]
        return hash_values(self.classes, contents)


def concatenate(parts: Sequence[Dataset]) -> Dataset:
    """Join data sets that have the same classes, in the class order of the first."""
    classes = parts[0].classes
    if others := [part.classes for part in parts if set(part.classes) != set(classes)]:
        raise DapeError(f"Cannot join data with classes {list(classes)} and {list(others[0])}.")
    aligned = (part if part.classes == classes else part.select(classes) for part in parts)
    records = [record for part in aligned for record in part.records]
    return Dataset(classes, records, parts[0].class_ids)
