"""Generated data sets, with what photos of everyday things lack.

Their objects are many, tiny, touching, half hidden, faint or printed. A world is a few images that
share a ground, a camera and some invented classes, as a user's data does.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageChops, ImageEnhance, ImageFilter
from pycocotools import mask as mask_util
from scipy.ndimage import find_objects

from dape_d2.data.dataset import Dataset, Record, make_annotation, xyxy
from dape_d2.data.mapper import read_image
from dape_d2.data.masks import to_rle
from dape_d2.utils.files import atomic_path
from dape_d2.utils.progress import track

from . import sprites
from .textures import Colour, Size, colour, draw_lines, log_uniform, mottled, photo, pick, to_image

SIZES = ((392, 294), (336, 336))
MAX_OBJECTS_A_CLASS = 30
# A new object may hide others until this share of them is left, and must show as much itself.
MIN_VISIBLE = 0.45
# A cut-out is at least this many pixels across, and is kept at no more than that many.
CUT_OUT_SIDES = (40, 160)
PAGE_SHARE = 0.12
# In grey levels. Nothing can be learned from an object that cannot be seen.
MIN_CONTRAST = 14


@dataclass(frozen=True)
class Materials:
    """
    Attributes:
        photos: for grounds and surfaces.
        cut_outs: RGBA objects, class by class.
    """

    photos: Sequence[Record] = ()
    cut_outs: Sequence[Sequence[Image.Image]] = ()

    @classmethod
    def of(cls, datasets: Iterable[Dataset]) -> "Materials":
        photos, cut_outs = list[Record](), defaultdict(list)
        for dataset in datasets:
            photos += dataset.records
            for record in track(dataset.records, "Cut-outs"):
                for label, image in _cut_outs(record):
                    cut_outs[dataset.classes[label]].append(image)
        return cls(photos, [*cut_outs.values()])


def _cut_outs(record: Record) -> Iterable[tuple[int, Image.Image]]:
    pixels = None
    for annotation in record["annotations"]:
        x0, y0, x1, y1 = map(round, xyxy(annotation))
        if annotation.get("segmentation") and min(x1 - x0, y1 - y0) >= CUT_OUT_SIDES[0]:
            mask = mask_util.decode(to_rle(annotation, record))
            if not annotation.get("iscrowd") and mask.sum() > 0.3 * (x1 - x0) * (y1 - y0):
                pixels = read_image(record) if pixels is None else pixels
                image = Image.fromarray(np.dstack([pixels, 255 * mask])).crop((x0, y0, x1, y1))
                image.thumbnail((CUT_OUT_SIDES[1],) * 2)
                yield annotation["category_id"], image


@dataclass(frozen=True)
class _Kind:
    """A class: its usual (width, height) and count, and how its objects vary and gather."""

    sprite: sprites.Sprite
    size: np.ndarray
    spread: float
    degrees: float
    count: float
    gathering: float

    def draw(self, rng: Generator, zoom: float, limit: Size) -> Image.Image:
        size = zoom * self.size * np.exp(self.spread * (rng.normal() + 0.5 * rng.normal(size=2)))
        width, height = size.clip(5, 0.85 * np.array(limit)).astype(int).tolist()
        image = self.sprite(rng, (width, height))
        if self.degrees and rng.random() < 0.5:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        return image.rotate(self.degrees * rng.uniform(-1, 1), Image.Resampling.BILINEAR, True)


class World:
    """
    Attributes:
        kinds: the labelled classes.
        clutter: a class that is part of the ground.
    """

    def __init__(self, seed: Sequence[int], materials: Materials) -> None:
        self.seed, self.materials = seed, materials
        rng = np.random.default_rng(seed)
        self.size = pick(rng, SIZES)
        self.is_page = rng.random() < PAGE_SHARE
        self.tint: Colour = tuple(rng.integers(235, 256, 3)) if self.is_page else colour(rng)
        self.depth, self.roughness = log_uniform(rng, 2, 45), rng.uniform(0.4, 1.2)
        self.photo_share = pick(rng, [0, 0, 0.4, 1, 1, 1]) * bool(materials.photos)
        self.lines = (
            colour(rng),
            int(rng.integers(1, 12)),
            pick(rng, [0, 0, 0, 0, 0, 4, 15]),
        )
        self.saturation = pick(rng, [0, 0.5, 1, 1, 1])
        self.blur, self.noise = pick(rng, [0, 0.4, 0.7, 1.2]), log_uniform(rng, 0.5, 8)
        if self.is_page:
            self.kinds = [self._block(rng, family) for family in range(4)]
        else:
            count, twins = int(rng.integers(2, 5)), rng.random() < 0.25
            shapes = rng.integers(2**31, size=1 if twins else count)
            self.kinds = [self._thing(rng, int(shape), count) for shape in np.resize(shapes, count)]
        self.clutter = self._thing(rng, int(rng.integers(2**31)), 1) if rng.random() < 0.5 else None

    def _block(self, rng: Generator, family: int) -> _Kind:
        ink = tuple(rng.integers(60, size=3).tolist())
        size = rng.uniform((70, 25), (260, 110))
        sprite = sprites.block(rng, family, ink, self.materials.photos)
        return _Kind(sprite, size, 0.35, 0, (6, 2.5, 1, 1)[family], 0)

    def _thing(self, rng: Generator, shape_seed: int, classes: int) -> _Kind:
        shape, cut_outs = np.random.default_rng(shape_seed), self.materials.cut_outs
        side, aspect = log_uniform(shape, 12, 105), np.exp(shape.normal(0, 0.25))
        spread, degrees = shape.uniform(0.05, 0.4), pick(shape, [0, 15, 40, 180])
        family = shape.random()
        if family < 0.4 and cut_outs:
            sprite = sprites.cut_out(rng, pick(shape, cut_outs))
        elif family < 0.82:
            sprite = sprites.solid(shape, rng, self.materials.photos, self.tint)
        else:
            sprite = sprites.mark(rng)
        covered = log_uniform(rng, 0.15, 1) * np.prod(self.size) / classes
        count = min(covered / side**2, log_uniform(rng, 4, MAX_OBJECTS_A_CLASS))
        size = side * np.array([aspect, 1 / aspect])
        return _Kind(sprite, size, spread, degrees, count, pick(rng, [0, 0.4, 0.8]))

    def scene(self, index: int) -> tuple[Image.Image, list[Record]]:
        """An image and its annotations. A box holds what is visible of its object."""
        rng = np.random.default_rng([*self.seed, index + 1])
        canvas, zoom = _Canvas(self._ground(rng)), np.exp(rng.normal(0, 0.15))
        counts = [rng.poisson(kind.count * rng.uniform(0.3, 1.5)) for kind in self.kinds]
        labels = [label for label, n in enumerate(counts) for _ in range(n)] or [0]
        if self.clutter and not self.is_page:
            labels += [-1] * round(self.clutter.count)
        for label in rng.permutation(labels).tolist():
            kind = self.kinds[label] if label >= 0 or not self.clutter else self.clutter
            sprite = kind.draw(rng, zoom, self.size)
            for _ in range(12 if self.is_page else 3):
                if canvas.put(sprite, label, canvas.spot(rng, sprite, label, kind), self.is_page):
                    break
        image = ImageEnhance.Color(canvas.image).enhance(self.saturation)
        image = image.filter(ImageFilter.GaussianBlur(0 if self.is_page else self.blur))
        noise = self.noise * rng.standard_normal((*self.size[::-1], 1), np.float32)
        gain = np.float32(np.exp(rng.normal(0, 0.03 if self.is_page else 0.12)))
        return to_image(gain * np.asarray(image) + noise), canvas.annotations()

    def _ground(self, rng: Generator) -> Image.Image:
        if self.is_page:
            return mottled(rng, self.size, self.tint, 2, 1)
        ground = mottled(rng, self.size, self.tint, self.depth, self.roughness)
        if self.photo_share:
            part = photo(rng, self.size, self.materials.photos, rng.uniform(0.3, 1))
            ground = Image.blend(ground, part, self.photo_share)
        draw_lines(rng, ground, *self.lines)
        return ground


class _Canvas:
    """An image, and which object each of its pixels shows, numbered from 1."""

    def __init__(self, ground: Image.Image) -> None:
        self.image, self.owners = ground, np.zeros(ground.size[::-1], np.int32)
        self.labels: list[int] = []
        self.centres: list[np.ndarray] = []
        self.areas, self.visible = np.zeros((2, 1), int)

    def spot(self, rng: Generator, sprite: Image.Image, label: int, kind: _Kind) -> np.ndarray:
        """A top left corner: anywhere, or so that the object touches another of its class."""
        size = np.array(sprite.size)
        others = [centre for centre, own in zip(self.centres, self.labels) if own == label]
        centre = rng.random(2) * self.image.size
        if others and rng.random() < kind.gathering:
            angle = rng.uniform(0, 2 * np.pi)
            step = rng.uniform(0.5, 1) * size * (np.cos(angle), np.sin(angle))
            centre = pick(rng, others) + step
        return (centre - size / 2).round().astype(int)

    def put(self, sprite: Image.Image, label: int, corner: np.ndarray, apart: bool) -> bool:
        """Paste it unless too little of it or of another would show; `apart`, unless it touches."""
        alpha = np.asarray(sprite.getchannel("A"))
        whole = np.ones_like(alpha, bool) if apart else alpha > 0.4 * alpha.max()
        if apart:
            corner = corner.clip(4, np.subtract(self.image.size, sprite.size) - 4)
        ends = np.array([corner, corner + sprite.size]).clip(0, self.image.size)
        x0, y0, x1, y1, u0, v0, u1, v1 = np.append(ends, ends - corner).tolist()
        mask, owners = whole[v0:v1, u0:u1], self.owners[y0:y1, x0:x1]
        if not mask.any() or mask.sum() < MIN_VISIBLE * whole.sum():
            return False
        left = self.visible - np.bincount(owners[mask], minlength=len(self.visible))
        if (left[1:] < (1 if apart else MIN_VISIBLE) * self.areas[1:]).any():
            return False
        before = self.image.crop((x0, y0, x1, y1))
        (after := before.copy()).paste(sprite, (-u0, -v0), sprite)
        change = ImageChops.difference(before.convert("L"), after.convert("L"))
        if not apart and np.asarray(change)[mask].mean() < MIN_CONTRAST:
            return False
        self.image.paste(after, (x0, y0))
        self.labels.append(label)
        self.centres.append(corner + np.array(sprite.size) / 2)
        owners[mask] = len(self.labels)
        self.areas, self.visible = np.append(self.areas, whole.sum()), np.append(left, mask.sum())
        return True

    def annotations(self) -> list[Record]:
        return [
            make_annotation([x.start, y.start, x.stop, y.stop], label)
            for label, (y, x) in zip(self.labels, find_objects(self.owners))
            if label >= 0
        ]


def generate(seed: Sequence[int], materials: Materials, count: int, folder: Path) -> Dataset:
    """A world of `count` images, written to `folder` unless it is there already."""
    name = "-".join(map(str, seed))
    if not (listing := folder / f"{name}.json").exists():
        world, boxes = World(seed, materials), []
        for index in range(count):
            image, annotations = world.scene(index)
            with atomic_path(folder / f"{name}-{index}.jpg") as temporary:
                image.save(temporary, "JPEG", quality=90)
            boxes.append(annotations)
        with atomic_path(listing) as temporary:
            temporary.write_text(json.dumps([world.size, len(world.kinds), boxes]))
    (width, height), classes, boxes = json.loads(listing.read_text())
    records = [
        {"file_name": str(folder / f"{name}-{index}.jpg"), "image_id": f"{name}-{index}"}
        | {"width": width, "height": height, "annotations": annotations}
        for index, annotations in enumerate(boxes)
    ]
    return Dataset(tuple(f"invented {label}" for label in range(classes)), records)
