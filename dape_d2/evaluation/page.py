"""A `Report` as one HTML page, with its pictures inside. The template escapes all text."""

import base64
import io
import logging
import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from importlib.resources import files
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jinja2 import Environment, StrictUndefined
from PIL import Image, ImageDraw

from ..data.dataset import Record, image_of
from ..data.images import load_image
from ..utils.errors import DapeError
from .metrics import Detections

if TYPE_CHECKING:
    from .report import Report

MAX_PICTURES, MAX_MATRIX_CLASSES = 12, 30
# A picture's side, and how many times its box it shows.
SIDE, SURROUNDINGS = 224, 2.5
LABEL_COLOUR, DETECTION_COLOUR = "#00e676", "#ff3d71"

logger = logging.getLogger(__name__)


class Picture(NamedTuple):
    """`source` is a data URL."""

    source: str
    caption: str
    file: str


def render(report: "Report", pictures: bool) -> str:
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    template = environment.from_string(files(__package__).joinpath("page.html").read_text("utf-8"))
    errors = Counter[str]()
    for (truth, guess), count in report.confusion.items():
        errors.update(
            {name: count * (truth != guess) for name in (truth, guess) if name is not None}
        )
    worst = {name for name, _ in errors.most_common(MAX_MATRIX_CLASSES)}
    return template.render(
        report=report,
        curves=report.curves() if report.complete else {},
        names=[name for name in report.dataset.classes if name in worst],
        hidden=len(errors) - len(worst),
        galleries=_galleries(report) if pictures else {},
        colours=(LABEL_COLOUR, DETECTION_COLOUR),
    )


def _galleries(report: "Report") -> dict[str, list[Picture]]:
    (detections, right, objects, found), names = report.matches, report.dataset.classes
    wrong, under = report.matches.confusions().T
    taken_for = dict(zip(under.tolist(), detections.classes[wrong].tolist()))
    # A large object is the harder to excuse.
    areas = (objects.boxes[:, 2:] - objects.boxes[:, :2]).prod(1)
    misses = {
        index: names[objects.classes[index]]
        + (f", taken for {names[taken_for[index]]}" if index in taken_for else "")
        for index in _worst(objects, areas, np.flatnonzero(~found))
    }
    galleries = {"Worst misses": [*_pictures(report, objects, misses)]}
    if report.complete:
        candidates = np.setdiff1d(np.flatnonzero(~right), wrong)
        alarms = {
            index: f"{names[detections.classes[index]]} {detections.scores[index]:.0%}"
            for index in _worst(detections, detections.scores, candidates)
        }
        galleries["Worst false alarms"] = [*_pictures(report, detections, alarms)]
    return galleries


def _worst(boxes: Detections, badness: np.ndarray, candidates: np.ndarray) -> list[int]:
    """The classes take turns, and an image's further errors come after other images' first."""
    ranks, of_image, of_class = {}, Counter[tuple[int, int]](), Counter[tuple[int, int]]()
    for index in candidates[np.argsort(-badness[candidates], kind="stable")].tolist():
        label = boxes.classes[index]
        of_image[place := (label, boxes.images[index])] += 1
        of_class[label, of_image[place]] += 1
        ranks[index] = of_image[place], of_class[label, of_image[place]]
    return sorted(ranks, key=ranks.__getitem__)[:MAX_PICTURES]


def _pictures(report: "Report", boxes: Detections, captions: dict[int, str]) -> Iterator[Picture]:
    by_image, done = defaultdict(list), {}
    for index in captions:
        by_image[boxes.images[index]].append(index)
    for image, indices in by_image.items():
        record = report.dataset.records[image]
        if (whole := _open(record)) is None:
            continue
        layers = [
            (own.boxes[own.images == image], colour)
            for own, colour in (
                (report.matches.objects, LABEL_COLOUR),
                (report.matches.detections, DETECTION_COLOUR),
            )
        ]
        for index in indices:
            source = _cut(whole, boxes.boxes[index], layers)
            done[index] = Picture(source, captions[index], os.path.basename(record["file_name"]))
    return (done[index] for index in captions if index in done)


def _open(record: Record) -> Image.Image | None:
    try:
        return Image.fromarray(load_image(image_of(record)))
    except DapeError as error:  # saved predictions can be scored without the images
        logger.warning("%s The page goes without it.", error)
        return None


def _cut(image: Image.Image, box: np.ndarray, layers: list[tuple[np.ndarray, str]]) -> str:
    """The surroundings of an (x0, y0, x1, y1) box, with it in bold among each layer's boxes."""
    side = np.clip(SURROUNDINGS * max(box[2:] - box[:2]), SIDE / 4, max(image.size))
    sides = np.minimum(side, image.size)
    start = ((box[:2] + box[2:] - sides) / 2).clip(0, image.size - sides)
    scale = SIDE / side
    size = (sides * scale).round().clip(1).astype(int).tolist()
    picture = image.resize(size, box=(*start, *np.minimum(start + sides, image.size)))
    canvas = ImageDraw.Draw(picture)
    for boxes, colour in layers:
        for other in boxes:
            corners = np.sort((other.reshape(2, 2) - start) * scale, axis=0).clip(-9, SIDE + 9)
            canvas.rectangle(corners.ravel().tolist(), None, colour, 1 + 2 * (other == box).all())
    picture.save(content := io.BytesIO(), "JPEG", quality=88, subsampling=0)
    return f"data:image/jpeg;base64,{base64.b64encode(content.getbuffer()).decode()}"
