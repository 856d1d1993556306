"""The results of an unfinished run, on disk as soon as they are known."""

import json
from collections.abc import Iterator
from pathlib import Path

from ..data.dataset import Record
from ..evaluation.predictions import to_line

JOURNAL_FILE = "predictions.partial.jsonl"


def read_journal(path: Path) -> Iterator[Record]:
    """Its records, up to one that a kill or a full disk has cut."""
    return (record for record, _ in _scan(path))


def _scan(path: Path) -> Iterator[tuple[Record, int]]:
    with path.open("rb") as lines:
        for line in lines:
            try:
                record = json.loads(line)
            except ValueError:
                return
            if not (line.endswith(b"\n") and isinstance(record, dict)):
                return
            yield record, len(line)


class Journal:
    """A line of settings, and then one for each entry or failure. Only their places are in memory.

    Attributes:
        images, detections: how many its entries hold.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.images = self.detections = self._size = 0
        # An input's entries, as (start, end, start, end...) in the file.
        self._spans: dict[str, tuple[int, ...]] = {}
        for record, length in _scan(path):
            self._note(record, length)
        self._file = path.open("ab", buffering=0)
        self._file.truncate(self._size)

    def add(self, record: Record) -> None:
        line = rest = to_line(record)
        try:
            while rest:
                rest = rest[self._file.write(rest) :]
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(self.path)) from error
        self._note(record, len(line))

    def lines(self, file: str) -> Iterator[bytes]:
        """The entries that an input has by now."""
        return self._read(self._spans.get(file, ()))

    def entries(self, file: str) -> Iterator[Record]:
        return map(json.loads, self.lines(file))

    def close(self) -> None:
        self._file.close()

    def _note(self, record: Record, length: int) -> None:
        start, self._size = self._size, self._size + length
        if "detections" in record:
            self.images += 1
            self.detections += len(record["detections"])
            spans = self._spans.get(record["file"], ())
            before = spans[:-1] if spans[-1:] == (start,) else (*spans, start)
            self._spans[record["file"]] = (*before, self._size)

    def _read(self, spans: tuple[int, ...]) -> Iterator[bytes]:
        for start, end in zip(spans[::2], spans[1::2]):
            with self.path.open("rb") as file:
                file.seek(start)
                while file.tell() < end:
                    yield file.readline()
