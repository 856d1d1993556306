"""How an image is known again: as a file, as pixels, or as a converted copy with a note in it."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, PngImagePlugin

from ..utils.files import hash_values, image_marks
from .dataset import Record, hash_image, hash_pixels
from .images import DECODER_ERRORS, load_image

OPENING = "Copied by DAPE from"


def origin(sha256: str | None, page: int | None, frame: int | None) -> str:
    """The note for a file with this hash."""
    return f"{OPENING} {sha256}, image {page or frame or 0}"


def origin_options(note: str) -> dict[str, Any]:
    """What makes Pillow save the note in a JPEG or a PNG."""
    (text := PngImagePlugin.PngInfo()).add_text("comment", note)
    return {"comment": note, "pnginfo": text}


def read_origin(path: str | Path) -> str | None:
    try:
        with Image.open(path, formats=("JPEG", "PNG")) as image:
            note = image.info.get("comment", "")
    except (Image.DecompressionBombError, *DECODER_ERRORS):
        return None
    note = note.decode(errors="replace") if isinstance(note, bytes) else note
    return note if note.startswith(OPENING) else None


def marks_of(record: Record, pixels: np.ndarray | None = None) -> Iterator[int]:
    """Its `image_marks`, cheapest first. Images that share any are the same.

    Args:
        record: it needs only a "file_name", and the "page" or "frame" of a later one.
        pixels: the image, if it is decoded already.
    """
    own, index = hash_image(record), record.get("page") or record.get("frame")
    if not index:
        yield from image_marks([own])
    if "pixels" not in record:
        notes = filter(None, (origin(own, index, None), read_origin(file := record["file_name"])))
        yield from image_marks(map(hash_values, notes))
        yield from image_marks([hash_pixels(load_image(file) if pixels is None else pixels)])


def is_among(marks: Collection[int], record: Record, pixels: np.ndarray | None = None) -> bool:
    return bool(marks) and any(mark in marks for mark in marks_of(record, pixels))
