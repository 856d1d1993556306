"""Reader for PASCAL VOC's XML, as the benchmark and as labelling tools write it."""

import math
from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

from ..dataset import Dataset, Record, class_name, finite, read_bytes, read_lines
from .shapes import box_shape, by_name, new_record, parsing

VOC_CLASSES = (
    "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow",
    "diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train",
    "tvmonitor",
)  # fmt: skip
# The <database> of tools that count pixels from 0: labelImg, CVAT and VoTT; Label Studio.
FROM_ZERO = ("unknown", "mydatabase")


def image_set_file(folder: Path, image_set: str) -> Path:
    return folder / "ImageSets" / "Main" / f"{image_set}.txt"


def read_voc(folder: Path, image_set: str, classes: Sequence[str] = VOC_CLASSES) -> Dataset:
    """Read the annotations of the images that `ImageSets/Main/<image_set>.txt` lists.

    VOC's one-based inclusive pixels become zero-based edges: xmin and ymin lose 1.
    """
    labels, records = {name: label for label, name in enumerate(classes)}, []
    for image_id in read_lines(image_set_file(folder, image_set)):
        path = folder / "Annotations" / f"{image_id}.xml"
        with parsing(path, "VOC XML"):
            record, _ = _parse(path, image_id)
            for annotation in record["annotations"]:
                if (name := annotation["category_id"]) not in labels:
                    raise ValueError(f"unknown class {name!r}")
                annotation["category_id"] = labels[name]
        del record["other_names"]
        _count_from_zero(record)
        file = str(folder / "JPEGImages" / record["file_name"])
        records.append(record | {"file_name": file, "image_id": image_id})
    return Dataset(tuple(labels), records)


def read_voc_exports(paths: Sequence[Path]) -> list[Dataset]:
    """One data set a file. Files that name no tool count from 1, unless one of them has a 0."""
    parsed = []
    for path in paths:
        with parsing(path, "VOC XML"):
            parsed.append(_parse(path, path.stem))
    unsigned = (record for record, origin in parsed if origin is None)
    usual = 0 if any(0 in a["bbox"] for record in unsigned for a in record["annotations"]) else 1
    for record, origin in parsed:
        if (usual if origin is None else origin) == 1:
            _count_from_zero(record)
    return [by_name([record]) for record, _ in parsed]


def _parse(path: Path, image_id: str) -> tuple[Record, int | None]:
    """The record in the file's own numbers, and the number of the first pixel if it tells."""
    root = ElementTree.fromstring(read_bytes(path))
    if root.tag.lower() != "annotation":
        raise ValueError(f"it starts with <{root.tag}>, not <annotation>")
    stated, size = root.findtext("filename", "").strip(), root.find("size")
    sides = [] if size is None else [size.findtext(tag, "").strip() for tag in ("width", "height")]
    record = new_record(_image_name(image_id, stated), *sides)
    record["other_names"] = [stated or image_id]
    record["annotations"] = [*map(_object, root.findall("object"))]
    database = root.findtext("source/database", "").strip().lower()
    if database in FROM_ZERO or root.find("database") is not None:  # the latter is LabelMe's
        return record, 0
    return record, 1 if "voc" in database else None


def _count_from_zero(record: Record) -> None:
    for annotation in record["annotations"]:
        if "segmentation" not in annotation:  # no tool that turns boxes counts from 1
            box = annotation["bbox"]
            for low, high in ((0, 2), (1, 3)):
                box[low if box[low] <= box[high] else high] -= 1


def _image_name(image_id: str, stated: str) -> str:
    """The file's own name counts; <filename> is often stale, but tells the kind of image."""
    stem, dot, suffix = stated.rpartition(".")
    return f"{image_id}.{suffix if dot and stem.endswith(image_id) else 'jpg'}"


def _numbers(node: ElementTree.Element, parent: str, tags: Sequence[str]) -> list[float]:
    box, numbers = node.find(parent), []
    for tag in tags:
        if box is None or not (text := box.findtext(tag, "").strip()):
            raise ValueError(f"<{node.tag}> has no <{parent}/{tag}>")
        numbers.append(finite(text))
    return numbers


def _object(node: ElementTree.Element) -> Record:
    if not (name := class_name(node.findtext("name", ""))):
        raise ValueError("<object> has no <name>")
    difficult = int(node.findtext("difficult", "").strip().lower() in ("1", "1.0", "true"))
    if node.find("robndbox") is not None:  # roLabelImg's
        x, y, w, h, angle = _numbers(node, "robndbox", ("cx", "cy", "w", "h", "angle"))
        box, degrees = [x - w / 2, y - h / 2, x + w / 2, y + h / 2], math.degrees(angle)
    else:
        box, degrees = _numbers(node, "bndbox", ("xmin", "ymin", "xmax", "ymax")), 0
        for attribute in node.iter("attribute"):  # CVAT's
            if attribute.findtext("name") == "rotation":
                degrees = finite(attribute.findtext("value") or 0)
    return box_shape(box, name, degrees) | {"difficult": difficult}
