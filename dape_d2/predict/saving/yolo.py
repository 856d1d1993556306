"""A data set in Ultralytics' layout. It has no scores, with which training would refuse it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import yaml

from ...data.dataset import Record
from ...utils.files import write_text
from .polygons import corners, spanning
from .samples import Add, Sample


@contextmanager
def yolo_writer(classes: Sequence[Record], folder: Path) -> Iterator[Add]:
    labels = {c["name"]: label for label, c in enumerate(classes)}
    task = "detect"

    def add(sample: Sample) -> None:
        nonlocal task
        sample.copy_to(folder / "images")
        size, lines = (sample.entry["width"], sample.entry["height"]), []
        for index, detection in enumerate(sample.entry["detections"]):
            low, high = np.clip(np.reshape(corners(detection), (2, 2)), 0, size)
            if sample.polygons:
                task, points = "segment", spanning(sample.polygons[index], [*low, *high])
            else:
                points = np.array([(low + high) / 2, high - low])
            numbers = " ".join(f"{value:.7f}" for value in (points / size).ravel())
            lines.append(f"{labels[detection['name']]} {numbers}\n")
        write_text(folder / "labels" / f"{sample.stem}.txt", "".join(lines))

    yield add
    # All are quoted, since versions of YAML differ on what is a number.
    names = yaml.safe_dump([*labels], default_style='"', allow_unicode=True)
    # Ultralytics insists on both parts.
    write_text(folder / "data.yaml", f"task: {task}\ntrain: images\nval: images\nnames:\n{names}")
    # For Label Studio and labelImg.
    write_text(folder / "classes.txt", "".join(f"{' '.join(name.split())}\n" for name in labels))
