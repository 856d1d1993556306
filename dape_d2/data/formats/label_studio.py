"""Reader for Label Studio's JSON and JSON-MIN. Coordinates are percentages."""

import json
import re
from collections import defaultdict
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

import numpy as np

from ..dataset import Dataset, Record, finite, read_bytes
from . import shapes
from .kinds import names_an_image

GEOMETRY = ("x", "points", "rle")


def read_label_studio(path: Path) -> Dataset:
    with shapes.parsing(path, "Label Studio JSON"):
        content = json.loads(read_bytes(path))
        # JSON-MIN repeats a task for each of its annotations.
        tasks = defaultdict(list)
        for task in content if isinstance(content, list) else [content]:
            tasks[_address(task), task.get("id")].append(task)
        return shapes.by_name([_record(address, same) for (address, _), same in tasks.items()])


def _address(task: Record) -> str:
    data = task.get("data", task)
    texts = [value for value in data.values() if isinstance(value, str)]
    images = [text for text in texts if names_an_image(_file(text))]
    if not isinstance(address := data.get("image") or next(iter(images), None), str):
        raise ValueError(f"the task {task.get('id')} names no single image")
    return address


def _file(address: str) -> str:
    """The path in an upload's address, a bucket's, or /data/local-files/?d=PATH."""
    if not re.match(r"/data/|\w{2,}://", address):
        return address
    parts = urlsplit(address)
    return parse_qs(parts.query).get("d", [unquote(parts.path)])[0]


def _record(address: str, tasks: list[Record]) -> Record:
    record = shapes.new_record(name := _file(address))
    # An upload gains a prefix, and loses its spaces.
    own = re.sub("^[0-9a-f]{8}-", "", name.rpartition("/")[2])
    record["other_names"] = [own, own.replace("_", " ")]
    versions = [version for task in tasks for version in _versions(task)]
    if not versions:
        return record | {"unlabelled": True}
    *_, regions = max(reversed(versions), key=lambda version: version[:2])
    if len(versions) > 1:
        text = f"of its {len(versions)} annotations, the ground truth or else the latest is read"
        shapes.note(record, "several_annotations", text)
    for region in regions:
        _add(record, region)
    return record


def _versions(task: Record) -> list[tuple[bool, str, list[Record]]]:
    """For each annotation: whether it is the ground truth, its time, and its flattened regions."""
    if "data" not in task:
        lists = [value for value in task.values() if isinstance(value, list)]
        regions = [r for items in lists for r in items if isinstance(r, dict) and _has_shape(r)]
        done = regions or task.get("annotation_id")
        return [(False, task.get("updated_at") or "", regions)] if done else []
    versions = []
    for annotation in task.get("annotations") or task.get("completions") or []:
        if annotation.get("was_cancelled") or annotation.get("skipped"):
            continue
        # A shape and its class may be two results with one id.
        merged: dict[Any, Record] = defaultdict(dict)
        for index, result in enumerate(annotation["result"]):
            merged[result.get("id") or index] |= result | result.get("value", {})
        regions = [*filter(_has_shape, merged.values())]
        time = str(annotation.get("updated_at") or "")
        versions.append((bool(annotation.get("ground_truth")), time, regions))
    return versions


def _has_shape(region: Record) -> bool:
    return any(key in region for key in GEOMETRY)


def _add(record: Record, region: Record) -> None:
    lists = [v for key, v in region.items() if key.endswith("labels") and isinstance(v, list)]
    labels = [label for items in lists for label in items] or region.get("choices")
    if not labels:
        return shapes.skip(record, "region without a class", region.get("id", ""))
    width, height = (int(finite(region[f"original_{side}"])) for side in ("width", "height"))
    record |= {"width": width, "height": height}

    def pixels(x: Any, y: Any) -> tuple[float, float]:
        return round(finite(x) * width / 100, 6), round(finite(y) * height / 100, 6)

    degrees, add = finite(region.get("rotation") or 0), record["annotations"].append
    for label in dict.fromkeys(labels):
        if "rle" in region:
            shapes.add_mask(record, _brush(region["rle"], height, width), 0, 0, label)
        elif "points" in region:
            add(shapes.polygon_shape((pixels(*point) for point in region["points"]), label))
        elif "radiusX" in region:
            centre = pixels(region["x"], region["y"])
            radii = pixels(region["radiusX"], region["radiusY"])
            add(shapes.ellipse_shape(*centre, *radii, label, degrees))
        elif "height" in region:
            x, y = pixels(region["x"], region["y"])
            w, h = pixels(region["width"], region["height"])
            add(shapes.box_shape([x, y, x + w, y + h], label, degrees, pivot=(x, y)))
        else:
            shapes.skip(record, "keypoint", label)


def _brush(code: list[int], height: int, width: int) -> np.ndarray:
    """A stream of bits: a header, then runs of RGBA values that are repeated or spelled out."""
    shapes.check_mask_size(height, width)
    bits, position = "".join(f"{byte:08b}" for byte in bytes(iter(code))), 0

    def take(count: int) -> int:
        nonlocal position
        if (position := position + count) > len(bits):
            raise ValueError("a brush mask ends early")
        return int(bits[position - count : position], 2)

    if take(32) != height * width * 4:
        raise ValueError("a brush mask is not of its image's size")
    value_bits, run_bits = take(5) + 1, [take(4) + 1 for _ in range(4)]
    values, done = np.zeros(height * width * 4, bool), 0
    while done < len(values):
        repeated, run = take(1), take(run_bits[take(2)]) + 1
        found = [take(value_bits) > 0 for _ in range(1 if repeated else run)]
        values[done : done + run] = found
        done += run
    return values[3::4].reshape(height, width)
