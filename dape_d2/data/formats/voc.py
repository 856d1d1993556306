"""Reader for PASCAL VOC's folder layout."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from xml.etree import ElementTree

from ...utils.errors import DapeError
from ..dataset import Dataset, Record, class_name, finite, make_annotation, read_bytes, read_lines

VOC_CLASSES = (
    "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow",
    "diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train",
    "tvmonitor",
)  # fmt: skip


def image_set_file(folder: Path, image_set: str) -> Path:
    return folder / "ImageSets" / "Main" / f"{image_set}.txt"


def read_voc(folder: Path, image_set: str, classes: Sequence[str] = VOC_CLASSES) -> Dataset:
    """Read the annotations of the images that `ImageSets/Main/<image_set>.txt` lists."""
    annotations, images = folder / "Annotations", folder / "JPEGImages"
    files = ((i, annotations / f"{i}.xml") for i in read_lines(image_set_file(folder, image_set)))
    return read_voc_files(files, classes, lambda name, *_: str(images / name))


def read_voc_files(
    files: Iterable[tuple[str, Path]], classes: Sequence[str] | None, find: Callable[..., str]
) -> Dataset:
    """VOC's one-based inclusive pixels become zero-based edges: xmin and ymin lose 1.

    An image whose size is not stated has the size 0.

    Args:
        files: image ids with their XML files.
        classes: None for those that occur, in alphabetical order.
        find: gives an image's path from its possible names, the likeliest first.
    """
    labels, records = {name: label for label, name in enumerate(classes or ())}, []
    for image_id, path in files:
        try:
            root = ElementTree.fromstring(read_bytes(path))
            if root.tag.lower() != "annotation":
                raise ValueError(f"not a VOC file: it starts with <{root.tag}>, not <annotation>")
            objects, stated = root.findall("object"), root.findtext("filename", "").strip()
            for node in objects if classes is None else ():
                labels.setdefault(class_name(_text(node, "name")), len(labels))
            records.append(
                {
                    "file_name": find(_image_name(image_id, stated), stated or image_id),
                    "image_id": image_id,
                    "height": int(finite(root.findtext("size/height", "").strip() or 0)),
                    "width": int(finite(root.findtext("size/width", "").strip() or 0)),
                    "annotations": [_object(node, labels) for node in objects],
                }
            )
        except (ElementTree.ParseError, LookupError, ValueError) as error:
            raise DapeError(f"{path}: {error}.") from error
    dataset = Dataset(tuple(labels), records)
    return dataset.select(sorted(labels)) if classes is None else dataset


def _image_name(image_id: str, stated: str) -> str:
    """The file's own name counts; <filename> is often stale, but tells the kind of image."""
    stem, dot, suffix = stated.rpartition(".")
    return f"{image_id}.{suffix if dot and stem.endswith(image_id) else 'jpg'}"


def _text(node: ElementTree.Element, tag: str) -> str:
    if not (text := node.findtext(tag, "").strip()):
        raise ValueError(f"<{node.tag}> has no <{tag}>")
    return text


def _number(node: ElementTree.Element, tag: str) -> float:
    return finite(_text(node, tag))


def _object(node: ElementTree.Element, labels: dict[str, int]) -> Record:
    name = class_name(_text(node, "name"))
    if name not in labels:
        raise ValueError(f"unknown class {name!r}")
    x0, y0, x1, y1 = (_number(node, f"bndbox/{tag}") for tag in ("xmin", "ymin", "xmax", "ymax"))
    difficult = int(node.findtext("difficult", "").strip().lower() in ("1", "1.0", "true"))
    return make_annotation([x0 - 1, y0 - 1, x1, y1], labels[name], difficult=difficult)
