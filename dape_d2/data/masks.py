"""COCO's segmentations: polygons, and run-length codes as lists or strings."""

from typing import TYPE_CHECKING, Any

import numpy as np
from pycocotools import mask as mask_util

from ..utils.errors import DapeError
from .dataset import Dataset, Record, finite

if TYPE_CHECKING:
    from detectron2.data.transforms import TransformList

# A compressed run-length code: {"size": [height, width], "counts": bytes}.
Rle = dict[str, Any]


def encode(mask: np.ndarray) -> Rle:
    """The code of an (H, W) boolean mask."""
    return mask_util.encode(np.asfortranarray(mask, dtype=np.uint8))


def to_rle(annotation: Record, record: Record) -> Rle:
    """An annotation's mask at the size of its image."""
    shape, size = _parse(annotation, record), (record["height"], record["width"])
    return shape if isinstance(shape, dict) else _rasterise(shape, size)


def transformed_masks(
    annotations: list[Record], record: Record, transforms: "TransformList", size: tuple[int, int]
) -> np.ndarray:
    """(G, H, W) boolean masks after `transforms`, which end at `size`."""
    masks = np.zeros((len(annotations), *size), dtype=bool)
    for mask, annotation in zip(masks, annotations):
        if isinstance(shape := _parse(annotation, record), dict):
            mask[:] = transforms.apply_segmentation(np.ascontiguousarray(mask_util.decode(shape)))
        else:
            moved = [transforms.apply_coords(polygon) for polygon in shape]
            mask[:] = mask_util.decode(_rasterise(moved, size))
    return masks


def check_masks(dataset: Dataset) -> None:
    """Refuse data with an object whose mask cannot be read."""
    for record in dataset.records:
        for annotation in record["annotations"]:
            _parse(annotation, record)


def _rasterise(polygons: list[np.ndarray], size: tuple[int, int]) -> Rle:
    return mask_util.merge(mask_util.frPyObjects([p.ravel().tolist() for p in polygons], *size))


def _decompress(code: str | bytes) -> list[int]:
    """Signed groups of five bits; from the fourth run on, differences from two runs before."""
    runs: list[int] = []
    value = shift = 0
    for byte in code.encode() if isinstance(code, str) else code:
        bits = byte - ord("0")
        value, shift = value | (bits & 31) << shift, shift + 5
        if not bits & 32:
            value -= (1 << shift) if bits & 16 else 0
            runs.append(value + (runs[-2] if len(runs) > 2 else 0))
            value = shift = 0
    return runs


def _parse(annotation: Record, record: Record) -> Rle | list[np.ndarray]:
    """A compressed code, or (n, 2) polygons. pycocotools itself checks nothing."""
    shape, size = annotation.get("segmentation") or [], [record["height"], record["width"]]
    try:
        if isinstance(shape, dict):
            if list(shape["size"]) != size:
                raise ValueError(f"its size is {shape['size']}, but the image's is {size}")
            runs = shape["counts"]
            runs = _decompress(runs) if isinstance(runs, str | bytes) else list(runs)
            if sum(runs) != size[0] * size[1] or min(runs) < 0:
                raise ValueError("its runs do not add up to the image")
            return mask_util.frPyObjects({"size": size, "counts": runs}, *size)
        polygons = [np.reshape([*map(finite, polygon)], (-1, 2)) for polygon in shape]
        # Fewer than three points enclose nothing, and pycocotools would read two as a box.
        if not (polygons := [polygon for polygon in polygons if len(polygon) > 2]):
            raise ValueError("it is missing or has fewer than three points")
        return polygons
    except (KeyError, TypeError, ValueError) as error:
        raise DapeError(
            f"{record['file_name']}: the object at {annotation['bbox']} has no usable "
            f"segmentation: {error}."
        ) from error
