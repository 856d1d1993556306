"""Reader and writer for COCO JSON."""

import json
import os
import re
from collections import Counter
from pathlib import Path
from typing import Any

from ..dataset import BoxMode, Dataset, Record, class_name, finite, read_bytes, xywh, xyxy
from .shapes import box_shape, note, parsing

OPTIONAL_FIELDS = ("area", "iscrowd", "difficult", "segmentation")
# Of the files that DAPE writes for users to keep. They give it in "info", beside a "sampler".
FORMAT_VERSION = 1
FLAGS = {"false": 0, "true": 1, "": 0}
NO_CROWD = (None, 0, "", "0", "false")
CVAT_LICENSES = [{"name": "", "id": 0, "url": ""}]


def read_coco(path: Path, image_root: Path, masks: bool = True) -> Dataset:
    """Read a COCO file whose file names are relative to `image_root`. Classes go by their id.

    Without `masks`, segmentations are dropped as they are parsed: they are most of COCO's memory.
    An image whose size is not stated has the size 0.
    """
    with parsing(path, "COCO JSON"):
        content = json.loads(read_bytes(path), object_hook=None if masks else _without_mask)
        return _parse(content, image_root)


def read_coco_export(path: Path) -> Dataset:
    """Read a COCO file as the tool that wrote it means it. File names stay as they are stated."""
    with parsing(path, "COCO JSON"):
        content = json.loads(read_bytes(path))
        dataset = _parse(content, Path())
        items = content.get("annotations") or []
        by_cvat = path.stem == "instances_default" or content.get("licenses") == CVAT_LICENSES
        plain = {item["category_id"] for item in items if item.get("iscrowd") in NO_CROWD}
        for image, record in zip(content["images"], dataset.records):
            if isinstance(subset := image.get("split") or image.get("subset"), str):
                record["subset"] = subset
            if content.get("annotations") is None:
                record["unlabelled"] = True
            for annotation in record["annotations"]:
                item = items[annotation["position"]]
                extras = item.get("attributes")
                extras = extras if isinstance(extras, dict) else {}
                if (angle := finite(extras.get("rotation") or 0)) and not item.get("segmentation"):
                    annotation |= box_shape(xyxy(annotation), annotation["category_id"], angle)
                    annotation.pop("area", None)
                # CVAT calls every brush mask a crowd. COCO's own stand beside single objects.
                is_mask = annotation.get("iscrowd") and isinstance(item.get("segmentation"), dict)
                suspect = by_cvat or "occluded" in extras or item["category_id"] not in plain
                if is_mask and suspect and extras.get("is_crowd") not in (True, "true"):
                    annotation["iscrowd"] = 0
                    name = dataset.classes[annotation["category_id"]]
                    note(record, "mask_as_crowd", f"a {name} mask with iscrowd 1 is one object")
        return dataset


def _without_mask(node: dict[str, Any]) -> dict[str, Any]:
    node.pop("segmentation", None)
    return node


def plain_id(value: Any) -> int | str:
    """7, 7.0 and "7" are one id."""
    if type(value) is int:
        return value
    if isinstance(value, str):
        return int(value) if re.fullmatch(r"0|-?[1-9][0-9]*", value) else value
    if not (isinstance(value, float) and value.is_integer()):
        raise ValueError(f"{value!r} is no id")
    return int(value)


def _parse(content: dict[str, Any], image_root: Path) -> Dataset:
    if not isinstance(content, dict):
        raise ValueError("expected an object with images, annotations and categories")
    match content.get("info"):
        case {"sampler": _, "format_version": int(version)} if version > FORMAT_VERSION:
            raise ValueError(f"it has DAPE's format {version}. Upgrade DAPE")
    items = content.get("annotations") or []
    names = _class_names(content["categories"], items)
    labels = {id_: label for label, id_ in enumerate(names)}
    records: dict[Any, Record] = {
        (image_id := plain_id(image["id"])): {
            "file_name": str(image_root / image["file_name"]),
            "image_id": image_id,
            "height": int(float(image.get("height") or 0)),
            "width": int(float(image.get("width") or 0)),
            "annotations": [],
        }
        for image in content["images"]
    }
    if len(records) != len(content["images"]):
        raise ValueError("two images have the same id")
    for position, item in enumerate(items):
        for field, known in (("image_id", records), ("category_id", labels)):
            if item[field] not in known:
                item[field] = plain_id(item[field])
                if item[field] not in known:
                    raise ValueError(f"an annotation has the unknown {field} {item[field]!r}")
        box = [*map(finite, item.get("bbox") or _polygons_box(item))]
        if len(box) != 4:
            raise ValueError(f"the bbox {item['bbox']} is not [x, y, width, height]")
        annotation = {
            "bbox": box,
            "bbox_mode": BoxMode.XYWH_ABS,
            "category_id": labels[item["category_id"]],
            "position": position,
        }
        for field in OPTIONAL_FIELDS:
            if (value := item.get(field)) is not None:
                annotation[field] = _unquote(field, value) if type(value) is str else value
        records[item["image_id"]]["annotations"].append(annotation)
    return Dataset(tuple(names.values()), list(records.values()), tuple(names))


def _class_names(categories: list[Record], items: list[Record]) -> dict[int | str, str]:
    """By id, in its order."""
    if nameless := [category["id"] for category in categories if category["name"] in (None, "")]:
        raise ValueError(f"the category {nameless[0]!r} has no name")
    names = {plain_id(category["id"]): class_name(category["name"]) for category in categories}
    if len(names) != len(categories):
        raise ValueError("two categories have the same id")
    if repeated := {name for name, count in Counter(names.values()).items() if count > 1}:
        # Roboflow adds a parent category without objects, often named like a real one.
        used = {plain_id(item["category_id"]) for item in items}
        for name in repeated:
            ids = sorted((id_ for id_ in names if names[id_] == name), key=used.__contains__)
            if ids[-2] in used:
                raise ValueError(f"two categories have the same name, {name!r}")
            names = {id_: names[id_] for id_ in names if id_ not in ids[:-1]}
    return dict(sorted(names.items(), key=lambda item: (isinstance(item[0], str), item[0])))


def _unquote(field: str, text: str) -> float:
    number = finite(FLAGS.get(text.lower(), text))
    return number if field == "area" else int(number)


def _polygons_box(item: Record) -> list[float]:
    if not (isinstance(polygons := item.get("segmentation"), list) and polygons):
        raise KeyError("bbox")
    values = [finite(value) for polygon in polygons for value in polygon]
    x, y = min(values[::2]), min(values[1::2])
    return [x, y, max(values[::2]) - x, max(values[1::2]) - y]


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
