"""`predictions.json`, and COCO's lists of results."""

import json
import logging
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..data.dataset import Dataset, Record, finite, read_bytes
from ..data.formats.coco import plain_id
from ..data.formats.locate import fold, tails
from ..utils.errors import DapeError
from ..utils.files import write_text

FORMAT_VERSION = 1
PREDICTIONS_FILE = "predictions.json"
# A detection on a data set: its record's index, class name, score, x, y, width and height.
Row = tuple[Any, ...]

logger = logging.getLogger(__name__)


def write_predictions(
    path: Path,
    classes: Mapping[str, int | str],
    threshold: float,
    entries: Sequence[Record],
    failed: Sequence[Record],
) -> None:
    content = {
        "format_version": FORMAT_VERSION,
        "threshold": threshold,
        "classes": [{"id": id_, "name": name} for name, id_ in classes.items()],
        "failed": failed,
        "images": entries,
    }
    # Indented, it would be three times the size. Escaped, it holds file names that are not UTF-8.
    write_text(path, json.dumps(content) + "\n")


def read_predictions(path: Path, dataset: Dataset) -> tuple[list[Row], Sequence[str]]:
    """The file's detections on the data, and the classes that their model knows."""
    try:
        content = json.loads(read_bytes(path))
        if isinstance(content, list):
            return _coco_results(content, dataset), dataset.classes
        if "format_version" not in content:
            raise ValueError("it is neither `dape predict`'s file nor a list of COCO results")
        if content["format_version"] > FORMAT_VERSION:
            raise ValueError(f"its format {content['format_version']} needs a newer DAPE")
        return _our_results(content["images"], dataset), [c["name"] for c in content["classes"]]
    except KeyError as error:
        raise DapeError(f"{path}: the field {error} is missing.") from error
    except (OverflowError, RecursionError, TypeError, ValueError) as error:
        raise DapeError(f"{path}: {error}.") from error


def _row(image: int, name: str, score: Any, *box: Any) -> Row:
    if len(box) != 4:
        raise ValueError(f"the bbox {list(box)} is not [x, y, width, height]")
    return (image, name, *map(finite, (score, *box)))


def _coco_results(results: list[Record], dataset: Dataset) -> list[Row]:
    images = {plain_id(record["image_id"]): i for i, record in enumerate(dataset.records)}
    # Tools write 12 for the image 000012 of a VOC or YOLO folder.
    images = {int(id_): i for id_, i in images.items() if str(id_).isdecimal()} | images
    names = dict(zip(dataset.class_ids or range(1, len(dataset.classes) + 1), dataset.classes))
    rows, unknown = [], set()
    for result in results:
        image, category = plain_id(result["image_id"]), plain_id(result["category_id"])
        if image not in images:
            raise ValueError(f"the data has no image with the id {image!r}")
        if category in names:
            rows.append(_row(images[image], names[category], result["score"], *result["bbox"]))
        else:
            unknown.add(category)
    if unknown:
        message = f"the data has no category_id {sorted(unknown, key=str)}, only {names}"
        if not rows:
            raise ValueError(message)
        logger.warning("Some detections are not scored: %s.", message)
    return rows


def _our_results(entries: list[Record], dataset: Dataset) -> list[Row]:
    matches = _match_files([entry for entry in entries if "frame" not in entry], dataset.records)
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
        rows += [_row(index, *row) for row in (*strong, *entry.get("below_threshold", ()))]
    return rows


def _match_files(entries: list[Record], records: list[Record]) -> dict[int, Record]:
    """Each record's entry: that of its file or, if files have moved, of the likest path."""
    by_file = {os.path.realpath(entry["file"]): entry for entry in entries}
    files = [os.path.realpath(record["file_name"]) for record in records]
    if matches := {index: by_file[file] for index, file in enumerate(files) if file in by_file}:
        return matches
    theirs = _by_tail(entry["file"] for entry in entries)
    names = [os.path.abspath(record["file_name"]) for record in records]
    ours = _by_tail(names)
    for index, name in enumerate(names):
        if tail := next((tail for tail in tails(fold(name)) if tail in theirs), None):
            if len(theirs[tail]) > 1:
                raise ValueError(f"several of its images could be {name}")
            if len(ours[tail]) == 1:
                matches[index] = entries[theirs[tail][0]]
    if matches:
        logger.warning("The predictions are of files elsewhere, so they are matched by name.")
    return matches


def _by_tail(files: Iterable[str]) -> dict[str, list[int]]:
    indices = defaultdict(list)
    for index, file in enumerate(files):
        for tail in tails(fold(file)):
            indices[tail].append(index)
    return indices
