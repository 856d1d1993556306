"""Labelled images that a program holds, as a data set. No pixel is written to disk."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..utils.errors import DapeError
from .dataset import Dataset, Record, class_name, hash_pixels, make_annotation
from .formats import read_data
from .formats.discovery import Purpose
from .images import ImageSource, load_image, read_header
from .problems import find_problems, log_problems
from .repairs import repair

# An image, and by class name its (n, 4) boxes: (x0, y0, x1, y1) in the upright image's pixels.
Example = tuple[ImageSource, Mapping[str, Any]]
Data = str | Path | Iterable[Example]
FORM = 'Give pairs such as (image, {"cat": [[x0, y0, x1, y1]]}).'


def in_memory(pixels: np.ndarray, name: str) -> Record:
    """The record of (H, W, 3) uint8 RGB pixels, as yet without annotations."""
    return {
        "file_name": name,
        "image_id": name,
        "height": pixels.shape[0],
        "width": pixels.shape[1],
        "annotations": [],
        "pixels": pixels,
        "pixels_hash": hash_pixels(pixels),
    }


def is_path(data: object) -> bool:
    return isinstance(data, str | os.PathLike)


def open_data(data: Any, images: str | Path | None, part: str | None, purpose: Purpose) -> Dataset:
    """`read_data` for a path, and `read_examples` for any other `Data`."""
    if is_path(data):
        return read_data(data, images, part, purpose=purpose)
    if images or part:
        raise DapeError("Images in memory take no `images` or `part`.")
    return read_examples(data)


def read_examples(examples: Iterable[Example]) -> Dataset:
    """Classes are numbered as they first come. An image without boxes is known to be empty."""
    labels: dict[str, int] = {}
    records = []
    for index, example in enumerate(examples):
        match example:
            case (image, Mapping() as objects):
                record = _record(image, index)
            case _:
                raise DapeError(f"Example {index} is no image with its boxes. {FORM}")
        for name, boxes in objects.items():
            label = labels.setdefault(class_name(name), len(labels))
            corners = _corners(boxes, f"The {name} boxes of {record['file_name']}")
            record["annotations"] += [make_annotation(box, label) for box in corners]
        records.append(record)
    if not records:
        raise DapeError(f"There are no images. {FORM}")
    dataset, repaired = repair(Dataset(tuple(labels), records))
    log_problems(repaired + find_problems(dataset))
    return dataset


def _record(image: Any, index: int) -> Record:
    if is_path(image):
        height, width, _ = read_header(image)
        record = {"file_name": os.fspath(image), "height": height, "width": width}
        return record | {"image_id": index, "annotations": []}
    # A copy, since a camera or a generator may fill the same array again.
    return in_memory(load_image(image).copy(), f"image {index}") | {"image_id": index}


def _corners(boxes: Any, subject: str) -> list[list[float]]:
    try:
        corners = np.array(boxes.tolist() if hasattr(boxes, "tolist") else boxes, float, ndmin=2)
    except (TypeError, ValueError) as error:
        raise DapeError(f"{subject} are not numbers. {FORM}") from error
    if not corners.size:
        return []
    if corners.shape[1:] != (4,) or not np.isfinite(corners).all():
        raise DapeError(f"{subject} are not finite numbers in fours. {FORM}")
    if corners.max() <= 1:
        raise DapeError(f"{subject} seem to be fractions of the image. Give pixels.")
    # Unlike a file's, they name no format, so these may well be widths and heights.
    if (corners[:, 2:] < corners[:, :2]).any():
        raise DapeError(f"{subject} end before they start. Give corners, not widths and heights.")
    return corners.tolist()
