"""Reader and writer for COCO JSON."""

import json
import os
from pathlib import Path
from typing import Any

from detectron2.structures import BoxMode

from ..errors import DapeError
from .dataset import Dataset, Record, finite, xywh

OPTIONAL_FIELDS = ("area", "iscrowd", "difficult", "segmentation")


def read_coco(path: Path, image_root: Path, masks: bool = True) -> Dataset:
    """Read a COCO file whose file names are relative to `image_root`. Classes go by their id.

    Without `masks`, segmentations are dropped as they are parsed: they are most of COCO's memory.
    """
    try:
        content = json.loads(path.read_bytes(), object_hook=None if masks else _without_mask)
        return _parse(content, image_root)
    except OSError as error:
        raise DapeError(f"{path}: {error.strerror}.") from error
    except KeyError as error:
        raise DapeError(f"{path}: the field {error} is missing.") from error
    except (TypeError, ValueError) as error:
        raise DapeError(f"{path}: not valid COCO JSON: {error}.") from error


def _without_mask(node: dict[str, Any]) -> dict[str, Any]:
    node.pop("segmentation", None)
    return node


def _parse(content: dict[str, Any], image_root: Path) -> Dataset:
    categories = sorted(content["categories"], key=lambda category: category["id"])
    classes = tuple(category["name"] for category in categories)
    labels = {category["id"]: label for label, category in enumerate(categories)}
    records: dict[Any, Record] = {
        image["id"]: {
            "file_name": str(image_root / image["file_name"]),
            "image_id": image["id"],
            "height": int(image["height"]),
            "width": int(image["width"]),
            "annotations": [],
        }
        for image in content["images"]
    }
    if len(records) != len(content["images"]):
        raise ValueError("two images have the same id")
    if min(len(labels), len(set(classes))) != len(categories):
        raise ValueError("two categories have the same id or name")
    for position, item in enumerate(content["annotations"]):
        for field, known in (("image_id", records), ("category_id", labels)):
            if item[field] not in known:
                raise ValueError(f"an annotation has the unknown {field} {item[field]!r}")
        x, y, width, height = map(finite, item["bbox"])
        annotation = {
            "bbox": [x, y, width, height],
            "bbox_mode": BoxMode.XYWH_ABS,
            "category_id": labels[item["category_id"]],
            "position": position,
        }
        records[item["image_id"]]["annotations"].append(annotation | _optional_fields(item))
    return Dataset(classes, list(records.values()))


def _optional_fields(annotation: Record) -> Record:
    return {field: annotation[field] for field in OPTIONAL_FIELDS if field in annotation}


def to_coco(dataset: Dataset, image_root: Path | None = None) -> dict[str, Any]:
    """The content of a COCO file. Images, classes and annotations are numbered from 1."""
    images, annotations = [], []
    for image_id, record in enumerate(dataset.records, start=1):
        file = record["file_name"]
        images.append(
            {
                "id": image_id,
                "file_name": Path(
                    os.path.relpath(file, image_root) if image_root else file
                ).as_posix(),
                "height": record["height"],
                "width": record["width"],
            }
        )
        for annotation in record["annotations"]:
            box = xywh(annotation)
            item = {
                "image_id": image_id,
                "category_id": annotation["category_id"] + 1,
                "bbox": box,
                "area": box[2] * box[3],
                "iscrowd": 0,
            }
            annotations.append(item | _optional_fields(annotation))
    return {
        "info": {},
        "images": images,
        "annotations": [{"id": id_} | item for id_, item in enumerate(annotations, start=1)],
        "categories": [{"id": id_, "name": name} for id_, name in enumerate(dataset.classes, 1)],
    }
