"""New training images, pieced together from the surroundings of labelled objects.

A class's few boxes come from very few scenes, and the backbone mixes a scene into all its tokens.
Among other scenes, turned and rescaled, only the object itself stays the same.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from detectron2.config import CfgNode
from PIL import Image, ImageEnhance

from dape_d2.data.dataset import Dataset, Record, make_annotation, xyxy
from dape_d2.data.loader import COMPLETE, NEGATIVE
from dape_d2.data.mapper import pieced_together, read_image
from dape_d2.predict.tiling import Tiling, Window
from dape_d2.utils.progress import track

# A piece is at least this many pixels across, and this many times its object.
MIN_PIECE, MARGIN = 140, 1.3
# The largest log factors on size, and on brightness, contrast and saturation.
MAX_LOG_ZOOM, MAX_LOG_COLOUR = 0.35, 0.25
# Images that prediction would cut into tiles get a further mosaic for this many objects.
OBJECTS_PER_MOSAIC, MAX_FURTHER_MOSAICS = 8, 400
TILES_PER_NEGATIVE = 4
ATTEMPTS = 20
TURNS = Image.Transpose.FLIP_LEFT_RIGHT, Image.Transpose.FLIP_TOP_BOTTOM, Image.Transpose.TRANSPOSE


class Piece(NamedTuple):
    """
    Attributes:
        cell: where it goes in the mosaic.
        source: the (x0, y0, x1, y1) that it shows of the record's image. It may reach outside.
        turns: which of `TURNS` it undergoes, in that order.
        colour: factors on brightness, contrast and saturation.
    """

    record: int
    cell: Window
    source: np.ndarray
    turns: tuple[bool, bool, bool]
    colour: np.ndarray


class _Object(NamedTuple):
    """A (4,) box in a record, and the factor by which prediction resizes it."""

    record: int
    box: np.ndarray
    zoom: float


@dataclass(frozen=True)
class _Planner:
    records: list[Record]
    objects_by_class: list[list[_Object]]
    turned_share: float
    rng: np.random.Generator

    def fill(self, cell: Window, wanted: int | None = None) -> Iterator[Piece]:
        """Halve the cell for as long as the object drawn for it would still fit.

        Args:
            wanted: that object's class; by default, any.
        """
        rng, sides = self.rng, np.subtract(cell[2:], cell[:2])
        for _ in range(ATTEMPTS):
            label = rng.integers(len(self.objects_by_class)) if wanted is None else wanted
            members = self.objects_by_class[label]
            record, box, zoom = members[rng.integers(len(members))]
            zoom *= np.exp(rng.uniform(-MAX_LOG_ZOOM, MAX_LOG_ZOOM))
            turned = rng.random() < self.turned_share
            turns = (rng.random() < 0.5, *(turned and rng.random() < 0.5 for _ in range(2)))
            order = slice(None, None, -1 if turns[2] else 1)
            size = (box[2:] - box[:2]).clip(1)[order]
            if (zoom * size <= sides).all():
                break
        zoom = min(zoom, *(sides / size))
        axis = int(sides.argmax())
        while sides[axis] >= 2.2 * max(MIN_PIECE, MARGIN * zoom * size[axis]):
            first, second = list(cell), list(cell)
            first[axis + 2] = second[axis] = cell[axis] + int(sides[axis] * rng.uniform(0.45, 0.55))
            own, other = rng.permutation([first, second]).tolist()
            yield from self.fill(tuple(other))
            cell = tuple(own)
            sides = np.subtract(cell[2:], cell[:2])
            axis = int(sides.argmax())
        extent, image = sides[order] / zoom, self.records[record]
        start = box[2:] - extent + rng.uniform(0.1, 0.9, 2) * (extent - size[order])
        spare = (image["width"], image["height"]) - extent
        start = start.clip(np.minimum(spare, 0), np.maximum(spare, 0))
        colour = np.exp(rng.uniform(-MAX_LOG_COLOUR, MAX_LOG_COLOUR, 3))
        source = np.concatenate([np.floor(start), np.ceil(start + extent)]).astype(int)
        yield Piece(record, cell, source, turns, colour)  # type: ignore[arg-type]


def with_mosaics(shots: Dataset, cfg: CfgNode, folder: Path) -> Dataset:
    """Add the mosaics that `cfg.ADAPT` asks for. Their features go to `folder`.

    They take the place of images that prediction would cut into tiles.
    """
    if not cfg.ADAPT.MOSAIC_MEGAPIXELS:
        return shots
    tiling, whole, tiled = Tiling.for_training(cfg), list[Record](), []
    rng = np.random.default_rng(max(cfg.SEED, 0))
    for record in shots.records:
        if is_tiled(record, tiling) and record.get(NEGATIVE):
            whole += _negative_tiles(record, tiling, cfg.INPUT.MAX_SIZE_TRAIN, folder, rng)
        elif is_tiled(record, tiling):
            tiled += [annotation["category_id"] for annotation in record["annotations"]]
        else:
            whole.append(record)
    side = cfg.INPUT.MAX_SIZE_TRAIN
    size = (side, min(*cfg.INPUT.MIN_SIZE_TRAIN, round(0.75 * side)))
    count = math.ceil(1e6 * cfg.ADAPT.MOSAIC_MEGAPIXELS / math.prod(size))
    count += min(len(tiled) // OBJECTS_PER_MOSAIC, MAX_FURTHER_MOSAICS)
    count = max(count, len(shots.classes) if tiled else 0)
    mosaics = make_mosaics(
        shots, count, size, folder, tiling, cfg.ADAPT.MOSAIC_TURNS, max(cfg.SEED, 0)
    )
    return Dataset(shots.classes, [*mosaics, *whole], shots.class_ids)


def make_mosaics(
    dataset: Dataset,
    count: int,
    size: tuple[int, int],
    folder: Path,
    tiling: Tiling,
    turned_share: float = 0.0,
    seed: int = 0,
) -> list[Record]:
    """`count` images of this (width, height), whose objects are as large as in prediction.

    The classes take turns to lead an image, so none is left out if `count` is at least their
    number. Each annotation's "source" is the id of the image that it comes from.
    """
    objects, labelled = defaultdict(list), [_labelled(record) for record in dataset.records]
    for index, (record, (boxes, labels)) in enumerate(zip(dataset.records, labelled)):
        *finer, whole = _window_sides(record, tiling)
        for box, label in zip(boxes, labels.tolist()):
            window = next((side for side in finer if side > 2 * max(box[2:] - box[:2])), whole)
            objects[label].append(_Object(index, box, max(size) / window))
    rng = np.random.default_rng(seed)
    planner = _Planner(dataset.records, [*objects.values()], turned_share, rng)
    pieces = defaultdict(list)
    for mosaic in range(count):
        for piece in planner.fill((0, 0, *size), mosaic % len(objects)):
            pieces[piece.record].append((mosaic, piece))

    canvases = [Image.new("RGB", size) for _ in range(count)]
    annotations: list[list[Record]] = [[] for _ in range(count)]
    sources: list[list[Record]] = [[] for _ in range(count)]
    for index in track(sorted(pieces), "Mosaics"):  # each image is decoded once
        record = dataset.records[index]
        image = Image.fromarray(read_image(record))
        for mosaic, piece in pieces[index]:
            canvases[mosaic].paste(_pixels(image, piece), piece.cell[:2])
            annotations[mosaic] += _annotations(*labelled[index], piece, record["image_id"])
            sources[mosaic].append(record)
    return [
        pieced_together(canvas, f"mosaic {mosaic}", shown, folder)
        | {COMPLETE: all(record.get(COMPLETE) for record in shown)}
        | {"annotations": own, "sources": [annotation["source"] for annotation in own]}
        for mosaic, (canvas, own, shown) in enumerate(zip(canvases, annotations, sources))
    ]


def _negative_tiles(
    record: Record, tiling: Tiling, side: int, folder: Path, rng: np.random.Generator
) -> Iterator[Record]:
    image = Image.fromarray(read_image(record))
    for window in rng.permutation(tiling.windows(image.height, image.width))[:TILES_PER_NEGATIVE]:
        (tile := image.crop(tuple(window.tolist()))).thumbnail((side, side))
        name = f"{record['image_id']} {window}"
        yield pieced_together(tile, name, [record], folder) | {NEGATIVE: True}


def is_tiled(record: Record, tiling: Tiling) -> bool:
    return len(_window_sides(record, tiling)) > 1


def _window_sides(record: Record, tiling: Tiling) -> list[int]:
    """The long sides of the parts of the image that prediction will look at, smallest first."""
    windows = tiling.windows(record["height"], record["width"])
    return sorted({max(x1 - x0, y1 - y0) for x0, y0, x1, y1 in windows})


def _labelled(record: Record) -> tuple[np.ndarray, np.ndarray]:
    """The (n, 4) boxes that have an area within the image, and their (n,) classes."""
    plain = [annotation for annotation in record["annotations"] if not annotation.get("iscrowd")]
    boxes = np.reshape([*map(xyxy, plain)], (-1, 4))
    boxes = boxes.clip(0, [record["width"], record["height"]] * 2)
    kept = _areas(boxes) > 0
    return boxes[kept], np.array([annotation["category_id"] for annotation in plain], int)[kept]


def _pixels(image: Image.Image, piece: Piece) -> Image.Image:
    sides = np.subtract(piece.cell[2:], piece.cell[:2])[:: -1 if piece.turns[2] else 1]
    start, end = corners = piece.source.reshape(2, 2)
    shown = corners.clip(0, image.size)
    low, high = ((shown - start) / (end - start) * sides).round().astype(int)
    size, box = (high - low).clip(1).tolist(), shown.ravel().tolist()
    part = Image.new("RGB", sides.tolist())
    part.paste(image.resize(size, Image.Resampling.BILINEAR, box), low.tolist())
    for way, chosen in zip(TURNS, piece.turns):
        part = part.transpose(way) if chosen else part
    changes = (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color)
    for change, factor in zip(changes, piece.colour):
        part = change(part).enhance(factor)
    return part


def _annotations(
    boxes: np.ndarray, labels: np.ndarray, piece: Piece, source: int | str
) -> list[Record]:
    """The objects that lie mostly in the piece, in the mosaic's pixels."""
    (start, end), cell = piece.source.reshape(2, 2), np.reshape(piece.cell, (2, 2))
    corners = boxes.reshape(-1, 2, 2).clip(start, end)
    kept = _areas(corners.reshape(-1, 4)) > _areas(boxes) / 2
    corners = (corners[kept] - start) / (end - start)
    corners = np.where(piece.turns[:2], 1 - corners[:, ::-1], corners)
    corners = corners[..., ::-1] if piece.turns[2] else corners
    moved = (cell[0] + corners * (cell[1] - cell[0])).reshape(-1, 4).tolist()
    return [
        make_annotation(*item) | {"source": source} for item in zip(moved, labels[kept].tolist())
    ]


def _areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2:] - boxes[:, :2]).clip(0).prod(1)
