"""What is wrong with a data set, and the repair of sizes that disagree with the images."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..utils.errors import DapeError
from .dataset import BoxMode, Dataset, Record, xyxy
from .images import ON_ITS_SIDE, Header, read_header

# Tools disagree by a pixel on where an image starts, and YOLO's fractions are rounded.
SLACK = 1.01

logger = logging.getLogger(__name__)


class Problem(NamedTuple):
    """`file` is the image concerned, if there is one. `message` names it too."""

    kind: str
    file: str | None
    message: str


def is_degenerate(annotation: Record) -> bool:
    """At most a pixel wide or high. In VOC's pixels, a stray click makes a box of one."""
    x0, y0, x1, y1 = xyxy(annotation)
    return min(x1 - x0, y1 - y0) <= SLACK


def find_problems(dataset: Dataset) -> list[Problem]:
    """Those that the annotations show by themselves."""
    problems = []
    for record in dataset.records:
        file = record["file_name"]
        for annotation in record["annotations"]:
            if is_degenerate(annotation):
                kind, fault = "degenerate_box", "is at most one pixel wide or high"
            elif not _in_frame(annotation, record):
                kind, fault = "out_of_frame_box", f"leaves the {_size(record)} image"
            else:
                continue
            name = dataset.classes[annotation["category_id"]]
            box = ", ".join(f"{value:g}" for value in xyxy(annotation))
            problems.append(Problem(kind, file, f"{file}: the {name} at ({box}) {fault}."))
    return problems + [
        Problem("repeated_image", file, f"{file} is listed {count} times.")
        for file, count in Counter(record["file_name"] for record in dataset.records).items()
        if count > 1
    ]


def log_problems(problems: Sequence[Problem]) -> None:
    for kind, count in Counter(problem.kind for problem in problems).items():
        first = next(problem.message for problem in problems if problem.kind == kind)
        more = f" `dape data check` lists {count - 1} more of the kind." if count > 1 else ""
        logger.warning("%s%s", first, more)


def fit_to_images(dataset: Dataset) -> tuple[Dataset, list[Problem]]:
    """Give each record its file's size. One with neither a size nor a file is left out."""
    records, problems = [], []
    for record in dataset.records:
        file, sized = record["file_name"], min(record["height"], record["width"]) > 0
        try:
            header = read_header(file)
        except DapeError as error:
            kind = "unreadable_image" if os.path.exists(file) else "missing_image"
            problems.append(Problem(kind, file, f"{error}{'' if sized else ' It is left out.'}"))
            records += [record] * sized
            continue
        fitted = record | {"height": header.height, "width": header.width}
        if sized and _size(fitted) != _size(record):
            fitted["annotations"], action = _follow_image(record, header)
            sizes = f"is {_size(fitted)} pixels, but its annotations say {_size(record)}"
            problems.append(Problem("size_mismatch", file, f"{file} {sizes}; boxes are {action}."))
        records.append(fitted)
    return replace(dataset, records=records), problems


def _size(record: Record) -> str:
    return f"{record['width']}x{record['height']}"


def _in_frame(annotation: Record, record: Record) -> bool:
    x0, y0, x1, y1 = xyxy(annotation)
    return max(-x0, -y0, x1 - record["width"], y1 - record["height"]) <= SLACK


def _follow_image(record: Record, header: Header) -> tuple[list[Record], str]:
    """The annotations in the file's pixels, if the stated size shows what happened to it."""
    objects, stated = record["annotations"], np.array([record["width"], record["height"]])
    actual = np.array([header.width, header.height])
    if all(_in_frame(annotation, record) for annotation in objects):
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
