"""What a data set holds and what is wrong with it."""

import os
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import batched, chain
from pathlib import Path
from typing import Any

from ..utils.errors import DapeError
from ..utils.progress import track
from .formats.assemble import assemble
from .formats.discovery import choose, unclear_message
from .formats.parts import divide
from .formats.scope import survey
from .images import check_decodes
from .problems import Problem

# Fewer hand-overs between threads.
FILES_A_TASK = 8


def check_data(path: Path, images: Path | None = None, part: str | None = None) -> dict[str, Any]:
    """Totals over all parts, or only `part`. Every image is decoded, to find truncated files."""
    scope = survey(path, images)
    division = divide(scope)
    everything = [entry for entries in division.parts.values() for entry in entries]
    names = [choose(path, division, part, None)] if part else division.parts
    problems = (
        [Problem("unclear_parts", None, unclear_message(division))] if division.unclear else []
    )
    classes: Counter[str] = Counter()
    # Parts may overlap, as trainval and val do. The totals count an image in its first.
    seen, kept, sizes = set[str](), list[str](), {}
    for name in names:
        entries = division.parts[name]
        dataset, found = assemble([e for e in entries if e.image not in seen], everything)
        seen |= {entry.image for entry in entries}
        kept += [record["file_name"] for record in dataset.records]
        classes.update(dataset.counts())
        problems += found
        sizes[name] = sum(map({*kept}.__contains__, (entry.image for entry in entries)))
    unread = {p.file for p in problems if p.kind in ("missing_image", "unreadable_image")}
    problems += _undecodable([file for file in dict.fromkeys(kept) if file not in unread])
    problems += [
        Problem("unused_class", None, f"The class {name} has no objects.")
        for name, count in classes.items()
        if not count
    ]
    problems += division.problems
    return {
        "images": len(kept),
        "instances": classes.total(),
        "classes": dict(classes),
        "parts": sizes,
        "files": scope.inventory.summary(),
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
        batches = pool.map(lambda batch: [*map(check, batch)], batched(files, FILES_A_TASK))
        found = zip(track(files, "Checking images"), chain.from_iterable(batches))
        return [problem for _, problem in found if problem]
