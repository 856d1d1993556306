"""Prediction on files, folders and videos, and on the images of a data set."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from detectron2.structures import Instances
from PIL import Image

from ..data.dataset import Dataset, Record
from ..data.images import load_image, read_header
from ..data.masks import encode
from ..data.video import Video, video_writer
from ..evaluation.predictions import PREDICTIONS_FILE, Row, write_predictions
from ..utils.errors import DapeError
from ..utils.files import atomic_path
from ..utils.progress import track
from .fields import patches_of
from .pictures import JPEG_QUALITY, draw_instances
from .predictor import Predictor

logger = logging.getLogger(__name__)


def predict_dataset(predictor: Predictor, dataset: Dataset, tiles: bool = True) -> list[Row]:
    """The very detections that `predictions.json` would hold for these images."""
    for record in dataset.records:  # a missing image should not come to light an hour later
        read_header(record["file_name"])
    return [
        (index, *row)
        for index, record in enumerate(track(dataset.records, "Predicting"))
        for row in _to_rows(predictor.detect(record["file_name"], tiles))
    ]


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
        entry = _describe(found, self.predictor.class_ids, self.threshold)
        return entry, draw_instances(pixels, shown, self.predictor.classes)


def _to_rows(found: Instances) -> list[list[Any]]:
    """[name, score, x, y, width, height] of each detection, rounded as the file has them."""
    columns = (found.pred_names, found.scores.tolist(), found.pred_boxes.tensor.tolist())
    return [
        [name, round(score, 8), *(round(value, 2) for value in (x0, y0, x1 - x0, y1 - y0))]
        for name, score, (x0, y0, x1, y1) in zip(*columns)
    ]


def _describe(found: Instances, class_ids: Sequence[int | str], threshold: float) -> Record:
    """An image's entry. Average precision needs the weak detections too, so they are kept apart."""
    strong = found.scores >= threshold
    shown, (height, width) = found[strong], found.image_size
    detections = [
        {"category_id": class_ids[label], "name": name, "score": score, "bbox": box}
        for label, (name, score, *box) in zip(shown.pred_classes.tolist(), _to_rows(shown))
    ]
    for detection, patch in zip(detections, patches_of(shown)):
        code = encode(patch.mask(found.image_size))
        detection["segmentation"] = code | {"counts": code["counts"].decode()}
    weak = _to_rows(found[~strong])
    return {"width": width, "height": height, "detections": detections, "below_threshold": weak}
