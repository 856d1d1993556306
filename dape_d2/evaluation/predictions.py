"""`predictions.json`, and COCO's lists of results."""

import json
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..data.dataset import Dataset, Record, finite, read_bytes
from ..data.origins import origin, read_origin
from ..utils.errors import DapeError
from ..utils.files import atomic_path, hash_file
from ..utils.text import xml_text
from .image_matching import match_entries
from .result_ids import place_results

FORMAT_VERSION = 1
PREDICTIONS_FILE = "predictions.json"
# The file has an entry a line between these, so that it is written and read in constant memory.
OPENING, CLOSING = b', "images": [\n', b"]}\n"
# A detection on a data set: its record's index, class name, score, x, y, width and height.
Row = tuple[Any, ...]

logger = logging.getLogger(__name__)


class Saved(NamedTuple):
    """A file's detections on a data set.

    Attributes:
        classes: their model's.
        seen: the records that the model learned from; None if unknown.
        shown: those of the `rows` that were reported at the `threshold`, if the file has one.
    """

    rows: Sequence[Row]
    classes: Sequence[str]
    seen: set[int] | None = None
    shown: Sequence[Row] = ()
    threshold: float | None = None


def to_line(record: Record) -> bytes:
    # Escaped, it holds file names that are not UTF-8.
    return json.dumps(record).encode() + b"\n"


def write_predictions(path: Path, fields: Record, entries: Iterable[bytes]) -> None:
    """`entries` come from `to_line`."""
    with atomic_path(path) as temporary, temporary.open("wb") as file:
        file.write(to_line({"format_version": FORMAT_VERSION} | fields)[:-2] + OPENING)
        for index, line in enumerate(entries):
            file.write(b"," + line if index else line)
        file.write(CLOSING)
        file.flush()
        os.fsync(file.fileno())  # the caller removes the only other copy


def read_records(path: Path) -> Iterator[Record]:
    """The fields, each failure and each entry. ValueError unless `write_predictions` wrote them."""
    with path.open("rb") as lines:
        if not (first := lines.readline()).endswith(OPENING):
            raise ValueError("it has another layout")
        yield (fields := json.loads(first.removesuffix(OPENING) + b"}"))
        yield from fields["failed"]
        yield from (json.loads(line.removeprefix(b",")) for line in lines if line != CLOSING)


def read_predictions(path: Path, dataset: Dataset) -> Saved:
    try:
        content = json.loads(read_bytes(path))
        if isinstance(content, list):
            return Saved(_coco_results(content, dataset), dataset.classes)
        if "format_version" not in content:
            raise ValueError("it is neither `dape predict`'s file nor a list of COCO results")
        if content["format_version"] > FORMAT_VERSION:
            raise ValueError(f"its format {content['format_version']} needs a newer DAPE")
        rows, shown, seen = _our_results(content["images"], dataset)
        classes = [c["name"] for c in content["classes"]]
        # Saved as VOC, a name may have escapes.
        unknown = {*classes} - {*dataset.classes}
        if names := {n: xml_text(n) for n in unknown if xml_text(n) in dataset.classes}:
            classes = [names.get(name, name) for name in classes]
            rows, shown = _renamed(rows, names), _renamed(shown, names)
        known = seen if content.get("training_images") else None
        return Saved(rows, classes, known, shown, finite(content.get("threshold", 0)))
    except KeyError as error:
        raise DapeError(f"{path}: the field {error} is missing.") from error
    except (OverflowError, RecursionError, TypeError, ValueError) as error:
        raise DapeError(f"{path}: {error}.") from error


def _numbers(score: Any, *box: Any) -> list[float]:
    if len(box) != 4:
        raise ValueError(f"the bbox {list(box)} is not [x, y, width, height]")
    return [*map(finite, (score, *box))]


def _coco_results(results: list[Record], dataset: Dataset) -> list[Row]:
    ids = [(result["image_id"], result["category_id"]) for result in results]
    numbers = [_numbers(result["score"], *result["bbox"]) for result in results]
    places = place_results(ids, numbers, dataset)
    return [(*place, *values) for place, values in zip(places, numbers) if place]


def _renamed(rows: list[Row], names: dict[str, str]) -> list[Row]:
    return [(index, names.get(name, name), *numbers) for index, name, *numbers in rows]


def _match(entries: list[Record], records: list[Record]) -> dict[int, Record]:
    """Each record's entry. The images that `--save` has converted say which is theirs."""
    hashes = {entry.get("sha256") for entry in entries}
    origins = {origin(e.get("sha256"), e.get("page"), e.get("frame")): e for e in entries}
    matches = {}
    for index, file in enumerate(record["file_name"] for record in records):
        # Such a copy may since have been an input itself.
        if (entry := origins.get(read_origin(file) or "")) and hash_file(file) not in hashes:
            matches[index] = entry
    rest = [index for index in range(len(records)) if index not in matches]
    # Other annotations are of a file's first page.
    stills = [entry for entry in entries if "frame" not in entry and not entry.get("page")]
    found = match_entries(stills, [records[index] for index in rest])
    return matches | {rest[place]: entry for place, entry in found.items()}


def _our_results(entries: list[Record], dataset: Dataset) -> tuple[list[Row], list[Row], set[int]]:
    matches = _match(entries, dataset.records)
    if not matches:
        raise ValueError("it holds none of the data's images")
    if missing := [r["file_name"] for i, r in enumerate(dataset.records) if i not in matches]:
        logger.warning(
            "%d images, such as %s, have no predictions. Their objects count as missed.",
            *(len(missing), missing[0]),
        )
    rows, shown = [], []
    for index, entry in sorted(matches.items()):
        record = dataset.records[index]
        if any(entry[side] != record[side] for side in ("height", "width")):
            raise ValueError(f"its {entry['file']} is not of the size of {record['file_name']}")
        strong = [[d["name"], d["score"], *d["bbox"]] for d in entry["detections"]]
        weak = entry.get("below_threshold", ())
        own = [(index, name, *_numbers(*values)) for name, *values in (*strong, *weak)]
        rows += own
        shown += own[: len(strong)]
    return rows, shown, {index for index, entry in matches.items() if entry.get("training_image")}
