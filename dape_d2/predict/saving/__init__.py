"""The detections of `predictions.json` in the formats that other tools read."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack, closing
from pathlib import Path

from ...data.dataset import Record
from ...utils.errors import DapeError
from ...utils.files import require_new
from .coco import coco_writer
from .crops import crop_writer
from .samples import Add, to_samples
from .tables import count_writer, detection_writer
from .voc import voc_writer
from .yolo import yolo_writer

# Each format's writer, and what it makes in the folder. A writer takes the classes and those
# paths, and yields a function that adds a `Sample`.
FORMATS: dict[str, tuple[Callable[..., AbstractContextManager[Add]], tuple[str, ...]]] = {
    "coco": (coco_writer, ("coco.json", "images")),
    "yolo": (yolo_writer, ("yolo",)),
    "voc": (voc_writer, ("voc",)),
    "csv": (detection_writer, ("detections.csv",)),
    "counts": (count_writer, ("counts.csv",)),
    "crops": (crop_writer, ("crops",)),
}


def parse_formats(words: Iterable[str]) -> tuple[str, ...]:
    """The formats that words such as "coco,csv" name, each once."""
    names = [name.strip().lower() for word in words for name in word.split(",")]
    if unknown := [name for name in names if name not in FORMATS]:
        raise DapeError(f"There is no format {unknown[0]!r}; choose from {', '.join(FORMATS)}.")
    return tuple(dict.fromkeys(names))


def output_names(formats: Iterable[str]) -> list[str]:
    return [name for format_ in formats for name in FORMATS[format_][1]]


def save_formats(
    entries: Iterable[Record], classes: Sequence[Record], formats: Iterable[str], out: Path
) -> None:
    """Write each of `formats` in `out`, holding one image at a time. Nothing is replaced.

    Args:
        entries, classes: as the "images" and "classes" of `predictions.json`. An entry needs
            only `file`, `width`, `height`, `detections`, and its `page` or `frame` if it has one.
    """
    formats = parse_formats(formats)
    for name in output_names(formats):
        require_new(out / name)
    with ExitStack() as stack:
        writers = [
            stack.enter_context(writer(classes, *(out / name for name in names)))
            for writer, names in map(FORMATS.__getitem__, formats)
        ]
        for sample in stack.enter_context(closing(to_samples(entries))):
            for add in writers:
                add(sample)
