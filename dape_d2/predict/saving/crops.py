"""The pixels of each detection, in a folder for each class."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from ...data.dataset import Record
from ...utils.files import write_bytes
from .names import Names
from .polygons import corners
from .samples import Add, Sample, encode


@contextmanager
def crop_writer(classes: Sequence[Record], folder: Path) -> Iterator[Add]:
    names = Names()
    folders = {c["name"]: folder / names.take(c["name"]) for c in classes}

    def add(sample: Sample) -> None:
        for number, detection in enumerate(sample.entry["detections"], start=1):
            (x0, y0, x1, y1), (height, width, _) = corners(detection), sample.pixels.shape
            crop = sample.pixels[_span(y0, y1, height), _span(x0, x1, width)]
            suffix, content = encode(crop, lossy=True)
            write_bytes(folders[detection["name"]] / f"{sample.stem}_{number}{suffix}", content)

    folder.mkdir(parents=True)
    yield add


def _span(low: float, high: float, size: int) -> slice:
    """The pixels that a box touches, and at least one."""
    start = min(max(math.floor(low), 0), size - 1)
    return slice(start, max(math.ceil(high), start + 1))
