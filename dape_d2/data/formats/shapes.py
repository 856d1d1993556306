"""What the readers share: shapes as annotations, and errors that name the file.

A reader gives a `Dataset` whose records are not yet tied to files. Beside Detectron2's keys, they
may have `other_names` for their image, the `subset` that the file puts it in, `notes` for the
user, and `relative` if coordinates are fractions of the image's size. An unstated size is 0.
"""

import csv
import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError

import numpy as np

from ...utils.errors import DapeError
from ..dataset import Dataset, Record, class_name, finite, make_annotation, xyxy
from ..images import MAX_PIXELS
from ..masks import encode

ELLIPSE_CORNERS = 32
BAD_CONTENT = (
    AttributeError, LookupError, OverflowError, ParseError, RecursionError, TypeError, ValueError,
    csv.Error,
)  # fmt: skip


@contextmanager
def parsing(path: Path, what: str) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise DapeError(f"{path}: the field {error} is missing.") from error
    except BAD_CONTENT as error:
        raise DapeError(f"{path}: not valid {what}: {error}.") from error


def new_record(name: str, width: Any = 0, height: Any = 0) -> Record:
    size = {"height": int(finite(height or 0)), "width": int(finite(width or 0))}
    return {"file_name": name, **size, "annotations": []}


def note(record: Record, kind: str, text: str) -> None:
    record.setdefault("notes", []).append((kind, text))


def skip(record: Record, shape: str, label: Any) -> None:
    note(record, "skipped_shape", f"the {shape} {label!r} gives no box and is left out")


def by_name(records: list[Record], declared: Iterable[str] = ()) -> Dataset:
    """The data set of records whose `category_id`s are still names."""
    annotations = [annotation for record in records for annotation in record["annotations"]]
    for annotation in annotations:
        if (name := annotation["category_id"]) is None or not (name := class_name(name)):
            raise ValueError("an object has no class")
        annotation["category_id"] = name
    names = sorted({*map(class_name, declared), *(a["category_id"] for a in annotations)})
    labels = {name: label for label, name in enumerate(names)}
    for annotation in annotations:
        annotation["category_id"] = labels[annotation["category_id"]]
    for record in records:
        # Something was marked on it, so it is no example of an empty image.
        if not record["annotations"] and "skipped_shape" in dict(record.get("notes", ())):
            record["unlabelled"] = True
    return Dataset(tuple(names), records)


def polygon_shape(points: Iterable[Sequence[Any]], label: Any) -> Record:
    """The enclosing box of (x, y) points, with them as its mask."""
    pairs = [(finite(x), finite(y)) for x, y in points]
    if not pairs:
        raise ValueError(f"a shape of the class {label!r} has no points")
    xs, ys = zip(*pairs)
    outline = [value for pair in pairs for value in pair]
    return make_annotation([min(xs), min(ys), max(xs), max(ys)], label, segmentation=[outline])


def turned(points: Any, degrees: float, pivot: Sequence[float]) -> list[list[float]]:
    """Clockwise, as seen on a screen."""
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    return (np.subtract(points, pivot) @ [[cos, sin], [-sin, cos]] + pivot).round(6).tolist()


def box_shape(
    box: Iterable[Any], label: Any, degrees: float = 0, pivot: Sequence[float] | None = None
) -> Record:
    """An (x0, y0, x1, y1) box, or the one that encloses it after a turn about its centre."""
    x0, y0, x1, y1 = map(finite, box)
    if not degrees % 360:
        return make_annotation([x0, y0, x1, y1], label)
    corners = [[x0, y0], [x1, y0], [x1, y1], [x0, y1]]
    return polygon_shape(turned(corners, degrees, pivot or [(x0 + x1) / 2, (y0 + y1) / 2]), label)


def ellipse_shape(x: float, y: float, rx: float, ry: float, label: Any, degrees: float) -> Record:
    angles = np.linspace(0, 2 * np.pi, ELLIPSE_CORNERS, endpoint=False)
    outline = np.stack([x + rx * np.cos(angles), y + ry * np.sin(angles)], axis=1)
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    dx, dy = round(math.hypot(rx * cos, ry * sin), 6), round(math.hypot(rx * sin, ry * cos), 6)
    shape = polygon_shape(turned(outline, degrees, [x, y]), label)
    return shape | {"bbox": [x - dx, y - dy, x + dx, y + dy]}


def check_mask_size(height: int, width: int) -> None:
    if not (min(height, width) > 0 and height * width <= MAX_PIXELS):
        raise ValueError(f"a mask cannot be {width}x{height} pixels")


def add_mask(record: Record, patch: np.ndarray, left: int, top: int, label: Any) -> None:
    """Add the object of a boolean (h, w) patch of the image."""
    check_mask_size(record["height"], record["width"])
    mask = np.zeros((record["height"], record["width"]), bool, order="F")
    window = mask[max(top, 0) :, max(left, 0) :]
    patch = patch[max(-top, 0) :, max(-left, 0) :][: window.shape[0], : window.shape[1]]
    window[: patch.shape[0], : patch.shape[1]] = patch
    if not patch.any():
        return skip(record, "empty mask", label)
    xs, ys = np.flatnonzero(mask.any(0)), np.flatnonzero(mask.any(1))
    box = [float(edge) for edge in (xs[0], ys[0], xs[-1] + 1, ys[-1] + 1)]
    code = encode(mask)
    code["counts"] = code["counts"].decode()
    record["annotations"].append(make_annotation(box, label, segmentation=code))


def add_polygon(record: Record, shape: Record, group: Any, groups: dict[Hashable, Record]) -> None:
    """Polygons of one class and group are pieces of one object."""
    whole = shape if group is None else groups.setdefault((shape["category_id"], group), shape)
    if whole is shape:
        record["annotations"].append(shape)
        return
    boxes = np.array([xyxy(whole), xyxy(shape)])
    whole["bbox"] = [*boxes[:, :2].min(0).tolist(), *boxes[:, 2:].max(0).tolist()]
    whole["segmentation"] += shape["segmentation"]
