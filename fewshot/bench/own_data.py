"""`dape bench --data`: what users do with their images, from the file read to the file written."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import cycle, islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from PIL import Image

from dape_d2.analysis.bench.workload import Job
from dape_d2.data.formats import read_data
from dape_d2.data.images import load_image
from dape_d2.data.video import Frame, video_writer
from dape_d2.predict.media import Annotator
from dape_d2.predict.outputs import plan_outputs
from dape_d2.predict.saving.samples import encode

from ..own_data.adaptation import adapt
from ..own_data.model import Model, load

TASKS = ("adapt", "predict", "video", "exported")
SHOTS, PHOTOS, FRAME_RATE = 10, 20, Fraction(25)


@dataclass(frozen=True, kw_only=True)
class OwnData:
    """
    Attributes:
        folder: holds the model, the `photos`, and a `clip` of them.
        side: if set, the photos are squares of it, and every system sees them at that size.
    """

    data: Path
    images: Path | None
    side: int | None
    device: str
    folder: Path = Path()

    def precisions(self, task: str) -> list[str]:
        return ["default"]

    @property
    def photos(self) -> list[Path]:
        return sorted((self.folder / "photos").iterdir())

    @property
    def clip(self) -> Path:
        return self.folder / "clip.mp4"

    def adapt(self, out: Path) -> None:
        sizes = [f"INPUT.{key}_SIZE_TEST" for key in ("MIN", "MAX") if self.side]
        overrides = [word for key in sizes for word in (key, str(self.side))]
        adapt(self.data, SHOTS, images=self.images, overrides=overrides, out=out)

    def scratch(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.folder))

    @contextmanager
    def prepared(self) -> Iterator["OwnData"]:
        records = read_data(self.data, self.images, purpose="train").records
        with tempfile.TemporaryDirectory() as folder:
            own, frames = replace(self, folder=Path(folder)), list[np.ndarray]()
            own.adapt(own.folder / "model")
            (own.folder / "photos").mkdir()
            for index, record in enumerate(islice(cycle(records), PHOTOS)):
                photo = Image.fromarray(load_image(record["file_name"]))
                photo = photo.resize((self.side, self.side)) if self.side else photo
                suffix, content = encode(np.asarray(photo), lossy=True)
                (own.folder / f"photos/{index:02}{suffix}").write_bytes(content)
                frames.append(np.asarray(photo.resize(frames[0].shape[1::-1]) if frames else photo))
            _write_clip(own.clip, frames)
            yield own


def _write_clip(path: Path, frames: Sequence[np.ndarray]) -> None:
    like: Any = SimpleNamespace(path=path, rate=FRAME_RATE, time_base=1 / FRAME_RATE)
    with video_writer(path, like) as write:
        for index, pixels in enumerate(frames):
            write(Frame(pixels, index / FRAME_RATE, 1 / FRAME_RATE, Fraction(1)))


class ClassMaps:
    """The tasks, through the code that the commands run."""

    def adapt(self, workload: OwnData, _: str) -> Job:
        def job() -> None:
            os.environ["DAPE_CACHE"] = str(workload.scratch())
            workload.adapt(workload.scratch() / "model")

        return job

    def predict(self, workload: OwnData, _: str) -> Job:
        return _annotate(workload, workload.photos)

    def video(self, workload: OwnData, _: str) -> Job:
        return _annotate(workload, [workload.clip])

    def exported(self, workload: OwnData, _: str) -> Job:
        import onnxruntime

        _model(workload).export(file := workload.scratch() / "model.onnx", int8=True)
        options: Any = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        session = onnxruntime.InferenceSession(file, options)
        return lambda: [session.run(None, {"image": load_image(x)}) for x in workload.photos]


def _model(workload: OwnData) -> Model:
    return load(workload.folder / "model")


def _annotate(workload: OwnData, inputs: Sequence[Path]) -> Job:
    annotator = Annotator(model := _model(workload), model.threshold())
    return lambda: annotator.run(plan_outputs(inputs, workload.scratch()))
