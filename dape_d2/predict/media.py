"""Prediction on files, folders and videos, and on the images of a data set."""

import hashlib
import io
import json
import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from .. import __version__
from ..data.dataset import Record, hash_image
from ..data.images import load_pages
from ..data.origins import is_among
from ..data.video import DamagedVideo, Frame, Video, video_writer
from ..evaluation.predictions import PREDICTIONS_FILE, write_predictions
from ..utils.errors import DapeError, explain
from ..utils.files import atomic_path, write_bytes
from ..utils.progress import track
from ..weights.folder import backbone_hash
from .duplicates import reported
from .entries import describe, to_instances, to_rows
from .folder import gather, is_written, open_folder
from .inputs import is_video
from .journal import Journal
from .outputs import Plan, log_skipped
from .pictures import JPEG_QUALITY, draw_instances
from .predictor import Predictor
from .saving.samples import MAX_JPEG_SIDE
from .saving.updates import update_formats

GO_ON = "What is done is saved; run the same command to go on."
type Share = Callable[["Annotator", Plan, set[str]], list[Plan]]

logger = logging.getLogger(__name__)


class Summary(NamedTuple):
    images: int
    detections: int
    failed: list[Record]


class _Page(NamedTuple):
    """An image to search, or else why the rest of its file cannot be read.

    Attributes:
        place: what its entry begins with.
        is_saved: whether the journal has that entry, so that only the picture is missing.
    """

    place: Record
    pixels: np.ndarray | None = None
    is_saved: bool = False
    error: DapeError | None = None


@dataclass(frozen=True)
class Annotator:
    predictor: Predictor
    threshold: float
    tiles: bool = True

    def run(self, plan: Plan, overwrite: bool = False, share: Share | None = None) -> Summary:
        """Write the plan's pictures, predictions and formats, going on from an earlier run's.

        Args:
            share: has other processes carry out the plan, but for the inputs that are done, and
                returns their plans.
        """
        settings = self.settings(plan)
        with open_folder(plan, settings, overwrite) as (journal, done):
            log_skipped(plan)
            try:
                if share:
                    done |= gather(share(self, plan, done), journal, plan.out)
                todo = [file for file in plan.pictures if file not in done]
                failed = []
                for file, error in self._annotate_all(todo, plan, journal):
                    logger.warning("%s", error)
                    failed.append({"file": file, "error": str(error)})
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

    def settings(self, plan: Plan) -> Record:
        """All that decides the results, besides the inputs."""
        names = zip(self.predictor.class_ids, self.predictor.classes)
        wanted = {*self.predictor.wanted}
        return {
            "model": hash_model(self.predictor),
            "training_images": len(self.predictor.model.training_images),
            "threshold": self.threshold,
            "tiles": self.tiles,
            "masks": self.predictor.adds_masks,
            "pictures": plan.draws,
            "classes": [{"id": id_, "name": name} for id_, name in names if name in wanted],
        }

    def _annotate_all(
        self, files: list[str], plan: Plan, journal: Journal
    ) -> Iterator[tuple[str, DapeError]]:
        """Yields the failures."""
        for are_videos, group in groupby(track(files, "Predicting"), is_video):
            if not are_videos:
                yield from self._images(group, plan, journal)
                continue
            for file in group:
                try:
                    self._video(_source(file, plan), plan, journal)
                except DapeError as error:
                    yield file, error

    def _images(
        self, files: Iterable[str], plan: Plan, journal: Journal
    ) -> Iterator[tuple[str, DapeError]]:
        pages, broken = (page for file in files for page in self._pages(file, plan, journal)), None
        results = self.predictor.map(partial(self._page, plan.out), pages, attrgetter("pixels"))
        for file, entry, picture in results:
            if file == broken:
                continue
            if entry:
                journal.add(entry)
            if isinstance(picture, DapeError):
                yield (broken := file), picture
            elif picture:
                write_bytes(*picture)

    def _pages(self, file: str, plan: Plan, journal: Journal) -> Iterator[_Page]:
        """Those that need work."""
        saved, marks = journal.lines(file), self.predictor.model.training_images
        try:
            source = _source(file, plan)
            for page, pixels in load_pages(file):
                name, is_saved = plan.picture(file, page), next(saved, None) is not None
                if is_saved and (not name or is_written(plan.out / name)):
                    continue
                place = source if page is None else source | {"picture": name, "page": page}
                if is_among(marks, {"file_name": file, "page": page}, pixels):
                    place = place | {"training_image": True}
                yield _Page(place, pixels, is_saved)
        except DapeError as error:
            yield _Page({"file": file}, error=error)

    def _page(
        self, out: Path, page: _Page
    ) -> tuple[str, Record | None, tuple[Path, bytes] | DapeError | None]:
        """Its file, any new entry, and its picture or an error. It writes nothing."""
        file, entry = page.place["file"], None
        if page.pixels is None:
            return file, None, page.error
        try:
            found = self.predictor.detect(page.pixels, self.tiles)
            shown = found[strong := reported(found, self.threshold)]
            if not page.is_saved:
                # Average precision needs the weak detections too.
                weak = {"below_threshold": to_rows(found[~strong])}
                entry = page.place | describe(shown, self.predictor.class_ids) | weak
            if not (name := page.place["picture"]):
                return file, entry, None
            picture = draw_instances(page.pixels, shown, self.predictor.classes)
            return file, entry, (out / name, _encode(picture, out / name))
        except DapeError as error:
            return file, entry, error

    def _video(self, source: Record, plan: Plan, journal: Journal) -> None:
        """The copy is drawn from the entries and encoded whole, so a break leaves no mark."""
        file, damage = source["file"], None
        video: Any = Video(file)
        saved = journal.entries(file)
        frames = (
            (source | {"frame": index}, frame, next(saved, None))
            for index, frame in enumerate(track(video, Path(file).name))
        )
        with ExitStack() as stack:
            if plan.draws:
                copy = stack.enter_context(atomic_path(plan.out.absolute() / source["picture"]))
                write = stack.enter_context(video_writer(copy, video))
            try:
                for entry, frame in self.predictor.map(
                    lambda own: self._frame(*own, plan.draws), frames, lambda own: own[1].pixels
                ):
                    if entry:
                        journal.add(entry)
                    if plan.draws:
                        write(frame)
            except DamagedVideo as error:
                # Before the copy appears, which would otherwise mark the video as done.
                journal.add({"file": file, "error": str(damage := error)})
        if damage:
            raise damage

    def _frame(
        self, place: Record, frame: Frame, saved: Record | None, draws: bool
    ) -> tuple[Record | None, Frame]:
        """Its entry unless one is `saved`, and the frame with that drawn on it."""
        entry, classes = saved, self.predictor.classes
        if entry is None:
            found = self.predictor.detect(frame.pixels, self.tiles)
            shown = describe(found[reported(found, self.threshold)], self.predictor.class_ids)
            entry = place | {"time": round(float(frame.time), 6)} | shown
        if draws:
            picture = draw_instances(frame.pixels, to_instances(entry, classes), classes)
            frame = frame._replace(pixels=np.asarray(picture))
        return None if saved else entry, frame


def _source(file: str, plan: Plan) -> Record:
    return {"file": file, "picture": plan.picture(file), "sha256": hash_image({"file_name": file})}


def hash_model(predictor: Predictor) -> str:
    """Of all in a model that decides its detections, wherever it is kept or run."""
    cfg = predictor.cfg.clone()
    cfg.defrost()
    cfg.MODEL.FOLDER = cfg.MODEL.DEVICE = ""
    frozen = hasattr(predictor.model, "backbone") and backbone_hash(predictor.model)
    digest = hashlib.sha256(json.dumps([__version__, frozen, cfg], sort_keys=True).encode())
    for tensor in predictor.model.state_dict().values():
        digest.update(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy())
    return digest.hexdigest()


def _encode(picture: Image.Image, path: Path) -> bytes:
    if max(picture.size) > MAX_JPEG_SIDE:
        raise DapeError(f"{path}: a JPEG cannot have a side of over {MAX_JPEG_SIDE} pixels.")
    # Pillow's own writing takes a short write, as on a full disk, for a whole one.
    picture.save(content := io.BytesIO(), "JPEG", quality=JPEG_QUALITY)
    return content.getvalue()
