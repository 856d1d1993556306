"""Reading and writing video frames, as RGB arrays."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import cv2
import numpy as np

from ..utils.errors import DapeError

VIDEO_SUFFIXES = {".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".webm", ".wmv"}
# For files that state none.
DEFAULT_FRAME_RATE = 25.0


class Video:
    """Its frames can be read once. Its length is the file's own claim, which may be a guess."""

    def __init__(self, path: Path) -> None:
        self.path = path
        # An absolute path, which FFmpeg cannot take for a URL.
        self._capture = cv2.VideoCapture(str(path.absolute()), cv2.CAP_FFMPEG)
        rate = self._capture.get(cv2.CAP_PROP_FPS)
        self.frame_rate = rate if 0 < rate <= 1000 else DEFAULT_FRAME_RATE
        self._length = max(0, int(self._capture.get(cv2.CAP_PROP_FRAME_COUNT)))

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[np.ndarray]:
        count = 0
        try:
            while (frame := self._capture.read()[1]) is not None:
                count += 1
                yield cv2.cvtColor(frame, cv2.COLOR_BGR2RGB)
        finally:
            self._capture.release()
        if not count:
            raise DapeError(f"{self.path}: cannot read the video.")
        if count < 0.9 * len(self) - 1:
            raise DapeError(f"{self.path} breaks off after {count} of {len(self)} frames.")


@contextmanager
def video_writer(path: Path, frame_rate: float) -> Iterator[Callable[[np.ndarray], None]]:
    """Yield a function that adds a frame to an MPEG-4 file, which the first one creates."""
    writer = cv2.VideoWriter()

    def write(frame: np.ndarray) -> None:
        codec, size = cv2.VideoWriter.fourcc(*"mp4v"), frame.shape[1::-1]
        if not (writer.isOpened() or writer.open(str(path.absolute()), codec, frame_rate, size)):
            raise DapeError(f"{path}: cannot write a video of {size[0]}x{size[1]} pixels there.")
        writer.write(cv2.cvtColor(frame, cv2.COLOR_RGB2BGR))

    try:
        yield write
    finally:
        writer.release()
