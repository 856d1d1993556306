"""Reader for CSV: TensorFlow's columns under their header, or keras-retinanet's without one."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from ..dataset import Dataset, Record, class_name, finite, read_text
from . import shapes

CORNERS = ("xmin", "ymin", "xmax", "ymax")
# Headers are compared in lower case, with only their letters and digits.
COLUMNS = {
    "filename": "filename file filepath image imagename imagepath imagefile path imageid",
    "class": "class classname label labelname category name",
    "xmin": "xmin x1", "ymin": "ymin y1", "xmax": "xmax x2", "ymax": "ymax y2",
    "width": "width imagewidth", "height": "height imageheight", "subset": "subset split set part",
}  # fmt: skip
RETINANET = {name: index for index, name in enumerate(("filename", *CORNERS, "class"))}
ROWS_ABOVE_HEADER = 20
Columns = dict[str, int]


def has_boxes(head: str) -> bool:
    """Whether the start of a file is that of a table of boxes."""
    try:
        return _layout(head) is not None
    except csv.Error:
        return False


def read_table(path: Path) -> Dataset:
    """A row that names an image and nothing else says that the image is empty."""
    text, records = read_text(path), dict[tuple[str, str], Record]()
    with shapes.parsing(path, "CSV"):
        if (layout := _layout(text)) is None:
            raise ValueError(f"expected the columns filename, class, {', '.join(CORNERS)}")
        delimiter, columns, start = layout
        for number, row in islice(enumerate(_rows(text, delimiter), start=1), start, None):
            if not any(row) or (row[0].startswith("#") and not _is_file(row)) or _header(row):
                continue
            try:
                _add(records, row, columns)
            except ValueError as error:
                raise ValueError(f"in row {number}, {error}") from error
        values = [v for r in records.values() for a in r["annotations"] for v in a["bbox"]]
        if values and max(values) <= 1.5 and not all(map(float.is_integer, values)):
            for record in records.values():
                record["relative"] = True
        return shapes.by_name([*records.values()])


def read_class_table(path: Path) -> dict[str, int]:
    """keras-retinanet's rows of a class and its id."""
    with shapes.parsing(path, "CSV"):
        rows = [row for row in _rows(read_text(path), ",") if len(row) == 2]
        return {class_name(name): int(id_) for name, id_ in rows if id_.isdecimal()}


def _rows(text: str, delimiter: str) -> Iterator[list[str]]:
    rows = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    return ([cell.strip() for cell in row] for row in rows)


def _layout(text: str) -> tuple[str, Columns, int] | None:
    """The delimiter, the columns, and the number of rows above the data."""
    for delimiter in ",;\t|":
        rows = [*islice(_rows(text[: 2**16], delimiter), ROWS_ABOVE_HEADER)]
        for index, row in enumerate(rows):
            if columns := _header(row):
                return delimiter, columns, index + 1
        # Under a header that is not understood, the numbers could be anything.
        start = next(
            (i for i, row in enumerate(rows) if sum(map(bool, row)) > 2 or _is_file(row)), 0
        )
        if rows and _is_file(rows[start]) and any(map(_is_retinanet, rows[start:])):
            return delimiter, RETINANET, start
    return None


def _is_file(row: list[str]) -> bool:
    return len(row) > 1 and bool(re.search(r"\.[^\W\d]\w+$", row[0]))


def _is_retinanet(row: list[str]) -> bool:
    numbers = all(re.fullmatch(r"[-+\d.,eE]*", cell) for cell in row[1:5])
    return len(row) >= 6 and numbers and not any(row[6:])


def _header(row: list[str]) -> Columns | None:
    if not any(cell[:1] in ("x", "X") for cell in row):  # quick, as every row is asked
        return None
    cells, columns = [re.sub(r"[\W_]", "", cell.lower()) for cell in row], {}
    for column, spellings in COLUMNS.items():
        if found := [cells.index(name) for name in spellings.split() if name in cells]:
            columns[column] = found[0]
    return columns if columns.keys() >= RETINANET.keys() else None


def _add(records: dict[tuple[str, str], Record], row: list[str], columns: Columns) -> None:
    cells = {name: row[index] if index < len(row) else "" for name, index in columns.items()}
    if not (name := cells["filename"]):
        raise ValueError("the file name is missing")
    if (key := (name, cells.get("subset", ""))) not in records:
        size = (_number(cells.get(side) or "0") for side in ("width", "height"))
        records[key] = shapes.new_record(name, *size) | {"subset": key[1]}
    if len(missing := [c for c in (*CORNERS, "class") if not cells[c]]) == len(CORNERS) + 1:
        return
    if missing:
        raise ValueError(f"{missing[0]} is missing")
    box = [_number(cells[corner]) for corner in CORNERS]
    records[key]["annotations"].append(shapes.box_shape(box, cells["class"]))


def _number(text: str) -> float:
    if re.fullmatch(r"[1-9]\d?,\d{3}", text):
        raise ValueError(f"{text} could be a fraction or thousands. Write it without a comma")
    try:
        return finite(text.replace(",", "."))
    except ValueError:
        raise ValueError(f"{text!r} is no number") from None
