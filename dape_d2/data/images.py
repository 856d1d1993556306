"""Image files -> pixels, as a viewer shows them."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image

from ..utils.errors import DapeError

ImageSource = str | Path | Image.Image | np.ndarray
IMAGE_SUFFIXES = {
    ".avif", ".bmp", ".gif", ".jfif", ".jp2", ".jpeg", ".jpg", ".mpo", ".pgm", ".png", ".ppm",
    ".tif", ".tiff", ".webp",
}  # fmt: skip
MAX_PIXELS = 160_000_000
# What makes an image upright, by its EXIF orientation.
UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
ON_ITS_SIDE = (5, 6, 7, 8)


class Header(NamedTuple):
    """The size of the upright image, and the EXIF orientation in which it is stored."""

    height: int
    width: int
    orientation: int


def read_header(path: str | Path) -> Header:
    """Decodes no pixel."""
    with _opened(path) as image:
        orientation = _orientation(image)
        height, width = image.size if orientation in ON_ITS_SIDE else image.size[::-1]
        return Header(height, width, orientation)


def load_image(source: ImageSource) -> np.ndarray:
    """The upright (H, W, 3) uint8 RGB pixels of a file, a PIL image, or an RGB(A) or grey array."""
    if isinstance(source, np.ndarray):
        source = _from_array(source)
    if isinstance(source, Image.Image):
        return np.asarray(_as_shown(source).convert("RGB"))
    with _opened(source) as image:
        return load_image(image)


def check_decodes(path: str | Path) -> None:
    """Refuse a file that `load_image` would refuse."""
    with _opened(path) as image:
        image.draft("L", (1, 1))  # a JPEG is still read to its end, but at an eighth of the size
        load_image(image)


@contextmanager
def _opened(path: str | Path) -> Iterator[Image.Image]:
    too_large = f"{path} has more than {MAX_PIXELS // 10**6} megapixels. Cut it up or shrink it."
    try:
        # Pillow warns of odd metadata, and of sizes well below our limit.
        with warnings.catch_warnings(action="ignore"), Image.open(path) as image:
            if image.width * image.height > MAX_PIXELS:
                raise DapeError(too_large)
            yield image
    except Image.DecompressionBombError as error:
        raise DapeError(too_large) from error
    except Image.UnidentifiedImageError as error:
        raise DapeError(f"{path}: cannot read the image: unknown format.") from error
    except (OSError, SyntaxError, ValueError) as error:  # Pillow's decoders raise all three
        cause = getattr(error, "strerror", None) or error
        raise DapeError(f"{path}: cannot read the image: {cause}.") from error


def _from_array(array: np.ndarray) -> Image.Image:
    if array.shape[2:] == (1,):
        array = array[..., 0]
    shaped = array.size and array.ndim > 1 and array.shape[2:] in ((), (3,), (4,))
    if not shaped or array.dtype not in (np.uint8, np.uint16):
        raise DapeError(
            "An image array must be uint8 or uint16, and (H, W), (H, W, 3) or (H, W, 4); "
            f"this one is {array.dtype} and {array.shape}."
        )
    return Image.fromarray(array if array.dtype == np.uint8 else _eight_bits(array))


def _orientation(image: Image.Image) -> int:
    if image.format == "TIFF":  # Pillow turns these itself
        return 1
    # The method of the base class: PNG's own decodes the whole file.
    return Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)


def _as_shown(image: Image.Image) -> Image.Image:
    if (turn := UPRIGHT.get(_orientation(image))) is not None:
        image = image.transpose(turn)
    if image.mode.startswith(("I", "F")):
        return Image.fromarray(_eight_bits(np.asarray(image)))
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image


def _eight_bits(values: np.ndarray) -> np.ndarray:
    """Pillow would clip deep images to white."""
    if values.dtype.kind != "f" and values.min() >= 0:
        # Sensors of 10 or 12 bits leave the top bits empty.
        return (values >> max(0, int(values.max()).bit_length() - 8)).astype(np.uint8)
    values = np.nan_to_num(values.astype(np.float32), posinf=0, neginf=0)
    return ((values - values.min()) * (255 / (np.ptp(values) or 1))).round().astype(np.uint8)
