"""The detectors that users would otherwise train, with random weights. We depend on neither."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np
from PIL import Image

from dape_d2.analysis.bench.workload import Job
from dape_d2.data.images import load_image
from dape_d2.data.video import Video, video_writer
from dape_d2.predict.pictures import JPEG_QUALITY

from .own_data import ClassMaps, OwnData

# From (H, W, 3) RGB pixels to a copy with the detections drawn on it.
type Annotate = Callable[[np.ndarray], np.ndarray]


class _Peer(ABC):
    """Files are read and written as ours are. Detection and drawing are the peer's own."""

    @abstractmethod
    def load(self, workload: OwnData) -> Annotate: ...

    def predict(self, workload: OwnData, _: str) -> Job:
        annotate, out = self.load(workload), workload.scratch()

        def job() -> None:
            for file in workload.photos:
                picture = Image.fromarray(annotate(load_image(file)))
                picture.save(out / file.name, quality=JPEG_QUALITY)

        return job

    def video(self, workload: OwnData, _: str) -> Job:
        annotate, out = self.load(workload), workload.scratch() / "clip.mp4"

        def job() -> None:
            video = Video(workload.clip)
            with video_writer(out, video) as write:
                for frame in video:
                    write(frame._replace(pixels=annotate(frame.pixels)))

        return job


class RfDetrNano(_Peer):
    def load(self, workload: OwnData) -> Annotate:
        import rfdetr
        import supervision

        size = {"resolution": workload.side} if workload.side else {}
        model = rfdetr.RFDETRNano(pretrain_weights=None, device=workload.device, **size)
        model = model.inference()  # its optimised form
        draw = supervision.BoxAnnotator().annotate
        return lambda pixels: draw(pixels.copy(), model.predict(pixels))


class Yolo26Nano(_Peer):
    def load(self, workload: OwnData) -> Annotate:
        os.environ["YOLO_OFFLINE"] = "true"  # or it reports its use
        import ultralytics

        model, size = ultralytics.YOLO("yolo26n.yaml"), workload.side or 640
        options = {"imgsz": size, "device": workload.device, "verbose": False}
        return lambda pixels: model(pixels[..., ::-1], **options)[0].plot()[..., ::-1]


SYSTEMS = {"rfdetr": RfDetrNano, "ultralytics": Yolo26Nano, "class-maps": ClassMaps}
