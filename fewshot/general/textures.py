"""What generated scenes are painted with. Each function draws all its choices from `rng`."""

import colorsys
import functools
import string
from collections.abc import Sequence

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageDraw, ImageFont

from dape_d2.data.dataset import Record
from dape_d2.data.mapper import read_image

Size = tuple[int, int]
Colour = tuple[int, ...]


def pick[T](rng: Generator, options: Sequence[T]) -> T:
    return options[int(rng.integers(len(options)))]


def log_uniform(rng: Generator, low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def colour(rng: Generator) -> Colour:
    shares = colorsys.hsv_to_rgb(rng.random(), rng.random() ** 1.3, rng.uniform(0.08, 1))
    return tuple(round(255 * share) for share in shares)


def to_image(values: np.ndarray) -> Image.Image:
    return Image.fromarray(values.clip(0, 255).astype(np.uint8))


def clouds(rng: Generator, size: Size, roughness: float) -> np.ndarray:
    """(H, W) noise of about unit variance. With a `roughness` of 1, all scales count the same."""
    total, weights = np.zeros(size[::-1], np.float32), roughness ** np.arange(5)
    for octave, weight in enumerate(weights / np.linalg.norm(weights)):
        cells = min(3 ** (octave + 1), max(size))
        coarse = Image.fromarray(rng.standard_normal((cells, cells), np.float32))
        total += float(weight) * np.asarray(coarse.resize(size, Image.Resampling.BILINEAR))
    return total


def mottled(rng: Generator, size: Size, tint: Colour, depth: float, rough: float) -> Image.Image:
    return to_image(np.array(tint, np.float32) + depth * clouds(rng, size, rough)[..., None])


def photo(rng: Generator, size: Size, photos: Sequence[Record], share: float) -> Image.Image:
    """A part of one of the photos, `share` of its side across."""
    image = Image.fromarray(read_image(pick(rng, photos)))
    extent = share * np.array(image.size)
    start = rng.random(2) * (image.size - extent)
    return image.resize(size, Image.Resampling.BILINEAR, (*start, *(start + extent)))


def draw_lines(rng: Generator, image: Image.Image, ink: Colour, width: int, count: int) -> None:
    """Paths that turn by multiples of 45 degrees, as roads, joints and wires do."""
    draw, turn = ImageDraw.Draw(image), rng.uniform(0, np.pi) * (rng.random() < 0.5)
    for _ in range(count):
        angles = turn + np.pi / 4 * (2 * rng.integers(4) + rng.integers(-1, 2, 4).cumsum())
        steps = rng.uniform(0.1, 0.5, (4, 1)) * np.stack([np.cos(angles), np.sin(angles)], 1)
        path = (rng.random(2) + steps.cumsum(0) - steps[:2].sum(0)) * image.size
        draw.line(path.ravel().tolist(), ink, width, joint="curve")


@functools.cache
def font(height: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(height)


@functools.cache
def _printed(characters: str, height: int) -> Image.Image:
    """A sheet of words, as a mask. Cutting from it is far faster than setting type."""
    rng, sheet = np.random.default_rng(height), Image.new("L", (120 * height, 24 * height))
    for row in range(16):
        line = "".join(rng.choice([*characters, *" " * (len(characters) // 5)], 260))
        ImageDraw.Draw(sheet).text((0, 1.5 * height * row), line, 255, font(height))
    return sheet


def words(rng: Generator, width: int, height: int, digits: bool = False) -> Image.Image:
    """The mask of one line of print, in type of this `height`."""
    sheet = _printed(string.digits if digits else string.ascii_lowercase, height)
    x, y = rng.integers(max(1, sheet.width - width)), round(1.5 * height * rng.integers(16))
    return sheet.crop((int(x), y, int(x) + width, y + round(1.4 * height)))
