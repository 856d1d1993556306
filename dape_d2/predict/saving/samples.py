"""Each entry with its image, as the model saw it and as any other tool will."""

import io
import os
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from ...data.dataset import Record
from ...data.depth import is_deep_colour
from ...data.images import DECODER_ERRORS, JPEGS, load_pages
from ...data.origins import origin, origin_options
from ...data.video import Video
from ...utils.errors import DapeError
from ...utils.files import hash_file_once, write_bytes
from ..inputs import is_video
from .names import Names
from .polygons import to_polygons

MAX_JPEG_SIDE = 65_500
JPEG_QUALITY = 95
# Photos, which would be several times as large in a PNG.
LOSSY = (".avif", ".heic", ".heif", ".hif", ".jfif", ".jpe", ".jpeg", ".jpg", ".mpo", ".webp")


@dataclass
class Sample:
    """Nothing is read until a writer asks for it.

    Attributes:
        stem: the name of its files in every format.
    """

    entry: Record
    stem: str
    source: "Source"

    @cached_property
    def pixels(self) -> np.ndarray:
        pixels = self.source.read(self.entry.get("page") or self.entry.get("frame") or 0)
        self._check_size(*pixels.shape[1::-1])
        return pixels

    @cached_property
    def polygons(self) -> list[list[np.ndarray]]:
        """Those of each detection, or none if there are no masks."""
        return [to_polygons(d) for d in self.entry["detections"] if "segmentation" in d]

    def copy_to(self, folder: Path) -> str:
        """Returns the file's name. It is no link, so editing it leaves the input as it is."""
        suffix, content = self._file
        write_bytes(folder / (name := self.stem + suffix), content)
        return name

    @cached_property
    def _file(self) -> tuple[str, bytes]:
        page, frame = self.entry.get("page"), self.entry.get("frame")
        path = Path(self.source.file)
        if page is None and frame is None and (plain := _plain_image(path)):
            self._check_size(*plain.size)
            suffixes = (".jpg", ".jpeg") if plain.format in JPEGS else (".png",)
            return path.suffix if path.suffix.lower() in suffixes else suffixes[
                0
            ], path.read_bytes()
        pixels, lossy = self.pixels, frame is not None or path.suffix.lower() in LOSSY
        note = origin(self.entry.get("sha256") or hash_file_once(path), page, frame)
        return encode(pixels, lossy, **origin_options(note))

    def _check_size(self, width: int, height: int) -> None:
        if (width, height) != (self.entry["width"], self.entry["height"]):
            raise DapeError(f"{self.source.file} has changed since its predictions were made.")


type Add = Callable[[Sample], None]


class Source:
    """The pages or frames of a file. Those asked for in order are decoded only once."""

    def __init__(self, file: str) -> None:
        self.file = file
        self._images, self._next = self._decode(), 0

    def read(self, index: int) -> np.ndarray:
        if index < self._next:
            self.close()
            self._images, self._next = self._decode(), 0
        for pixels in self._images:
            self._next += 1
            if self._next > index:
                return pixels
        raise DapeError(f"{self.file} has no page or frame {index}.")

    def close(self) -> None:
        self._images.close()

    def _decode(self) -> Generator[np.ndarray, None, None]:
        if is_video(self.file):
            yield from (frame.pixels for frame in Video(self.file))
        else:
            yield from (pixels for _, pixels in load_pages(self.file))


def to_samples(entries: Iterable[Record]) -> Generator[Sample, None, None]:
    names = Names()
    for file, own in groupby(entries, lambda entry: str(entry["file"])):
        stem = ""
        with closing(Source(file)) as source:
            for entry in own:
                # A later page's picture is x.pages/1.jpg.
                like = (entry.get("picture") or os.path.basename(file)).partition("/")[0]
                stem = stem or names.take(os.path.splitext(like)[0])
                page = f".page{entry['page']}" if entry.get("page") else ""
                frame = f".frame{entry['frame']:06}" if "frame" in entry else ""
                yield Sample(entry, stem + page + frame, source)


def encode(pixels: np.ndarray, lossy: bool, **options: Any) -> tuple[str, bytes]:
    """The suffix and content of a JPEG or a PNG."""
    image, content = Image.fromarray(pixels), io.BytesIO()
    if lossy and max(image.size) <= MAX_JPEG_SIDE:
        image.save(content, "JPEG", quality=JPEG_QUALITY, subsampling="4:4:4", **options)
        return ".jpg", content.getvalue()
    image.save(content, "PNG", compress_level=3, **options)
    return ".png", content.getvalue()


def _plain_image(path: Path) -> Image.Image | None:
    """The header of a file that all tools read alike: a whole, upright, 8-bit JPEG or PNG."""
    try:
        with Image.open(path, formats=("JPEG", "PNG")) as header:
            if header.mode not in ("L", "RGB") or is_deep_colour(header):
                return None
        with Image.open(path) as image:
            image.draft("L", (1, 1))  # still read to its end
            image.load()
            turned = image.getexif().get(ExifTags.Base.Orientation, 1) != 1
            return None if turned or image.has_transparency_data else header
    except (Image.DecompressionBombError, *DECODER_ERRORS):
        return None
