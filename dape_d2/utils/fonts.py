"""Fonts that can write a user's class names."""

import functools
import logging
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import matplotlib
from matplotlib.ft2font import FT2Font
from PIL import ImageFont

# Pillow's own font has hardly more than ASCII.
DEFAULT_FONT = str(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"))

logger = logging.getLogger(__name__)


@functools.cache
def font_for(text: str) -> str | None:
    """The file of a font with all the text's characters, if this machine has one."""
    for file in _font_files():
        with suppress(OSError, RuntimeError):  # a font that FreeType cannot read
            font = FT2Font(file)
            if font.scalable and all(font.get_char_index(ord(letter)) for letter in f"{text}0%"):
                return file
    logger.warning("No installed font can write %s, so pictures show its number.", text)
    return None


@functools.cache
def load_font(file: str, size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(file, size)


def _font_files() -> Iterator[str]:
    yield DEFAULT_FONT
    yield from _installed()


@functools.cache
def _installed() -> list[str]:
    from matplotlib.font_manager import findSystemFonts  # its import may scan every font

    return sorted(findSystemFonts())
