"""Reader for LabelMe's JSON: one file an image."""

import base64
import io
import json
import math
from collections.abc import Hashable
from pathlib import Path

import numpy as np
from PIL import Image

from ..dataset import Dataset, Record, finite, make_annotation, read_bytes
from . import shapes
from .locate import image_key

# LabelMe's converters give these no class.
NO_OBJECT = ("__ignore__", "_background_")
OUTLINES = ("polygon", "oriented_rectangle", "rotation")


def read_labelme(path: Path) -> Dataset:
    with shapes.parsing(path, "LabelMe JSON"):
        content = json.loads(read_bytes(path))
        # The file's own name counts: imagePath goes stale when both files are renamed.
        stated = content.get("imagePath") or path.stem
        name = stated if image_key(stated) == image_key(path.stem) else path.stem
        record = shapes.new_record(name, content.get("imageWidth"), content.get("imageHeight"))
        record["other_names"] = [stated]
        groups: dict[Hashable, Record] = {}
        for shape in content["shapes"]:
            _add(record, shape, groups)
        return shapes.by_name([record])


def _add(record: Record, shape: Record, groups: dict[Hashable, Record]) -> None:
    label, kind = shape["label"], (shape.get("shape_type") or "polygon").strip().lower()
    points = [(finite(x), finite(y)) for x, y in shape["points"]]
    if label in NO_OBJECT:
        shapes.skip(record, kind, label)
    elif kind == "rectangle":  # two corners in the order of the drag, or all four
        box = shapes.polygon_shape(points, label)["bbox"]
        record["annotations"].append(make_annotation(box, label))
    elif kind in OUTLINES:
        outline = shapes.polygon_shape(points, label)
        shapes.add_polygon(record, outline, shape.get("group_id"), groups)
    elif kind == "circle":
        (x, y), radius = points[0], math.dist(*points)
        record["annotations"].append(shapes.ellipse_shape(x, y, radius, radius, label, 0))
    elif kind == "mask":
        shapes.add_mask(record, _patch(shape["mask"]), int(points[0][0]), int(points[0][1]), label)
    else:
        shapes.skip(record, kind, label)


def _patch(code: str) -> np.ndarray:
    try:
        with Image.open(io.BytesIO(base64.b64decode(code))) as image:
            shapes.check_mask_size(image.height, image.width)
            return np.asarray(image.convert("L")) > 0
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError("a mask is no readable image") from error
