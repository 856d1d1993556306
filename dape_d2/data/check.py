"""What a data set holds and what is wrong with it."""

import os
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from ..utils.errors import DapeError
from ..utils.progress import track
from .formats import inspect_data
from .images import check_decodes
from .problems import Problem


def check_data(path: Path, images: Path | None = None, part: str | None = None) -> dict[str, Any]:
    """Totals over all parts, or only `part`. Every image is decoded, to find truncated files."""
    parts = inspect_data(path, images, part)
    problems = [problem for _, found in parts.values() for problem in found]
    classes: Counter[str] = Counter()
    owners: dict[str, str] = {}
    for name, (dataset, _) in parts.items():
        classes.update(dataset.counts())
        for file in (record["file_name"] for record in dataset.records):
            if (owner := owners.setdefault(file, name)) != name:
                problems.append(
                    Problem("repeated_image", file, f"{file} is in {owner} and {name}.")
                )
    unread = {p.file for p in problems if p.kind in ("missing_image", "unreadable_image")}
    problems += _undecodable([file for file in owners if file not in unread])
    problems += [
        Problem("unused_class", None, f"The class {name} has no objects.")
        for name, count in classes.items()
        if not count
    ]
    sizes = {name: len(dataset.records) for name, (dataset, _) in parts.items()}
    return {
        "images": sum(sizes.values()),
        "instances": classes.total(),
        "classes": dict(classes),
        "parts": sizes,
        "problems": [problem._asdict() for problem in problems],
    }


def _undecodable(files: list[str]) -> list[Problem]:
    def check(file: str) -> Problem | None:
        try:
            check_decodes(file)
        except DapeError as error:
            return Problem("unreadable_image", file, str(error))
        return None

    # Each thread restores the filters that it found, which may be another thread's.
    with warnings.catch_warnings(), ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        found = zip(track(files, "Checking images"), pool.map(check, files))
        return [problem for _, problem in found if problem]
