"""What `dape predict` makes of each file under its inputs: read it, ignore it, or name it."""

import os
from collections.abc import Iterator
from pathlib import Path

from ..data.images import IMAGE_SUFFIXES
from ..data.video import VIDEO_SUFFIXES
from ..utils.errors import DapeError

# Text, annotations, sound, code, weights, and what cameras and file managers leave beside media.
IRRELEVANT_SUFFIXES = {
    ".aac", ".aae", ".bdm", ".bdmv", ".cache", ".cfg", ".clpi", ".cpi", ".csv", ".db", ".flac",
    ".gpx", ".htm", ".html", ".ini", ".ipynb", ".jgw", ".json", ".jsonl", ".labels", ".log", ".m4a",
    ".md", ".mp3", ".mpl", ".mpls", ".names", ".pgw", ".prj", ".pt", ".pth", ".py", ".pyc", ".rst",
    ".safetensors", ".sh", ".srt", ".tfw", ".thm", ".toml", ".tsv", ".txt", ".vtt", ".wav", ".xls",
    ".xlsx", ".xml", ".xmp", ".yaml", ".yml",
}  # fmt: skip
IRRELEVANT_NAMES = {"copying", "licence", "license", "readme"}
IN_OUT = "it lies in the folder of results"


def is_video(file: str) -> bool:
    return os.path.splitext(file)[1].lower() in VIDEO_SUFFIXES


def is_media(name: str) -> bool:
    """macOS keeps a file's metadata under its name, with "._" before it."""
    is_image = os.path.splitext(name)[1].lower() in IMAGE_SUFFIXES
    return (is_image or is_video(name)) and not name.startswith("._")


def find_media(path: Path, out: Path) -> Iterator[tuple[str, str | None]]:
    """Each absolute path that matters, in order, with the reason if it will not be read."""
    if not path.exists():
        raise DapeError(f"{path}: no such file or folder.")
    if not path.is_dir():
        yield str(path.absolute()), None if path.is_file() else "it is no ordinary file"
    elif path.resolve() == out.resolve():
        raise DapeError(f"{out} holds the inputs. Choose another --out.")
    else:
        yield from _walk(str(path.absolute()), os.path.realpath(out), set())


def _walk(folder: str, out: str, seen: set[str]) -> Iterator[tuple[str, str | None]]:
    if (real := os.path.realpath(folder)) in seen:  # a link to a folder that is read anyway
        return
    seen.add(real)
    try:
        names = sorted(os.listdir(folder))
    except OSError as error:
        yield folder, f"the folder cannot be read: {error.strerror}"
        return
    for name in names:
        path = os.path.join(folder, name)
        suffix = os.path.splitext(name)[1].lower()
        if os.path.isdir(path):
            if name.startswith("."):
                if any(is_media(file) for _, _, files in os.walk(path) for file in files):
                    yield path, "the folder is hidden"
            elif os.path.realpath(path) != out:
                yield from _walk(path, out, seen)
            else:
                yield from ((file, reason or IN_OUT) for file, reason in _walk(path, out, seen))
        elif name.startswith("."):
            if is_media(name):
                yield path, "it is hidden"
        elif is_media(name):
            # A pipe would never end. A dead link fails when it is read.
            special = os.path.exists(path) and not os.path.isfile(path)
            yield path, "it is no ordinary file" if special else None
        elif suffix not in IRRELEVANT_SUFFIXES and name.lower() not in IRRELEVANT_NAMES:
            yield path, "its name is that of no known kind of image or video"
