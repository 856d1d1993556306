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


def read_voc(
    folder: Path,
    image_set: str | None,
    classes: Sequence[str] | None = VOC_CLASSES,
    images: Path | None = None,
) -> Dataset:
    """Read the annotations of the images that `ImageSets/Main/<image_set>.txt` lists, or of all.

    VOC's one-based inclusive pixels become zero-based edges: xmin and ymin lose 1.

    Args:
        classes: None for those that occur, in alphabetical order.
        images: their folder, if that is not `JPEGImages`.
    """
    path, images = image_set_file(folder, image_set or ""), images or folder / "JPEGImages"
    labels, records = {name: label for label, name in enumerate(classes or ())}, []
    try:
        if image_set is None:
            ids = sorted(file.stem for file in (folder / "Annotations").glob("*.xml"))
        else:
            lines = path.read_text(encoding="utf-8-sig").splitlines()
            ids = [line.strip() for line in lines if line.strip()]
        for image_id in ids:
            path = folder / "Annotations" / f"{image_id}.xml"
            root = ElementTree.parse(path).getroot()
            objects = root.findall("object")
            for node in objects if classes is None else ():
                labels.setdefault(_text(node, "name"), len(labels))
            records.append(
                {
                    "file_name": str(images / _image_name(image_id, root)),
                    "image_id": image_id,
                    "height": int(_number(root, "size/height")),
                    "width": int(_number(root, "size/width")),
                    "annotations": [_object(node, labels) for node in objects],
                }
            )
    except OSError as error:
        raise DapeError(f"{path}: {error.strerror}.") from error
    except (ElementTree.ParseError, ValueError) as error:
        raise DapeError(f"{path}: {error}.") from error
    dataset = Dataset(tuple(labels), records)
    return dataset.select(sorted(labels)) if classes is None else dataset


def _image_name(image_id: str, root: ElementTree.Element) -> str:
    """The file's own name counts; <filename> is often stale, but tells the kind of image."""
    stem, dot, suffix = root.findtext("filename", "").strip().rpartition(".")
    return f"{image_id}.{suffix if dot and stem.endswith(image_id) else 'jpg'}"


def _text(node: ElementTree.Element, tag: str) -> str:
    if not (text := node.findtext(tag, "").strip()):
        raise ValueError(f"<{node.tag}> has no <{tag}>")
    return text


def _number(node: ElementTree.Element, tag: str) -> float:
    return finite(_text(node, tag))


def _object(node: ElementTree.Element, labels: dict[str, int]) -> Record:
    name = _text(node, "name")
    if name not in labels:
        raise ValueError(f"unknown class {name!r}")
    x0, y0, x1, y1 = (_number(node, f"bndbox/{tag}") for tag in ("xmin", "ymin", "xmax", "ymax"))
    difficult = int(node.findtext("difficult", "").strip() or 0)
    return make_annotation([x0 - 1, y0 - 1, x1, y1], labels[name], difficult=difficult)
