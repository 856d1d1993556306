"""Reader for CVAT's own XML, for images and for the frames of a video."""

from collections import defaultdict
from collections.abc import Hashable
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from ..dataset import Dataset, Record, finite, read_bytes
from . import shapes

Node = ElementTree.Element


def read_cvat(path: Path) -> Dataset:
    with shapes.parsing(path, "CVAT XML"):
        root = ElementTree.fromstring(read_bytes(path))
        records = [*map(_image, root.findall("image")), *_frames(root)]
        if not records:
            raise ValueError("it has no <image> and no <track>")
        # A skeleton's points are labels too, with a parent.
        labels = [node for node in root.iterfind("meta//label") if not node.findtext("parent")]
        names = (node.findtext("name") for node in labels if node.findtext("type") != "tag")
        return shapes.by_name(records, filter(None, names))


def _image(node: Node) -> Record:
    record = shapes.new_record(node.attrib["name"], node.get("width"), node.get("height"))
    record["subset"] = node.get("subset")
    groups: dict[Hashable, Record] = {}
    for shape in node:
        if shape.tag != "tag":
            _add(record, shape, shape.attrib["label"], groups)
    return record


def _frames(root: Node) -> list[Record]:
    """CVAT writes a track's shape for every frame, and saves the frames as frame_000000.PNG."""
    size = [root.findtext(f"meta//original_size/{side}") for side in ("width", "height")]
    frames = defaultdict(list)
    for track in root.findall("track"):
        for shape in track:
            if "frame" in shape.attrib and shape.get("outside") != "1":
                key = track.get("subset", ""), int(shape.attrib["frame"])
                frames[key].append((shape, track.attrib["label"]))
    records = []
    for subset, frame in sorted(frames):
        record = shapes.new_record(f"frame_{frame:06}.png", *size) | {"subset": subset}
        for shape, label in frames[subset, frame]:
            _add(record, shape, label, {})
        records.append(record)
    return records


def _add(record: Record, node: Node, label: str, groups: dict[Hashable, Record]) -> None:
    def numbers(*names: str) -> list[float]:
        return [finite(node.attrib[name]) for name in names]

    degrees = finite(node.get("rotation") or 0)
    match node.tag if label.strip() else f"{node.tag} without a class":
        case "box":
            box = numbers("xtl", "ytl", "xbr", "ybr")
            record["annotations"].append(shapes.box_shape(box, label, degrees))
        case "ellipse":
            x, y, rx, ry = numbers("cx", "cy", "rx", "ry")
            record["annotations"].append(shapes.ellipse_shape(x, y, rx, ry, label, degrees))
        case "polygon":
            points = (point.split(",") for point in node.attrib["points"].split(";"))
            group = int(node.get("group_id") or 0) or None
            shapes.add_polygon(record, shapes.polygon_shape(points, label), group, groups)
        case "mask":
            left, top, width, height = map(int, numbers("left", "top", "width", "height"))
            shapes.check_mask_size(height, width)
            runs = [*map(int, node.attrib["rle"].split(","))]
            if sum(runs) != height * width or min(runs) < 0:
                raise ValueError(f"the runs of a {label} mask do not add up to its size")
            patch = np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(height, width)
            shapes.add_mask(record, patch, left, top, label)
        case other:
            shapes.skip(record, other, label)
