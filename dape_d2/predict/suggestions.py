"""Which unlabelled images are most worth labelling next."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import cv2
import numpy as np
from scipy.special import expit

from ..data.dataset import Record
from ..data.images import load_pages
from ..data.origins import is_among
from ..data.video import Video
from ..utils.errors import DapeError, explain
from ..utils.progress import track
from .duplicates import reported
from .entries import describe
from .inputs import is_video
from .predictor import Predictor

SECONDS_BETWEEN_FRAMES = 1
# A detection at the threshold is an object half of the time. Its odds grow e-fold over this score.
ODDS_SCALE = 0.06
# Thumbnails of this side that differ this little, as a share of their contrast, are of one view.
THUMBNAIL_SIDE, SAME_VIEW = 16, 0.4

logger = logging.getLogger(__name__)


class Candidate(NamedTuple):
    """
    Attributes:
        entry: as in `predictions.json`.
        objects: (K,) how many of each class it is expected to hold.
        thumbnail: centred, flat and of length 1, unless the image is blank.
    """

    entry: Record
    objects: np.ndarray
    thumbnail: np.ndarray


def survey(predictor: Predictor, files: Iterable[str]) -> Iterator[Candidate]:
    """Every page, and a video's frames at intervals, unless the model learned from them."""
    images = _new_images(predictor, files)
    return predictor.map(lambda own: _candidate(predictor, *own), images, lambda own: own[1])


def _new_images(predictor: Predictor, files: Iterable[str]) -> Iterator[tuple[Record, np.ndarray]]:
    marks = predictor.model.training_images
    for file in track([*files], "Predicting"):
        try:
            for place, pixels in _images(file):
                if not is_among(marks, {"file_name": file, **place}, pixels):
                    yield {"file": file, **place}, pixels
        except (DapeError, OSError) as error:
            logger.warning("%s It is left out.", explain(error))


def choose(candidates: Sequence[Candidate], known: np.ndarray, count: int) -> list[Record]:
    """Greedily, the entries that add most to the sum over classes of log(1 + labelled objects).

    So full images and rare classes come first. An image counts for less the more it looks like one
    that is already chosen.

    Args:
        known: (K,) how many objects of each class the model has learned from.
    """
    objects, thumbnails = (np.stack(column) for column in [*zip(*candidates)][1:])
    novelty, chosen = np.ones(len(candidates)), list[int]()
    for _ in range(min(count, len(candidates))):
        gains = novelty * np.log1p(objects / (1 + known)).sum(1)
        gains[chosen] = -1
        chosen.append(best := int(gains.argmax()))
        known = known + objects[best]
        distances = np.linalg.norm(thumbnails - thumbnails[best], axis=1)
        novelty = np.minimum(novelty, -np.expm1(-((distances / SAME_VIEW) ** 2)))
    return [candidates[index].entry for index in chosen]


def _images(file: str) -> Iterator[tuple[Record, np.ndarray]]:
    if not is_video(file):
        for page, pixels in load_pages(file):
            yield {} if page is None else {"page": page}, pixels
        return
    due = 0.0
    for index, frame in enumerate(Video(file)):
        if frame.time >= due:
            due = float(frame.time) + SECONDS_BETWEEN_FRAMES
            yield {"frame": index}, frame.pixels


def _candidate(predictor: Predictor, place: Record, pixels: np.ndarray) -> Candidate:
    found, threshold = predictor.detect(pixels), predictor.threshold()
    entry = place | describe(found[reported(found, threshold)], predictor.class_ids)
    found = found[~found.runner_up]
    chances = expit((found.scores.numpy() - threshold) / ODDS_SCALE)
    objects = np.bincount(found.pred_classes.numpy(), chances, len(predictor.classes))
    small = cv2.resize(pixels, (THUMBNAIL_SIDE,) * 2, interpolation=cv2.INTER_AREA)
    centred = (small - small.mean((0, 1), np.float32)).ravel()
    return Candidate(entry, objects, centred / max(np.linalg.norm(centred), 1))
