"""Safe writes and content hashes."""

import functools
import hashlib
import itertools
import json
import os
import shutil
import tempfile
import time
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import get_native_id
from typing import Any

from .errors import DapeError

# The coarsest time stamps of common file systems.
CLOCK_TICK_NS = 2 * 10**9


def cache_root() -> Path:
    return Path(os.environ.get("DAPE_CACHE", "~/.cache/dape")).expanduser()


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` only if the block finishes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # Not the name itself, which may be as long as a name can be.
    temporary = path.with_name(f".{zlib.crc32(os.fsencode(path.name)):x}.{get_native_id()}.tmp")
    try:
        yield temporary
        temporary.replace(path)
    except OSError as error:
        if error.errno and error.filename in (None, str(temporary)):
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yield a folder to fill, which becomes `path` only if the block finishes."""
    if path.is_dir():  # it may be a mount point, or someone's working folder
        yield path
        return
    # The next attempt clears away what a killed one left.
    temporary = path.with_name(f".{zlib.crc32(os.fsencode(path.name)):x}.partial")
    shutil.rmtree(temporary, ignore_errors=True)
    try:
        yield temporary
        temporary.rename(path)
    finally:
        shutil.rmtree(temporary, ignore_errors=True)


def require_new(path: Path, folder: bool = False) -> None:
    """Refuse, before any work is spent on it, an output that exists or cannot be written."""
    if os.path.lexists(path) and not (folder and path.is_dir() and not any(path.iterdir())):
        raise DapeError(f"{path} exists. Remove it or choose another name.")
    nearest = next(place for place in (path, *path.absolute().parents) if os.path.lexists(place))
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise DapeError(f"Cannot write {path} in {nearest}: {error.strerror}.") from error


def set_aside(path: Path) -> Path:
    """Rename x.json to the first free name of x.1.json, x.2.json and so on."""
    names = (path.with_suffix(f".{number}{path.suffix}") for number in itertools.count(1))
    return path.rename(next(name for name in names if not name.exists()))


def write_bytes(path: Path, content: bytes) -> None:
    with atomic_path(path) as temporary:
        temporary.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, _encoded(text))


def _encoded(text: str) -> bytes:
    # The escape of a file name's stray byte is also JSON's, and reads back as that byte.
    return text.encode(errors="backslashreplace")


def _to_json(value: Any) -> str:
    return json.dumps(value, indent=1, ensure_ascii=False, allow_nan=False) + "\n"


def holds_other_json(path: Path, value: Any) -> bool:
    """Whether `write_json` would replace a file with other content."""
    return path.exists() and path.read_bytes() != _encoded(_to_json(value))


def write_json(path: Path, value: Any) -> None:
    write_text(path, _to_json(value))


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


def image_marks(hashes: Iterable[str]) -> list[int]:
    """The first 60 bits of each image file's hash: enough to know it again, and nothing more."""
    return [int(hash_[:15], 16) for hash_ in hashes]


def hash_values(*values: Any) -> str:
    """SHA-256 of JSON-serialisable values: the same in every process and on every machine."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()
