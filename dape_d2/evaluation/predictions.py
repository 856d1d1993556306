"""`predictions.json`, and COCO's lists of results."""

import json
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ..data.dataset import Dataset, Record, finite, read_bytes
from ..utils.errors import DapeError
from ..utils.files import atomic_path
from .image_matching import match_entries
from .result_ids import place_results

FORMAT_VERSION = 1
PREDICTIONS_FILE = "predictions.json"
# The file has an entry a line between these, so that it is written and read in constant memory.
OPENING, CLOSING = b', "images": [\n', b"]}\n"
# A detection on a data set: its record's index, class name, score, x, y, width and height.
Row = tuple[Any, ...]

logger = logging.getLogger(__name__)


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


def read_predictions(
    path: Path, dataset: Dataset
) -> tuple[Sequence[Row], Sequence[str], set[int] | None]:
    """The file's detections on the data, their model's classes, and its training records."""
    try:
        content = json.loads(read_bytes(path))
        if isinstance(content, list):
            return _coco_results(content, dataset), dataset.classes, None
        if "format_version" not in content:
            raise ValueError("it is neither `dape predict`'s file nor a list of COCO results")
        if content["format_version"] > FORMAT_VERSION:
            raise ValueError(f"its format {content['format_version']} needs a newer DAPE")
        rows, seen = _our_results(content["images"], dataset)
        classes = [c["name"] for c in content["classes"]]
        return rows, classes, seen if content.get("training_images") else None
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


def _our_results(entries: list[Record], dataset: Dataset) -> tuple[list[Row], set[int]]:
    # Annotations are of a file's first page.
    stills = [entry for entry in entries if "frame" not in entry and not entry.get("page")]
    matches = match_entries(stills, dataset.records)
    if not matches:
        raise ValueError("it holds none of the data's images")
    if missing := [r["file_name"] for i, r in enumerate(dataset.records) if i not in matches]:
        logger.warning(
            "%d images, such as %s, have no predictions. Their objects count as missed.",
            *(len(missing), missing[0]),
        )
    rows = []
    for index, entry in sorted(matches.items()):
        record = dataset.records[index]
        if any(entry[side] != record[side] for side in ("height", "width")):
            raise ValueError(f"its {entry['file']} is not of the size of {record['file_name']}")
        strong = [[d["name"], d["score"], *d["bbox"]] for d in entry["detections"]]
        for name, *values in (*strong, *entry.get("below_threshold", ())):
            rows.append((index, name, *_numbers(*values)))
    return rows, {index for index, entry in matches.items() if entry.get("training_image")}
