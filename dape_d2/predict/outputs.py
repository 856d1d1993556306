"""Which files `dape predict` reads, and the names of their annotated copies."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from ..data.formats.locate import fold, list_files
from ..data.images import IMAGE_SUFFIXES
from ..data.video import VIDEO_SUFFIXES
from ..evaluation.predictions import PREDICTIONS_FILE
from ..utils.errors import DapeError


def plan_outputs(inputs: Sequence[Path], out: Path, overwrite: bool = False) -> dict[Path, Path]:
    """Each image or video among the inputs, with the file for its annotated copy."""
    if os.path.lexists(out) and not out.is_dir():
        raise DapeError(f"{out} is a file, not a folder.")
    files = {file.resolve(): file for path in inputs for file in _media_in(path, out)}
    plan, taken, tried = {}, set(), Counter[str]()
    for file in files.values():
        suffix = ".mp4" if file.suffix.lower() in VIDEO_SUFFIXES else ".jpg"
        name = plain = file.stem + suffix
        while fold(name) in taken:
            tried[fold(plain)] += 1
            name = f"{file.stem}-{tried[fold(plain)] + 1}{suffix}"
        plan[file] = out / name
        taken.add(fold(name))
    for target in (out / PREDICTIONS_FILE, *plan.values()):
        if target.resolve() in files:
            raise DapeError(f"{target} is an input, and would be replaced. Choose another --out.")
        if target.exists() and not overwrite:
            raise DapeError(f"{target} exists. Choose another --out, or pass --overwrite.")
    return plan


def _media_in(path: Path, out: Path) -> list[Path]:
    if not path.exists():
        raise DapeError(f"{path}: no such file or folder.")
    if not path.is_dir():
        return [path]
    if path.resolve() == out.resolve():
        raise DapeError(f"{out} holds the inputs. Choose another --out.")
    files = list_files(path, IMAGE_SUFFIXES | VIDEO_SUFFIXES, nested=True)
    if out.resolve().is_relative_to(path.resolve()):  # earlier results are no inputs
        files = [file for file in files if not file.parent.resolve().is_relative_to(out.resolve())]
    if not files:
        raise DapeError(f"{path} holds no images or videos.")
    return files
