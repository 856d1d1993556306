"""Prediction on files, folders and videos, and on the images of a data set."""

import hashlib
import io
import json
import logging
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from .. import __version__
from ..data.dataset import Record, hash_image
from ..data.images import load_pages
from ..data.origins import is_among
from ..data.video import DamagedVideo, Video, video_writer
from ..evaluation.predictions import PREDICTIONS_FILE, write_predictions
from ..utils.errors import DapeError, explain
from ..utils.files import atomic_path, write_bytes
from ..utils.progress import track
from ..weights.folder import backbone_hash
from .duplicates import reported
from .entries import describe, to_instances, to_rows
from .folder import is_written, open_folder
from .inputs import is_video
from .journal import Journal
from .outputs import Plan, log_skipped
from .pictures import JPEG_QUALITY, draw_instances
from .predictor import Predictor
from .saving.samples import MAX_JPEG_SIDE
from .saving.updates import update_formats

GO_ON = "What is done is saved; run the same command to go on."

logger = logging.getLogger(__name__)


class Summary(NamedTuple):
    images: int
    detections: int
    failed: list[Record]


@dataclass(frozen=True)
class Annotator:
    """`masks` says that the predictor is one `with_masks`."""

    predictor: Predictor
    threshold: float
    tiles: bool = True
    masks: bool = False

    def run(self, plan: Plan, overwrite: bool = False) -> Summary:
        """Write the plan's pictures, predictions and formats, going on from an earlier run's."""
        settings = self._settings(plan)
        with open_folder(plan, settings, overwrite) as (journal, done):
            log_skipped(plan)
            try:
                todo = [file for file in plan.pictures if file not in done]
                failed = [*self._annotate_all(todo, plan, journal)]
                skipped = [{"file": file, "reason": why} for file, why in plan.skipped.items()]
                write_predictions(
                    plan.out / PREDICTIONS_FILE,
                    settings | {"failed": failed, "skipped": skipped},
                    (line for file in plan.pictures for line in journal.lines(file)),
                )
                update_formats(plan.out, plan.formats, overwrite)
            except OSError as error:  # in writing: after a full disk, every other file would fail
                raise DapeError(f"{explain(error)} {GO_ON}") from error
            except KeyboardInterrupt:
                logger.warning("Interrupted. %s", GO_ON)
                raise
            journal.path.unlink()
        return Summary(journal.images, journal.detections, failed)

    def _settings(self, plan: Plan) -> Record:
        names = zip(self.predictor.class_ids, self.predictor.classes)
        wanted = {*self.predictor.wanted}
        return {
            "model": _hash_model(self.predictor),
            "training_images": len(self.predictor.model.training_images),
            "threshold": self.threshold,
            "tiles": self.tiles,
            "masks": self.masks,
            "pictures": plan.draws,
            "classes": [{"id": id_, "name": name} for id_, name in names if name in wanted],
        }

    def _annotate_all(self, files: list[str], plan: Plan, journal: Journal) -> Iterator[Record]:
        """Yields the failures."""
        for file in track(files, "Predicting"):
            try:
                source: Record = {
                    "file": file,
                    "picture": plan.picture(file),
                    "sha256": hash_image({"file_name": file}),
                }
                (self._video if is_video(file) else self._image)(source, plan, journal)
            except DapeError as error:
                logger.warning("%s", error)
                yield {"file": file, "error": str(error)}

    def _image(self, source: Record, plan: Plan, journal: Journal) -> None:
        saved = journal.lines(source["file"])
        for page, pixels in load_pages(source["file"]):
            name, is_saved = plan.picture(source["file"], page), next(saved, None)
            if is_saved and (not name or is_written(plan.out / name)):
                continue
            found = self.predictor.detect(pixels, self.tiles)
            strong = reported(found, self.threshold)
            shown = found[strong]
            if not is_saved:
                place = source if page is None else source | {"picture": name, "page": page}
                image = {"file_name": source["file"], "page": page}
                if is_among(self.predictor.model.training_images, image, pixels):
                    place = place | {"training_image": True}
                # Average precision needs the weak detections too.
                weak = {"below_threshold": to_rows(found[~strong])}
                journal.add(place | describe(shown, self.predictor.class_ids) | weak)
            if name:
                _save(draw_instances(pixels, shown, self.predictor.classes), plan.out / name)

    def _video(self, source: Record, plan: Plan, journal: Journal) -> None:
        """The copy is drawn from the entries and encoded whole, so a break leaves no mark."""
        file, classes, damage = source["file"], self.predictor.classes, None
        video: Any = Video(file)
        saved = journal.entries(file)
        with ExitStack() as stack:
            if plan.draws:
                copy = stack.enter_context(atomic_path(plan.out.absolute() / source["picture"]))
                write = stack.enter_context(video_writer(copy, video))
            try:
                for index, frame in enumerate(track(video, Path(file).name)):
                    if (entry := next(saved, None)) is None:
                        found = self.predictor.detect(frame.pixels, self.tiles)
                        shown = found[reported(found, self.threshold)]
                        place = source | {"frame": index, "time": round(float(frame.time), 6)}
                        journal.add(entry := place | describe(shown, self.predictor.class_ids))
                    if plan.draws:
                        shown = to_instances(entry, classes)
                        picture = draw_instances(frame.pixels, shown, classes)
                        write(frame._replace(pixels=np.asarray(picture)))
            except DamagedVideo as error:
                # Before the copy appears, which would otherwise mark the video as done.
                journal.add({"file": file, "error": str(damage := error)})
        if damage:
            raise damage


def _hash_model(predictor: Predictor) -> str:
    """Of all in a model that decides its detections, wherever it is kept or run."""
    cfg = predictor.cfg.clone()
    cfg.defrost()
    cfg.MODEL.FOLDER = cfg.MODEL.DEVICE = ""
    frozen = hasattr(predictor.model, "backbone") and backbone_hash(predictor.model)
    digest = hashlib.sha256(json.dumps([__version__, frozen, cfg], sort_keys=True).encode())
    for tensor in predictor.model.state_dict().values():
        digest.update(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy())
    return digest.hexdigest()


def _save(picture: Image.Image, path: Path) -> None:
    if max(picture.size) > MAX_JPEG_SIDE:
        raise DapeError(f"{path}: a JPEG cannot have a side of over {MAX_JPEG_SIDE} pixels.")
    # Pillow's own writing takes a short write, as on a full disk, for a whole one.
    picture.save(content := io.BytesIO(), "JPEG", quality=JPEG_QUALITY)
    write_bytes(path, content.getvalue())
