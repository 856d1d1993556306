"""Samples of more than eight bits -> eight, as a viewer would scale them."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags

# What rasters hold where nothing was measured. So do the largest floats.
NO_DATA = (-99999, -32768, -32767, -9999, -999, 32767, 65535, 2**31 - 1, -(2**31), 2**32 - 1)
HUGE = 1e30
# Another single value is no measurement if it lies this many times the others' range from them.
NO_DATA_DISTANCE = 8
# Hot and dead pixels are no more than this share of an image, at either end of its range.
RARE = 0.005
# So many samples show that most images have no outliers.
GLANCE = 10_000


def is_deep_colour(image: Any) -> bool:
    """Whether it is a file, yet to be decoded, of whose samples Pillow would keep the top byte."""
    if image.mode not in ("RGB", "RGBA") or not (getattr(image, "tile", None) and image.filename):
        return False
    match image.format:
        case "PNG":
            return ";16" in image.tile[0].args and not image.is_animated
        case "PPM":
            return image.tile[0].args[-1] == 65535
        case "TIFF":
            return max(image.tag_v2[ExifTags.Base.BitsPerSample]) > 8
        case "JPEG2000":  # the SIZ segment states the first component's bits, less one
            with open(image.filename, "rb") as file:
                return file.read(2**16).partition(b"\xff\x4f\xff\x51")[2][38:39] == b"\x0f"
    return False


def deep_colour(image: Any) -> np.ndarray:
    """All bits of such a file, as RGB(A). A TIFF is turned by its tag; others are as stored."""
    import cv2  # reading annotations should not wait for it

    content, page = np.memmap(image.filename, mode="r"), image.tell()
    decoded, pages = cv2.imdecodemulti(content, cv2.IMREAD_UNCHANGED, None, (page, page + 1))
    if not decoded:
        raise ValueError("it is damaged")
    return pages[0][..., [2, 1, 0, 3][: len(image.mode)]]


def colour_planes(image: Any) -> np.ndarray:
    """The same, as stored, of a TIFF with a plane for each colour, which OpenCV would scramble."""
    import av

    refusal = ValueError("its 16-bit colours lie in separate planes. Save them interleaved")
    if image.tell() or ExifTags.Base.TileWidth in image.tag_v2:
        raise refusal
    packet = av.Packet(Path(image.filename).read_bytes())
    try:
        (frame,) = av.CodecContext.create("tiff", "r").decode(packet)
    except av.FFmpegError as error:
        raise refusal from error
    return frame.to_ndarray(format="rgba64le")[..., : len(image.mode)]


def to_eight_bits(values: np.ndarray) -> np.ndarray:
    """(H, W), (H, W, 3) or (H, W, 4) samples as uint8. Outliers come out black or white."""
    if values.shape[2:] == (4,):
        return np.dstack([to_eight_bits(values[..., :3]), _top_bits(values[..., 3])])
    low, high = _measured_range(values)
    if values.dtype.kind != "f" and low >= 0:
        return _top_bits(values, high)
    inside = np.nan_to_num(values.astype(np.float32).clip(low, high), copy=False, nan=low)
    return ((inside - low) * (255 / (high - low or 1))).round().astype(np.uint8)


def _top_bits(values: np.ndarray, high: float | None = None) -> np.ndarray:
    """Sensors of 10 or 12 bits leave the top bits empty."""
    bits = int(values.max() if high is None else high).bit_length()
    return (values >> max(0, bits - 8)).clip(0, 255).astype(np.uint8)


def _measured_range(values: np.ndarray) -> tuple[float, float]:
    """The lowest and the highest sample that show the scene."""
    lowest, highest = float(values.min()), float(values.max())
    step = math.isqrt(values.size // GLANCE)
    if step > 1 and lowest not in NO_DATA and highest not in NO_DATA:
        low, high = _without_outliers(values[::step, ::step])
        if low - (high - low) <= lowest and highest <= high + (high - low):
            return lowest, highest
    return _without_outliers(values)


def _without_outliers(values: np.ndarray) -> tuple[float, float]:
    import cv2  # reading annotations should not wait for it

    samples = values.astype(np.float32)
    valid = (abs(samples) < HUGE) & ~np.isin(samples, np.array(NO_DATA, np.float32))
    if not valid.any():
        return 0, 0
    # Counts are shown from zero, however narrow their range.
    from_zero = values.dtype.kind != "f" and samples.min(where=valid, initial=np.inf) >= 0
    # Hot pixels are both rare and alone. Small bright objects are rare, and thin lines alone.
    ends = np.quantile(samples[valid], [RARE, 0.5, 1 - RARE], method="nearest").tolist()
    samples[~valid] = ends[1]
    smooth = cv2.medianBlur(np.ascontiguousarray(samples), 5)
    low, high = min(ends[0], float(smooth.min())), max(ends[2], float(smooth.max()))
    if reach := high - (0 if from_zero else low):
        valid &= (samples >= low - reach) & (samples <= high + reach)
    return _without_marker(samples[valid], bool(from_zero))


def _without_marker(samples: np.ndarray, from_zero: bool) -> tuple[float, float]:
    """The range without a no-data value of the file's own, such as 0 among temperatures."""
    low, high = float(samples.min()), float(samples.max())
    between = samples[(samples > low) & (samples < high)]
    if not between.size or (first := float(between.min())) == (last := float(between.max())):
        return low, high
    if first - low > NO_DATA_DISTANCE * (high - first):
        return first, high
    if high - last > NO_DATA_DISTANCE * (last - (0 if from_zero else low)):
        return low, last
    return low, high
