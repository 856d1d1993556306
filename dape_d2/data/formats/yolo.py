"""Reader for YOLO's label files: a line an object, in fractions of the image's size.

A line does not say what it is. After the class come a box, a box with keypoints, or a polygon,
and Ultralytics may append a confidence and a track. So all lines of a data set decide together.
"""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...utils.errors import DapeError
from ..dataset import Dataset, Record, finite, make_annotation, read_lines
from .shapes import new_record, polygon_shape

# Boxes may overhang the frame, but larger numbers are pixels.
MAX_FRACTION = 2
# How far a box may leave the frame, or a keypoint its box, in a line that looks like a pose.
POSE_SLACK = 0.02
BOXES, POLYGONS = "boxes", "polygons"


class Row(NamedTuple):
    file: Path
    line: str
    label: float
    values: list[float]

    def error(self, cause: object) -> DapeError:
        return DapeError(f"{self.file}: in the line {self.line[:60]!r}: {cause}.")

    @property
    def track(self) -> int | None:
        """The last number, if it is written as a whole one and follows a possible confidence."""
        word = self.line.rsplit(maxsplit=1)[-1]
        follows = len(self.values) % 2 == 0 and self.values[-2] > 0
        return int(word) if word.isdecimal() and follows else None


def read_yolo(
    paths: Sequence[Path], names: Callable[[Path], Dataset], shape: str | None = None
) -> list[Dataset]:
    """One data set a file.

    Args:
        names: gives the classes of a folder's files, as a data set without images.
        shape: BOXES or POLYGONS, if the data says what its lines of over six numbers are.
    """
    files = [_rows(path) for path in paths]
    long = [row for rows in files for row in rows if len(row.values) > 5]
    tracked = any((row.track or 0) > 1 and not _has_flags(row) for row in long)
    shape = shape or _shape(long, tracked)
    datasets = []
    for path, rows in zip(paths, files):
        known = names(path.parent)
        objects = [_object(row, len(known.classes), shape, tracked) for row in rows]
        record = new_record(path.stem) | {"relative": True, "annotations": objects}
        datasets.append(Dataset(known.classes, [record], known.class_ids))
    return datasets


def _rows(path: Path) -> list[Row]:
    rows = []
    for line in read_lines(path):
        if not line.startswith("#"):
            try:
                label, *values = map(finite, line.split())
            except ValueError as error:
                worded = re.search(r"[^\W\d_]{2}", line)
                hint = ". YOLO has only numbers; KITTI and DOTA are not read" if worded else ""
                raise Row(path, line, 0, []).error(f"{error}{hint}") from error
            rows.append(Row(path, line, label, values))
    return rows


def _shape(rows: list[Row], tracked: bool) -> str:
    """What the long rows are. Only polygons differ in length."""
    if not rows or (tracked and all(len(row.values) == 6 for row in rows)):
        return BOXES
    if all(map(_has_flags, rows)) and any(2 in row.values[6::3] for row in rows):
        return BOXES
    advice = "In a data.yaml, say `task: segment` for polygons, or `task: detect` for boxes"
    if not tracked and all(row.track == 1 for row in rows):
        raise rows[0].error(f"it could end in a corner, or in a confidence and a track. {advice}")
    if len({len(row.values) for row in rows}) > 1:
        return POLYGONS
    if all(_has_flags(row) and _fits_a_pose(row, 3) for row in rows):
        return BOXES
    could_be_pose = any(all(_fits_a_pose(row, step) for row in rows) for step in (2, 3))
    if could_be_pose and not all(_is_outline(_coordinates(row, tracked)) for row in rows):
        raise rows[0].error(f"it could be a polygon, or a box with keypoints. {advice}")
    return POLYGONS


def _has_flags(row: Row) -> bool:
    """Whether keypoints of x, y and a visibility could follow a box."""
    flags = row.values[6::3]
    return bool(flags) and all(flag in (0, 1, 2) for flag in flags)


def _fits_a_pose(row: Row, step: int) -> bool:
    """Whether the first numbers are a box in the frame, and the rest points in that box."""
    (x, y, w, h), rest = row.values[:4], row.values[4:]
    if max(abs(x - 0.5) + w / 2, abs(y - 0.5) + h / 2) > 0.5 + POSE_SLACK or len(rest) < step:
        return False
    points = [rest[start : start + 2] for start in range(0, len(rest) - step + 1, step)]
    inside = [
        max(abs(px - x) - w / 2, abs(py - y) - h / 2) <= POSE_SLACK
        for px, py in points
        if px or py  # an unseen keypoint is at 0, 0
    ]
    return sum(inside) >= 0.8 * len(inside)


def _is_outline(values: list[float]) -> bool:
    """An oriented box, or five and more corners that go round one way: no pose does by chance."""
    points = np.reshape(values, (-1, 2))
    if len(points) < 5:
        return len(points) == 4 and np.allclose(points[::2].sum(0), points[1::2].sum(0), atol=2e-3)
    around = np.unwrap(np.arctan2(*(np.vstack([points, points[:1]]) - points.mean(0)).T))
    steps = np.diff(around)
    return bool(abs(steps.sum()) < 7 and (steps.min() >= 0 or steps.max() <= 0))


def _coordinates(row: Row, tracked: bool) -> list[float]:
    """A polygon's, without a confidence or a track."""
    extra = 2 if tracked and row.track is not None else len(row.values) % 2
    return row.values[: len(row.values) - extra]


def _object(row: Row, num_classes: int, shape: str, tracked: bool) -> Record:
    if len(row.values) < 4:
        raise row.error("expected a class and then x y width height, or a polygon")
    if not (row.label.is_integer() and 0 <= row.label < num_classes):
        last = num_classes - 1
        raise row.error(f"class {row.label:g} has no name; there are names for 0 to {last}")
    is_pose = _has_flags(row) and 2 in row.values[6::3] and not tracked
    values = row.values[:4] if shape == BOXES or is_pose else _coordinates(row, tracked)
    values = values if len(values) > 4 else row.values[:4]
    if max(map(abs, values)) > MAX_FRACTION:
        raise row.error("coordinates must be fractions of the image's size, not pixels")
    if len(values) > 4:
        return polygon_shape(zip(values[::2], values[1::2]), int(row.label))
    x, y, w, h = values
    return make_annotation([x - w / 2, y - h / 2, x + w / 2, y + h / 2], int(row.label))
