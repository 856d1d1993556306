"""Invented classes. Each is a function that draws one more of its objects, as an RGBA image."""

import string
from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageChops, ImageDraw, ImageFilter, ImageOps

from dape_d2.data.dataset import Record

from .textures import Colour, Size, colour, font, log_uniform, mottled, photo, pick, to_image, words

# From the random stream of an image, and the (width, height) before any turn.
Sprite = Callable[[Generator, Size], Image.Image]
SIDE = 96
OUTLINES = {"disc": 0.25, "blob": 0.3, "box": 0.15, "polygon": 0.1, "limbs": 0.2}


def _outline(style: Generator) -> Callable[[Generator], Image.Image]:
    """Masks of one family of shapes: discs, blobs, polygons, rings, or bodies with limbs."""
    family = str(style.choice([*OUTLINES], p=[*OUTLINES.values()]))
    corners = {"box": 4, "polygon": int(style.integers(3, 9))}.get(family, 40)
    angles = 2 * np.pi * (np.arange(corners) + 0.5) / corners
    waves = np.arange(2, 9)[:, None]
    depth = {"disc": 0.03, "box": 0.0, "polygon": 0.15}.get(family, log_uniform(style, 0.1, 0.5))
    own, variety = style.normal(size=(2, 7, 1)), style.uniform(0.2, 1)
    limbs = style.uniform(0, SIDE, (style.integers(2, 6) * (family == "limbs"), 2))
    limb_width, hole = int(style.integers(4, 22)), style.uniform(0.3, 0.8) * (style.random() < 0.1)

    def draw(rng: Generator) -> Image.Image:
        cos, sin = (1 - variety) * own + variety * rng.normal(size=own.shape)
        ripple = ((cos * np.cos(waves * angles) + sin * np.sin(waves * angles)) / waves).sum(0)
        points = np.exp(depth * ripple)[:, None] * np.stack([np.cos(angles), np.sin(angles)], 1)
        points *= (0.25 if len(limbs) else 0.5) * SIDE / np.abs(points).max()
        pen = ImageDraw.Draw(mask := Image.new("L", (SIDE, SIDE)))
        for end in limbs + 10 * variety * rng.normal(size=limbs.shape):
            pen.line([SIDE / 2, SIDE / 2, *end], 255, limb_width)
        for scale, fill in ((1, 255), (hole, 0))[: 1 + bool(hole)]:
            pen.polygon((SIDE / 2 + scale * points).ravel().tolist(), fill)
        return mask

    return draw


def solid(shape: Generator, style: Generator, photos: Sequence[Record], base: Colour) -> Sprite:
    """Shaded, textured things. Classes with the same `shape` stream differ only in a detail."""
    outline, rim = _outline(shape), shape.uniform(-0.7, 0.5) * (shape.random() < 0.7)
    tint = colour(shape) if shape.random() < 0.6 else tuple(base + shape.normal(0, 30, 3))
    surface = mottled(
        shape, (2 * SIDE,) * 2, tint, log_uniform(shape, 3, 40), shape.uniform(0.5, 1.3)
    )
    if photos and shape.random() < 0.5:
        pattern = photo(shape, surface.size, photos, shape.uniform(0.1, 0.6))
        surface = Image.blend(surface, pattern, shape.uniform(0.4, 1))
    light, variety, softness = shape.uniform(0, 0.5), shape.uniform(0, 0.2), shape.uniform(2, 12)
    ink, glyph = colour(style), style.choice([*string.ascii_uppercase, *string.digits, *"#@%*."])
    spots, type_size = (
        style.uniform(25, 70, (style.choice([0, 0, 1, 2, 4]), 2)),
        style.integers(14, 44),
    )
    across = np.linspace(-1, 1, SIDE, dtype=np.float32)

    def draw(rng: Generator, size: Size) -> Image.Image:
        mask, (x, y) = outline(rng), rng.integers(SIDE, size=2).tolist()
        body = surface.crop((x, y, x + SIDE, y + SIDE))
        for spot in spots:
            ImageDraw.Draw(body).text(tuple(spot), glyph, ink, font(int(type_size)), anchor="mm")
        inner = ImageOps.expand(mask, 12).filter(ImageFilter.BoxBlur(softness))
        edge = 2 - np.asarray(ImageOps.crop(inner, 12), np.float32) / 128
        slope = light * (float(rng.normal()) * across + float(rng.normal()) * across[:, None]) / 2
        gains = np.exp(variety * (rng.normal() + 0.4 * rng.normal(size=3))).astype(np.float32)
        body = to_image(np.asarray(body) * (1 + rim * edge + slope)[..., None] * gains)
        body.putalpha(mask)
        return body.resize(size, Image.Resampling.BILINEAR)

    return draw


def mark(style: Generator) -> Sprite:
    """Stains, holes and scratches, through which the ground shows."""
    outline, strokes = _outline(style), int(style.choice([0, 0, 0, 1, 3]))
    ink = pick(style, [(0, 0, 0), (255, 255, 255), colour(style)])
    opacity, softness = style.uniform(0.35, 0.9), log_uniform(style, 0.5, 5)
    width, grain = int(style.integers(2, 9)), style.uniform(0, 70)

    def draw(rng: Generator, size: Size) -> Image.Image:
        mask = Image.new("L", (SIDE, SIDE)) if strokes else outline(rng)
        for _ in range(strokes):
            path = np.stack([np.linspace(0, SIDE, 9), SIDE / 2 + rng.normal(0, 9, 9).cumsum()], 1)
            ImageDraw.Draw(mask).line(path.clip(0, SIDE).ravel().tolist(), 255, width)
        mask = ImageOps.expand(mask, 8).filter(
            ImageFilter.GaussianBlur(softness / (1 + 4 * strokes))
        )
        cover = mottled(rng, mask.size, (round(255 * opacity),) * 3, grain * opacity, 0.9)
        body = mottled(rng, mask.size, ink, grain / 2, 1.0)
        body.putalpha(ImageChops.multiply(mask, cover.convert("L")))
        return body.resize(size, Image.Resampling.BILINEAR)

    return draw


def cut_out(style: Generator, objects: Sequence[Image.Image]) -> Sprite:
    """A few real RGBA objects of one class, in other colours."""
    chosen = style.integers(len(objects), size=style.choice([1, 2, 4, 8]))
    order = [*(style.permutation(3) if style.random() < 0.4 else range(3)), 3]

    def draw(rng: Generator, size: Size) -> Image.Image:
        image = objects[int(rng.choice(chosen))]
        zoom = np.sqrt(np.prod(size) / np.prod(image.size)) * np.exp(rng.normal(0, 0.08, 2))
        image = image.resize((zoom * image.size).clip(2).astype(int).tolist())
        gains = np.append(np.exp(rng.normal(0, 0.15) + rng.normal(0, 0.04, 3)), 1)
        return to_image(np.asarray(image)[..., order] * gains)

    return draw


def block(style: Generator, family: int, ink: Colour, photos: Sequence[Record]) -> Sprite:
    """A part of a page: by `family`, a paragraph, columns of figures, a chart or a picture."""
    type_size = int(style.integers(8, 18))

    def draw(rng: Generator, size: Size) -> Image.Image:
        if family == 3 and photos:
            return photo(rng, size, photos, rng.uniform(0.3, 1)).convert("RGBA")
        width, height = 2 * size[0], 2 * size[1]
        pen = ImageDraw.Draw(mask := Image.new("L", (width, height)))
        edges = np.linspace(0, width, 2 if family == 0 else rng.integers(3, 8)).astype(int).tolist()
        step, (rows, columns) = round(type_size * rng.uniform(1.3, 2)), rng.random(2) < 0.4
        for left, right in pairwise(edges):
            if family > 1:
                pen.rectangle([left, rng.uniform(0, 0.8) * height, (left + right) / 2, height], 200)
                continue
            for y in range(0, max(1, height - type_size), step):
                share = rng.uniform(0.4, 0.8) if family else min(1, rng.uniform(0.6, 3))
                line = words(rng, max(4, int(share * (right - left))), type_size, left > 0)
                mask.paste(line, (right - line.width if left else 0, y))
                if family and (rows or y == step):
                    pen.line([0, y, width, y], 255)
            if family and rows and columns:
                pen.rectangle([left, 0, right - 1, height - 1], outline=255)
        body = Image.new("RGB", size, ink)
        body.putalpha(mask.reduce(2))
        return body

    return draw
