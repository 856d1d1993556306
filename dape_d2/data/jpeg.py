"""JPEG files that end a little early, which viewers show and Pillow refuses."""

import io
import re
from pathlib import Path
from typing import Any

from PIL import Image, ImageChops

END = b"\xff\xd9"
# Coded data, also after each of the restart markers.
FILLER = b"".join(bytes([*range(90, 154), 0xFF, marker]) for marker in range(0xD0, 0xD8))
# A JPEG may lack this share of its pixels, within its last row of blocks and the line above that.
MAX_MISSING, ROW = 0.01, 17


def whole_jpeg(image: Any) -> Image.Image:
    """Decode a JPEG, which may lack its end marker and a corner's worth of bytes."""
    try:
        image.load()
        return image
    except OSError:
        if not image.filename:
            raise
        # Given an end, libjpeg makes up what is missing. Only then does a filler change anything.
        content = Path(image.filename).read_bytes().removesuffix(b"\xff")
        ended, filled = (Image.open(io.BytesIO(content + x + END)) for x in (b"", FILLER))
        cut = ImageChops.difference(ended, filled).getbbox()
        if "progressive" in ended.info:
            if cut or not _has_all_scans(content, len(ended.getbands())):
                raise
        elif cut:
            width, height = ended.width - cut[0], ended.height - cut[1]
            if height > ROW or width * height > MAX_MISSING * ended.width * ended.height:
                raise
        return ended


def _has_all_scans(content: bytes, components: int) -> bool:
    """Whether a progressive file's scans give the last bit of all 64 coefficients."""
    finished, scans = 0, content[content.rfind(b"\xff\xc2") :]
    for header in re.finditer(rb"\xff\xda\x00.(?=([\x01-\x04].{11}))", scans, re.DOTALL):
        count = header[1][0]
        first, last, bits = header[1][1 + 2 * count :][:3]
        finished += 0 if bits & 0xF else count * (last - first + 1)
    return finished == 64 * components
