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
from dape_d2.data.mapper import read_image
from dape_d2.engine.tiling import Window, plan_windows
from dape_d2.progress import track

# A piece is at least this many pixels across, and this many times its object.
MIN_PIECE, MARGIN = 140, 1.3
# The largest log factors on size, and on brightness, contrast and saturation.
MAX_LOG_ZOOM, MAX_LOG_COLOUR = 0.35, 0.25
# Images that prediction would cut into tiles get a further mosaic for this many objects.
OBJECTS_PER_MOSAIC = 8
ATTEMPTS = 20


class Piece(NamedTuple):
    """
    Attributes:
        cell: where it goes in the mosaic.
        source: the (x0, y0, x1, y1) that it shows of the record's image. It may reach outside.
        turns: whether it is mirrored left to right, then top to bottom, then about its diagonal.
        colour: factors on brightness, contrast and saturation.
    """

    record: int
    cell: Window
    source: np.ndarray
    turns: tuple[bool, bool, bool]
    colour: np.ndarray


@dataclass(frozen=True)
class _Planner:
    """
    Attributes:
        objects: for each class, its record indices and (4,) boxes.
        zooms: for each record, the factor by which prediction resizes it.
    """

    records: list[Record]
    objects: list[list[tuple[int, np.ndarray]]]
    zooms: list[float]
    turned_share: float
    rng: np.random.Generator

    def fill(self, cell: Window) -> Iterator[Piece]:
        """Halve the cell for as long as the object drawn for it would still fit."""
        rng, sides = self.rng, np.subtract(cell[2:], cell[:2])
        for _ in range(ATTEMPTS):
            members = self.objects[rng.integers(len(self.objects))]
            record, box = members[rng.integers(len(members))]
            zoom = self.zooms[record] * np.exp(rng.uniform(-MAX_LOG_ZOOM, MAX_LOG_ZOOM))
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
    """Add the mosaics that `cfg.ADAPT` asks for, as files in `folder`.

    They take the place of images that prediction would cut into tiles.
    """
    if not cfg.ADAPT.MOSAIC_MEGAPIXELS:
        return shots
    tile_size, whole, tiled = cfg.TEST.TILE_SIZE, [], 0
    for record in shots.records:
        if _finest_window(record, tile_size) < max(record["height"], record["width"]):
            tiled += len(record["annotations"])
        else:
            whole.append(record)
    side = cfg.INPUT.MAX_SIZE_TRAIN
    size = (side, min(*cfg.INPUT.MIN_SIZE_TRAIN, round(0.75 * side)))
    count = math.ceil(
        1e6 * cfg.ADAPT.MOSAIC_MEGAPIXELS / math.prod(size) + tiled / OBJECTS_PER_MOSAIC
    )
    mosaics = make_mosaics(
        shots, count, size, folder, tile_size, cfg.ADAPT.MOSAIC_TURNS, max(cfg.SEED, 0)
    )
    return Dataset(shots.classes, [*mosaics, *whole], shots.class_ids)


def make_mosaics(
    dataset: Dataset,
    count: int,
    size: tuple[int, int],
    folder: Path,
    tile_size: int = 0,
    turned_share: float = 0.0,
    seed: int = 0,
) -> list[Record]:
    """Write `count` images of this (width, height), whose objects are as large as in prediction.

    Each annotation's "source" is the id of the image that it comes from.
    """
    objects = defaultdict(list)
    for index, record in enumerate(dataset.records):
        for annotation in record["annotations"]:
            box = np.clip(xyxy(annotation), 0, [record["width"], record["height"]] * 2)
            if not annotation.get("iscrowd") and _area(box) > 0:
                objects[annotation["category_id"]].append((index, box))
    zooms = [max(size) / _finest_window(record, tile_size) for record in dataset.records]
    rng = np.random.default_rng(seed)
    planner = _Planner(dataset.records, [*objects.values()], zooms, turned_share, rng)
    pieces = defaultdict(list)
    for mosaic in range(count):
        for piece in planner.fill((0, 0, *size)):
            pieces[piece.record].append((mosaic, piece))

    canvases = [Image.new("RGB", size) for _ in range(count)]
    annotations: list[list[Record]] = [[] for _ in range(count)]
    for index in track(sorted(pieces), "Mosaics"):  # each image is decoded once
        record = dataset.records[index]
        image = Image.fromarray(read_image(record))
        for mosaic, piece in pieces[index]:
            canvases[mosaic].paste(_pixels(image, piece), piece.cell[:2])
            annotations[mosaic] += _annotations(record, piece)
    records = []
    for mosaic, (canvas, boxes) in enumerate(zip(canvases, annotations)):
        canvas.save(file := folder / f"{mosaic}.bmp")
        records.append(
            {
                "file_name": str(file),
                "image_id": file.name,
                "width": size[0],
                "height": size[1],
                "annotations": boxes,
                "sources": [box["source"] for box in boxes],
                "scratch": str(folder),
            }
        )
    return records


def _finest_window(record: Record, tile_size: int) -> int:
    """The long side of the smallest part of the image that prediction will look at."""
    height, width = record["height"], record["width"]
    windows = plan_windows(height, width, tile_size or max(height, width))
    return min(max(x1 - x0, y1 - y0) for x0, y0, x1, y1 in windows)


def _pixels(image: Image.Image, piece: Piece) -> Image.Image:
    part, (x0, y0, x1, y1) = image.crop(tuple(piece.source.tolist())), piece.cell
    ways = Image.Transpose
    for way, chosen in zip(
        (ways.FLIP_LEFT_RIGHT, ways.FLIP_TOP_BOTTOM, ways.TRANSPOSE), piece.turns
    ):
        part = part.transpose(way) if chosen else part
    part = part.resize((x1 - x0, y1 - y0), Image.Resampling.BILINEAR)
    changes = (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color)
    for change, factor in zip(changes, piece.colour):
        part = change(part).enhance(factor)
    return part


def _annotations(record: Record, piece: Piece) -> Iterator[Record]:
    """The objects that lie mostly in the piece, in the mosaic's pixels."""
    (start, end), (cell_start, cell_end) = (
        piece.source.reshape(2, 2),
        np.reshape(piece.cell, (2, 2)),
    )
    for annotation in record["annotations"]:
        box = np.clip(xyxy(annotation), 0, [record["width"], record["height"]] * 2)
        corners = box.reshape(2, 2).clip(start, end)
        if not annotation.get("iscrowd") and _area(corners.ravel()) > _area(box) / 2 > 0:
            corners = (corners - start) / (end - start)
            corners = np.where(piece.turns[:2], 1 - corners[::-1], corners)
            corners = corners[:, ::-1] if piece.turns[2] else corners
            corners = cell_start + corners * (cell_end - cell_start)
            moved = make_annotation(corners.ravel().tolist(), annotation["category_id"])
            yield moved | {"source": record["image_id"]}


def _area(box: np.ndarray) -> float:
    return float((box[2:] - box[:2]).clip(0).prod())
