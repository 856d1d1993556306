"""Atomic writes and content hashes."""

import errno
import functools
import hashlib
import json
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

# The coarsest time stamps of common file systems.
CLOCK_TICK_NS = 2 * 10**9


def cache_root() -> Path:
    return Path(os.environ.get("DAPE_CACHE", "~/.cache/dape")).expanduser()


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` only if the block finishes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        yield temporary
        temporary.replace(path)
    except OSError as error:
        if error.errno == errno.ENOSPC:  # it comes without a file's name
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise
    finally:
        temporary.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic_path(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


def to_json(value: Any) -> str:
    return json.dumps(value, indent=1, ensure_ascii=False, allow_nan=False) + "\n"


def write_json(path: Path, value: Any) -> None:
    write_text(path, to_json(value))


def write_figure(path: Path, figure: Any) -> None:
    """Save a Matplotlib figure in the format of the path's suffix."""
    with atomic_path(path) as temporary:
        figure.savefig(temporary, format=path.suffix[1:])


def hash_file(path: str | Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hash_file_once(path: Path) -> str:
    """`hash_file`, remembered by this process for as long as the file stays as it is."""
    stamp = _stamp(path)
    return _remembered(path, stamp) if _is_settled(stamp) else hash_file(path)


@functools.cache
def _remembered(path: Path, stamp: tuple[int, ...]) -> str:
    return hash_file(path)


def _stamp(path: str | Path) -> tuple[int, ...]:
    status = os.stat(path)
    return (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def _is_settled(stamp: tuple[int, ...]) -> bool:
    """A file that has just changed could change again within the same tick of its clock."""
    return stamp[-1] < time.time_ns() - CLOCK_TICK_NS


def hash_files(paths: Sequence[str]) -> list[str]:
    """Each file's hash. They are kept until any of the files changes: COCO's images are 19 GB."""
    stamps = [*map(_stamp, paths)]
    kept = cache_root() / "hashes" / hash_values([*map(os.path.abspath, paths)], stamps)
    with suppress(OSError, ValueError):
        return json.loads(kept.read_bytes())
    settled = all(map(_is_settled, stamps))
    hashes = [hash_file(path) for path in paths]
    if settled:
        write_json(kept, hashes)
    return hashes


def hash_values(*values: Any) -> str:
    """SHA-256 of JSON-serialisable values: the same in every process and on every machine."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()
