"""A note within a converted image that says what it shows, since its hash no longer does."""

from pathlib import Path
from typing import Any

from PIL import Image, PngImagePlugin

from .images import DECODER_ERRORS


def origin(sha256: str | None, page: int | None, frame: int | None) -> str:
    """The note for a file with this hash."""
    return f"Copied by DAPE from {sha256}, image {page or frame or 0}"


def origin_options(note: str) -> dict[str, Any]:
    """What makes Pillow save the note in a JPEG or a PNG."""
    (text := PngImagePlugin.PngInfo()).add_text("comment", note)
    return {"comment": note, "pnginfo": text}


def read_origin(path: str | Path) -> str | None:
    """The file's comment, which may be any other text too."""
    try:
        with Image.open(path, formats=("JPEG", "PNG")) as image:
            note = image.info.get("comment")
    except (Image.DecompressionBombError, *DECODER_ERRORS):
        return None
    return note.decode(errors="replace") if isinstance(note, bytes) else note
