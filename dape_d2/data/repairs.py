"""Makes annotations agree with their images and with themselves, and says what changed."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import cycle
from typing import Any

import numpy as np

from ..utils.errors import DapeError
from .dataset import BoxMode, Dataset, Record, xyxy
from .images import ON_ITS_SIDE, Header, read_header
from .problems import Problem, describe_box, in_frame, size_of


def repair(dataset: Dataset) -> tuple[Dataset, list[Problem]]:
    """Give each record its file's size. One with neither a size nor a file is left out."""
    records, problems = [], list[Problem]()
    for record in dataset.records:
        file, sized = record["file_name"], min(record["height"], record["width"]) > 0
        try:
            header = (
                Header(record["height"], record["width"], 1)
                if "pixels" in record
                else read_header(file)
            )
        except DapeError as error:
            kind = "unreadable_image" if os.path.exists(file) else "missing_image"
            problems.append(Problem(kind, file, f"{error}{'' if sized else ' It is left out.'}"))
            if not sized:
                continue
            header = Header(record["height"], record["width"], 1)
        fitted = record | {"height": header.height, "width": header.width}
        if relative := fitted.pop("relative", False):
            fitted["annotations"] = [_in_pixels(a, header) for a in record["annotations"]]
        fitted["annotations"] = _tidied(fitted, dataset.classes, problems)
        if sized and not relative and size_of(fitted) != size_of(record):
            stated = record | {"annotations": fitted["annotations"]}
            fitted["annotations"], action = _follow_image(stated, header)
            sizes = f"is {size_of(fitted)} pixels, but its annotations say {size_of(record)}"
            problems.append(Problem("size_mismatch", file, f"{file} {sizes}; boxes are {action}."))
        records.append(fitted)
    return replace(dataset, records=records), problems


def _in_pixels(annotation: Record, header: Header) -> Record:
    def scaled(values: list[float]) -> list[float]:
        return [value * side for value, side in zip(values, cycle((header.width, header.height)))]

    moved = annotation | {"bbox": scaled(annotation["bbox"])}
    if "segmentation" in annotation:
        moved["segmentation"] = [*map(scaled, annotation["segmentation"])]
    return moved


def _tidied(record: Record, classes: Sequence[str], problems: list[Problem]) -> list[Record]:
    """The annotations with their corners in order, and each only once."""
    file, kept, seen = record["file_name"], [], dict[tuple[float, ...], list[Any]]()
    for annotation in record["annotations"]:
        x0, y0, x1, y1 = xyxy(annotation)
        box = [min(x0, x1), min(y0, y1), max(x0, x1), max(y0, y1)]
        if x0 > x1 or y0 > y1:
            text = f"{describe_box(annotation, classes)} has swapped corners, which are put right"
            problems.append(Problem("swapped_corners", file, f"{file}: {text}."))
            annotation = annotation | {"bbox": box, "bbox_mode": BoxMode.XYXY_ABS}
            annotation.pop("area", None)
        # Two rods that cross have one box, but not one mask.
        alike = seen.setdefault((annotation["category_id"], annotation.get("iscrowd", 0), *box), [])
        if (mask := annotation.get("segmentation") or None) in alike:
            text = f"{describe_box(annotation, classes)} is repeated, and counts once"
            problems.append(Problem("repeated_box", file, f"{file}: {text}."))
        else:
            alike.append(mask)
            kept.append(annotation)
    return kept


def _follow_image(record: Record, header: Header) -> tuple[list[Record], str]:
    """The annotations in the file's pixels, if the stated size shows what happened to it."""
    objects, stated = record["annotations"], np.array([record["width"], record["height"]])
    actual = np.array([header.width, header.height])
    if all(in_frame(annotation, record) for annotation in objects):
        if header.orientation in ON_ITS_SIDE and (stated[::-1] == actual).all():
            mirrored = np.isin(header.orientation, (6, 7)), np.isin(header.orientation, (7, 8))
            turned = [
                _moved(a, lambda xy: np.where(mirrored, actual - xy[:, ::-1], xy[:, ::-1]))
                for a in objects
            ]
            return turned, "turned with its EXIF orientation"
        scale = actual / stated
        if abs(scale[0] / scale[1] - 1) < 0.01 and abs(actual - stated).max() > 1:
            return [_moved(a, lambda xy: xy * scale) for a in objects], "scaled to it"
    return objects, "taken as they are"


def _moved(annotation: Record, move: Callable[[np.ndarray], np.ndarray]) -> Record:
    """`move` maps (n, 2) points. The stated area no longer holds."""
    corners = np.sort(move(np.reshape(xyxy(annotation), (2, 2))), axis=0)
    moved = annotation | {"bbox": corners.ravel().tolist(), "bbox_mode": BoxMode.XYXY_ABS}
    moved.pop("area", None)
    if isinstance(polygons := annotation.get("segmentation"), list):
        moved["segmentation"] = [
            move(np.array(polygon, float).reshape(-1, 2)).ravel().tolist()
            for polygon in polygons
            if isinstance(polygon, list) and len(polygon) % 2 == 0
        ]
    return moved
