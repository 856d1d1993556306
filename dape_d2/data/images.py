"""Image files -> pixels, as a viewer shows them."""

import struct
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np
from PIL import ExifTags, Image

from ..utils.errors import DapeError
from .depth import colour_planes, deep_colour, is_deep_colour, to_eight_bits
from .jpeg import whole_jpeg

if TYPE_CHECKING:
    from torch import Tensor

type ImageSource = str | Path | Image.Image | np.ndarray | Tensor
IMAGE_SUFFIXES = {
    ".apng", ".avif", ".bmp", ".dib", ".gif", ".heic", ".heif", ".hif", ".j2k", ".jfif", ".jp2",
    ".jpe", ".jpeg", ".jpg", ".mpo", ".pbm", ".pgm", ".png", ".pnm", ".ppm", ".qoi", ".tga",
    ".tif", ".tiff", ".webp",
}  # fmt: skip
MAX_PIXELS = 160_000_000
# How far rounding, as in resizing, may take a float image beyond 0 and 1.
FLOAT_SLACK = 0.01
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
# Further images in a JPEG are previews, gain maps, or the other eye's view.
JPEGS = ("JPEG", "MPO")
# The bits of a TIFF page's NewSubfileType that mark a smaller copy, or a mask.
NO_PAGE = 0b101
# What Pillow and its plugins raise for a damaged file or page.
DECODER_ERRORS = (EOFError, LookupError, OSError, RuntimeError, SyntaxError, TypeError, ValueError)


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
    """The upright (H, W, 3) uint8 RGB pixels of a file, a PIL image, an array or a tensor.

    Arrays have their channels last and tensors first. Both may be RGB, RGBA or grey.
    """
    # Commands without a model do not load PyTorch.
    if (torch := sys.modules.get("torch")) and isinstance(source, torch.Tensor):
        source = _from_tensor(source)
    if isinstance(source, np.ndarray):
        if source.dtype == np.uint8 and source.shape[2:] == (3,) and source.size:
            return np.ascontiguousarray(source)
        source = _from_array(source)
    if isinstance(source, Image.Image):
        shown = _as_shown(source)
        return np.asarray(shown if shown.mode == "RGB" else shown.convert("RGB"))
    if not (isinstance(source, str | PathLike) or hasattr(source, "read")):
        raise DapeError(
            f"An image is a path, a PIL image, an array or a tensor, not {type(source).__name__}."
        )
    with _opened(cast(Path, source)) as image:
        return load_image(image)


def load_pages(path: str | Path) -> Iterator[tuple[int | None, np.ndarray]]:
    """Each page or frame of a file, from the one that `load_image` gives, and its number if any."""
    with _opened(path) as image:
        frames = _page_frames(image)
        for page, frame in enumerate(frames):
            image.seek(frame)
            _check_size(image, path)
            yield page if len(frames) > 1 else None, load_image(image)


def check_decodes(path: str | Path) -> None:
    """Refuse a file that `load_image` would refuse."""
    with _opened(path) as image:
        if image.format in JPEGS:  # still read to its end, but at an eighth of the size
            image.draft("L", (1, 1))
        load_image(image)


@contextmanager
def _opened(path: str | Path) -> Iterator[Image.Image]:
    try:
        # Pillow warns of odd metadata, and of sizes well below our limit.
        with warnings.catch_warnings(action="ignore"), _open(path) as image:
            _check_size(image, path)
            yield image
    except Image.DecompressionBombError as error:
        raise too_large(path) from error
    except Image.UnidentifiedImageError as error:
        raise DapeError(f"{path}: cannot read the image: unknown format.") from error
    except DECODER_ERRORS as error:
        cause = getattr(error, "strerror", None) or " ".join(str(error).split()).rstrip(".")
        raise DapeError(f"{path}: cannot read the image: {cause}.") from error


def _open(path: str | Path) -> Image.Image:
    try:
        return Image.open(path)
    except Image.UnidentifiedImageError:
        # Loaded only now, and not by the suffix: phones also call HEIC files .jpg.
        from pillow_heif import register_heif_opener

        register_heif_opener()
        return Image.open(path)


def too_large(path: str | Path) -> DapeError:
    return DapeError(
        f"{path} has more than {MAX_PIXELS // 10**6} megapixels. Cut it up or shrink it."
    )


def _check_size(image: Image.Image, path: str | Path) -> None:
    if image.width * image.height > MAX_PIXELS:
        raise too_large(path)


def _page_frames(image: Any) -> list[int]:
    first, count = image.tell(), 1 if image.format in JPEGS else getattr(image, "n_frames", 1)
    frames = [first]
    for frame in (frame for frame in range(count) if frame != first):
        if image.format == "TIFF":
            image.seek(frame)
            if image.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & NO_PAGE:
                continue
        frames.append(frame)
    return frames


def _from_tensor(tensor: Any) -> np.ndarray:
    import torch

    shaped = tensor.numel() and tensor.ndim > 1 and tensor.shape[:-2] in ((), (1,), (3,), (4,))
    if not shaped or not (tensor.dtype == torch.uint8 or tensor.is_floating_point()):
        raise DapeError(
            "An image tensor must be uint8 or float, and (H, W) or (C, H, W) with 1, 3 or 4 "
            f"channels; this one is {tensor.dtype} and {tuple(tensor.shape)}."
        )
    if tensor.is_floating_point():
        low, high = map(float, tensor.detach().aminmax())
        if not -FLOAT_SLACK <= low <= high <= 1 + FLOAT_SLACK:
            raise DapeError(
                f"A float image must lie between 0 and 1, but this one spans {low:.3g} to "
                f"{high:.3g}. Pass it without normalisation, or as uint8."
            )
        tensor = (255 * tensor.float().clamp(0, 1)).round().byte()
    return (tensor.permute(1, 2, 0) if tensor.ndim == 3 else tensor).numpy(force=True)


def _from_array(array: np.ndarray) -> Image.Image:
    if array.shape[2:] == (1,):
        array = array[..., 0]
    shaped = array.size and array.ndim > 1 and array.shape[2:] in ((), (3,), (4,))
    if not shaped or array.dtype not in (np.uint8, np.uint16):
        raise DapeError(
            "An image array must be uint8 or uint16, and (H, W), (H, W, 3) or (H, W, 4); "
            f"this one is {array.dtype} and {array.shape}."
        )
    return Image.fromarray(array if array.dtype == np.uint8 else to_eight_bits(array))


def _orientation(image: Any) -> int:
    """That in EXIF. Pillow also heeds XMP, which browsers and OpenCV do not."""
    tag = ExifTags.Base.Orientation
    if image.format == "TIFF":  # Pillow turns these itself, so a turn by XMP is undone
        turned = 1 if tag in image.tag_v2 else image.getexif().get(tag, 1)
        return {6: 8, 8: 6}.get(turned, turned)
    bare = Image.Image()
    bare.info = {k: image.info[k] for k in ("exif", "Raw profile type exif") if k in image.info}
    try:
        return bare.getexif().get(tag, 1)
    except (SyntaxError, ValueError, struct.error):  # viewers pass over damaged metadata
        return 1


def _as_shown(image: Image.Image) -> Image.Image:
    turn = UPRIGHT.get(_orientation(image))
    if is_deep_colour(image):
        tags = getattr(image, "tag_v2", {})
        if tags.get(ExifTags.Base.PlanarConfiguration) == 2:
            values, turn = colour_planes(image), UPRIGHT.get(tags.get(ExifTags.Base.Orientation, 1))
        else:
            values, turn = deep_colour(image), None if tags else turn
        image = Image.fromarray(to_eight_bits(values))
    elif image.mode.startswith(("I", "F")):
        image = Image.fromarray(to_eight_bits(np.asarray(image)))
    elif image.format in JPEGS:
        image = whole_jpeg(image)
    if turn is not None:
        image = image.transpose(turn)
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image
