"""Atomic writes and content hashes."""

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


def hash_files(paths: Sequence[str]) -> list[str]:
    """Each file's hash. They are kept until any of the files changes: COCO's images are 19 GB."""
    stamps = [(s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in map(os.stat, paths)]
    kept = cache_root() / "hashes" / hash_values([*map(os.path.abspath, paths)], stamps)
    with suppress(OSError, ValueError):
        return json.loads(kept.read_bytes())
    # A file that has just changed could change again within the same tick of its clock.
    settled = all(stamp[-1] < time.time_ns() - CLOCK_TICK_NS for stamp in stamps)
    hashes = [hash_file(path) for path in paths]
    if settled:
        write_json(kept, hashes)
    return hashes


def hash_values(*values: Any) -> str:
    """SHA-256 of JSON-serialisable values: the same in every process and on every machine."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()
