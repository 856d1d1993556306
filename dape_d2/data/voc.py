"""Reader for PASCAL VOC's folder layout."""

from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

from ..errors import DapeError
from .dataset import Dataset, Record, finite, make_annotation

VOC_CLASSES = (
    "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow",
    "diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train",
    "tvmonitor",
)  # fmt: skip


def image_set_file(folder: Path, image_set: str) -> Path:
    return folder / "ImageSets" / "Main" / f"{image_set}.txt"


def read_voc(folder: Path, image_set: str, classes: Sequence[str] = VOC_CLASSES) -> Dataset:
    """Read the annotations of the images that `ImageSets/Main/<image_set>.txt` lists.

    VOC's one-based inclusive pixels become zero-based edges: xmin and ymin lose 1.
    """
    path = image_set_file(folder, image_set)
    records = []
    try:
        for image_id in path.read_text(encoding="utf-8-sig").split():
            path = folder / "Annotations" / f"{image_id}.xml"
            root = ElementTree.parse(path).getroot()
            records.append(
                {
                    "file_name": str(folder / "JPEGImages" / f"{image_id}.jpg"),
                    "image_id": image_id,
                    "height": int(_number(root, "size/height")),
                    "width": int(_number(root, "size/width")),
                    "annotations": [_object(node, classes) for node in root.findall("object")],
                }
            )
    except OSError as error:
        raise DapeError(f"{path}: {error.strerror}.") from error
    except (ElementTree.ParseError, ValueError) as error:
        raise DapeError(f"{path}: {error}.") from error
    return Dataset(tuple(classes), records)


def _text(node: ElementTree.Element, tag: str) -> str:
    if not (text := node.findtext(tag, "").strip()):
        raise ValueError(f"<{node.tag}> has no <{tag}>")
    return text


def _number(node: ElementTree.Element, tag: str) -> float:
    return finite(_text(node, tag))


def _object(node: ElementTree.Element, classes: Sequence[str]) -> Record:
    name = _text(node, "name")
    if name not in classes:
        raise ValueError(f"unknown class {name!r}")
    x0, y0, x1, y1 = (_number(node, f"bndbox/{tag}") for tag in ("xmin", "ymin", "xmax", "ymax"))
    difficult = int(node.findtext("difficult", "").strip() or 0)
    return make_annotation([x0 - 1, y0 - 1, x1, y1], classes.index(name), difficult=difficult)
