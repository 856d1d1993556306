"""Pictures of detections."""

import colorsys
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from detectron2.utils.visualizer import Visualizer

from .data.dataset import Dataset
from .data.mapper import read_image
from .evaluation import Detections

# Small images are enlarged to this long side, so that labels stay legible.
MIN_PICTURE_SIDE = 480


def plain_text(text: str) -> str:
    """Matplotlib would read text between dollar signs as a formula."""
    return text.replace("$", r"\$")


def _colour(label: int) -> tuple[float, float, float]:
    # Steps of the golden ratio keep any number of hues apart.
    return colorsys.hsv_to_rgb(label * 0.618 % 1, 0.8, 1.0)


def draw_detections(
    dataset: Dataset, detections: Detections, images: Iterable[int], folder: Path, min_score: float
) -> None:
    """Write one JPEG with named boxes for each index into `dataset.records`."""
    folder.mkdir(parents=True, exist_ok=True)
    for index in images:
        record = dataset.records[index]
        image = read_image(record)
        shown = np.flatnonzero((detections.images == index) & (detections.scores >= min_score))
        # One box can score for several classes; a weaker label must not cover the best one.
        shown = shown[np.argsort(-detections.scores[shown])]
        shown = shown[np.unique(detections.boxes[shown], axis=0, return_index=True)[1]]
        classes, scores = detections.classes[shown], detections.scores[shown]
        scale = max(1.0, MIN_PICTURE_SIDE / max(image.shape))
        picture = Visualizer(image, scale=scale).overlay_instances(
            boxes=detections.boxes[shown],
            labels=[
                plain_text(f"{dataset.classes[label]} {score:.0%}")
                for label, score in zip(classes, scores)
            ],
            assigned_colors=[_colour(label) for label in classes],
        )
        picture.save(str(folder / f"{Path(record['file_name']).stem}.jpg"))
