"""Prediction on files, folders and videos, and on the images of a data set."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ..data.dataset import Dataset, Record
from ..data.images import IMAGE_SUFFIXES, load_image, read_header
from ..data.locate import fold, list_files
from ..data.video import VIDEO_SUFFIXES, Video, video_writer
from ..errors import DapeError
from ..evaluation.predictions import Row, describe, to_rows, write_predictions
from ..files import atomic_path
from ..progress import track
from ..visualize import JPEG_QUALITY, draw_instances
from .predictor import Predictor

PREDICTIONS_FILE = "predictions.json"

logger = logging.getLogger(__name__)


def predict_dataset(predictor: Predictor, dataset: Dataset, tiles: bool = True) -> list[Row]:
    """The very detections that `predictions.json` would hold for these images."""
    for record in dataset.records:  # a missing image should not come to light an hour later
        read_header(record["file_name"])
    return [
        (index, *row)
        for index, record in enumerate(track(dataset.records, "Predicting"))
        for row in to_rows(predictor.detect(record["file_name"], tiles))
    ]


def plan_outputs(inputs: Sequence[Path], out: Path, overwrite: bool = False) -> dict[Path, Path]:
    """Each image or video among the inputs, with the file for its annotated copy."""
    if out.exists() and not out.is_dir():
        raise DapeError(f"{out} is a file, not a folder.")
    files = {file.resolve(): file for path in inputs for file in _media_in(path, out)}
    plan, taken = {}, set()
    for file in files.values():
        suffix = ".mp4" if file.suffix.lower() in VIDEO_SUFFIXES else ".jpg"
        names = (f"{file.stem}{f'-{n}' * (n > 1)}{suffix}" for n in count(1))
        plan[file] = out / next(name for name in names if fold(name) not in taken)
        taken.add(fold(plan[file].name))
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


@dataclass(frozen=True)
class Annotator:
    predictor: Predictor
    threshold: float
    tiles: bool = True

    def run(self, plan: dict[Path, Path], out: Path) -> tuple[list[Record], list[Record]]:
        """Write the plan's files and the predictions. Returns their entries, and the failures."""
        out.mkdir(parents=True, exist_ok=True)
        entries, failed = [], []
        for file, target in track(plan.items(), "Predicting"):
            annotate = self._video if target.suffix == ".mp4" else self._image
            names = {"file": str(file.absolute()), "picture": target.name}
            try:
                for entry in annotate(file, target):
                    entries.append(names | entry)
            except DapeError as error:
                logger.warning("%s", error)
                failed.append({"file": names["file"], "error": str(error)})
        classes = dict(zip(self.predictor.classes, self.predictor.class_ids))
        write_predictions(out / PREDICTIONS_FILE, classes, self.threshold, entries, failed)
        return entries, failed

    def _image(self, file: Path, target: Path) -> Iterator[Record]:
        entry, picture = self._annotate(load_image(file))
        yield entry
        try:
            with atomic_path(target) as temporary:
                picture.save(temporary, "JPEG", quality=JPEG_QUALITY)
        except OSError as error:
            raise DapeError(f"{target}: cannot write the picture: {error}.") from error

    def _video(self, file: Path, target: Path) -> Iterator[Record]:
        video: Any = Video(file)
        with video_writer(target, video.frame_rate) as write:
            for index, frame in enumerate(track(video, file.name)):
                entry, picture = self._annotate(frame)
                del entry["below_threshold"]  # only scoring needs them, and frames are many
                yield {"frame": index} | entry
                write(np.asarray(picture))

    def _annotate(self, pixels: np.ndarray) -> tuple[Record, Image.Image]:
        found = self.predictor.detect(pixels, self.tiles)
        shown = found[found.scores >= self.threshold]
        entry = describe(found, self.predictor.class_ids, self.threshold)
        return entry, draw_instances(pixels, shown, self.predictor.classes)
