"""Reader for YOLO's label files: a line an object, in fractions of the image's size."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from ...utils.errors import DapeError
from ..dataset import Dataset, Record, finite, make_annotation, read_lines
from ..images import IMAGE_SUFFIXES, read_header
from .locate import ImageFinder, fold, list_files, tails

# Boxes may overhang the frame, but larger numbers are pixels.
MAX_FRACTION = 2
# An image, and its label file if it has one.
Pair = tuple[Path, Path | None]


def read_yolo(
    sources: Sequence[Path], classes: Sequence[str], images: Path | None, keypoints: bool = False
) -> Dataset:
    """An image without a label file has no objects. One that cannot be read has the size 0.

    Args:
        sources: folders of images or labels, text files that list images, or images.
        keypoints: whether the numbers after a line's first five are keypoints, not a polygon.
    """
    pairs = [
        pair
        for source in sources
        for pair in (_listed if source.is_file() else _in_folder)(source, images)
    ]
    if not any(label for _, label in pairs):
        raise DapeError(f"{sources[0]}: no .txt label files, beside the images or in labels/.")
    unique = len({image.stem for image, _ in pairs}) == len(pairs)
    records: list[Record] = []
    for image, label in pairs:
        height = width = 0
        with suppress(DapeError):  # it is reported with the data's other problems
            height, width, _ = read_header(image)
        objects = _objects(label, len(classes), (width, height), keypoints) if label else []
        records.append(
            {
                "file_name": str(image),
                "image_id": image.stem if unique else len(records) + 1,
                "height": height,
                "width": width,
                "annotations": objects,
            }
        )
    return Dataset(tuple(classes), records, tuple(range(len(classes))))


def twin(path: Path, old: str, new: str) -> Path:
    """The path with `new` for its last folder called `old`: images/train <-> labels/train."""
    steps = path.parts
    if old not in steps:
        return path
    last = len(steps) - 1 - steps[::-1].index(old)
    return Path(*steps[:last], new, *steps[last + 1 :])


def is_image_list(file: Path) -> bool:
    return any(Path(line).suffix.lower() in IMAGE_SUFFIXES for line in read_lines(file)[:1])


def _in_folder(source: Path, images: Path | None) -> list[Pair]:
    source = source.absolute()
    homes = (source / "labels", twin(source, "images", "labels"), source)
    folder = next(filter(Path.is_dir, homes))
    own = next(filter(Path.is_dir, (twin(folder, "labels", "images"), folder)))
    find = ImageFinder.near(own, images, folder.name)
    pairs: dict[str, Pair] = {}
    # Another folder of images may serve several parts: only labels say which are this one's.
    for image in [] if images else list_files(own, IMAGE_SUFFIXES, nested=True):
        pairs[fold(str(image.relative_to(own).with_suffix("")))] = (image, None)
    for label in list_files(folder, [".txt"], nested=True):
        name = str(label.relative_to(folder).with_suffix(""))
        if fold(name) in pairs or not _is_other_text(label):
            pairs[fold(name)] = (Path(find(name)), label)
    return [pairs[name] for name in sorted(pairs)]


def _is_other_text(file: Path) -> bool:
    name = file.name.lower()
    return name.startswith(("classes.", "readme", "license")) or is_image_list(file)


def _listed(source: Path, images: Path | None) -> list[Pair]:
    find, pairs = ImageFinder.near(source.parent, images), []
    lines = [source.name] if source.suffix.lower() in IMAGE_SUFFIXES else read_lines(source)
    for line in dict.fromkeys(lines):
        image = Path(find(line))
        places = (*(source.parent / tail for tail in tails(line)), image)
        labels = (
            file.with_suffix(".txt")
            for place in places
            for file in (twin(place, "images", "labels"), place)
        )
        pairs.append((image, next(filter(Path.is_file, labels), None)))
    return pairs


def _objects(file: Path, num_classes: int, size: tuple[int, int], keypoints: bool) -> list[Record]:
    objects = []
    for line in read_lines(file):
        try:
            if not line.startswith("#"):
                numbers = [finite(word) for word in line.split()]
                objects.append(_object(numbers[:5] if keypoints else numbers, num_classes, size))
        except ValueError as error:
            raise DapeError(f"{file}: in the line {line[:60]!r}: {error}.") from error
    return objects


def _object(numbers: list[float], num_classes: int, size: tuple[int, int]) -> Record:
    # A sixth number is a confidence or a track.
    label, *values = numbers[:5] if len(numbers) == 6 else numbers
    if len(values) < 4 or len(values) % 2:
        raise ValueError("expected a class and then x y width height, or a polygon")
    if not (label.is_integer() and 0 <= label < num_classes):
        raise ValueError(f"class {label:g} has no name; there are names for 0 to {num_classes - 1}")
    if max(map(abs, values)) > MAX_FRACTION:
        raise ValueError("coordinates must be fractions of the image's size, not pixels")
    points = np.reshape(values, (-1, 2)) * size
    if len(points) == 2:
        centre, sides = points
        return make_annotation(
            np.ravel([centre - sides / 2, centre + sides / 2]).tolist(), int(label)
        )
    box = np.ravel([points.min(0), points.max(0)]).tolist()
    return make_annotation(box, int(label), segmentation=[points.ravel().tolist()])
