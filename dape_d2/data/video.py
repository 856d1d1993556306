"""Reading and writing video frames, as RGB arrays with their times. PyAV loads on first use."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..utils.errors import DapeError
from .images import MAX_PIXELS, too_large

VIDEO_SUFFIXES = {
    ".264", ".3g2", ".3gp", ".asf", ".avi", ".dv", ".flv", ".h264", ".h265", ".hevc", ".m2t",
    ".m2ts", ".m2v", ".m4v", ".mjpeg", ".mjpg", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts",
    ".mxf", ".ogv", ".qt", ".ts", ".vob", ".webm", ".wmv", ".y4m",
}  # fmt: skip
# For files that state none.
DEFAULT_FRAME_RATE = Fraction(25)
# How far a stated length may exceed what is read, besides twice the longest time between frames.
SLACK_SECONDS = 0.2
# What FFmpeg states when it writes to a pipe.
UNKNOWN_AVI_LENGTH = 2**30
# Without B-frames, each frame keeps its duration. x264's macroblock tree gives other bytes from
# run to run on some processors.
H264 = {"preset": "veryfast", "crf": "21", "x264-params": "bframes=0:mbtree=0"}


class DamagedVideo(DapeError):
    """Some of its frames could be read, but not all."""


class Frame(NamedTuple):
    """
    Attributes:
        pixels: (H, W, 3) uint8, upright.
        time: seconds from the first frame.
        duration: seconds.
        aspect: a pixel's width over its height.
    """

    pixels: np.ndarray
    time: Fraction
    duration: Fraction
    aspect: Fraction


class Video:
    """Its frames can be read once. Damage is reported after the last frame that can be read."""

    def __init__(self, path: str | Path) -> None:
        import av

        self.path = Path(path)
        try:
            # An absolute path, which FFmpeg cannot take for a URL.
            self._file: Any = av.open(str(self.path.absolute()))
        except av.FFmpegError as error:
            raise DapeError(f"{path}: cannot read the video: {error.strerror}.") from error
        stream: Any = self._file.streams.best("video")
        if not stream or not stream.cctx or stream.disposition & av.stream.Disposition.attached_pic:
            raise DapeError(f"{path}: cannot read the video: it has no pictures of a known kind.")
        if stream.cctx.width * stream.cctx.height > MAX_PIXELS:
            raise too_large(path)
        self._stream = stream
        self.rate = Fraction(stream.guessed_rate or DEFAULT_FRAME_RATE)
        self.time_base = Fraction(stream.time_base)
        self._seconds_stated = (self._file.duration or 0) / av.time_base
        self._damaged = False
        self._seconds_read = 0.0  # of any stream: sound may outlast the pictures

    def __len__(self) -> int:
        """A guess."""
        return self._stream.frames or int(self._seconds_stated * self.rate)

    def __iter__(self) -> Iterator[Frame]:
        aspect = Fraction(self._stream.sample_aspect_ratio or 1)
        count, origin = 0, None
        time = duration = longest = shift = Fraction(0)
        with self._file:
            for count, frame in enumerate(self._decode(), start=1):
                last, time = time, time + duration
                if frame.best_effort_timestamp is not None:
                    stamp = frame.best_effort_timestamp * self.time_base
                    # Joined recordings start anew. Damage only puts a frame a little out of order.
                    if origin is None or stamp <= origin or stamp + shift < last - 1:
                        origin, shift = stamp, time - stamp
                    time = max(stamp + shift, last + self.time_base) if count > 1 else time
                duration = max(frame.duration * self.time_base or 1 / self.rate, self.time_base)
                longest = max(longest, time - last)
                pixels, on_its_side = _upright(frame)
                yield Frame(pixels, time, duration, 1 / aspect if on_its_side else aspect)
            if not count:
                raise DapeError(f"{self.path}: cannot read the video: no frame can be decoded.")
            if self._is_cut(SLACK_SECONDS + 2 * longest):
                raise DamagedVideo(f"{self.path} breaks off after {count} frames.")
            if self._damaged:
                raise DamagedVideo(f"{self.path} is damaged: some frames are missing or spoilt.")

    def _decode(self) -> Iterator[Any]:
        import av

        started = False
        for packet in self._packets():
            try:
                frames = self._stream.cctx.decode(packet)
            except av.FFmpegError:
                # A recording may begin with frames that depend on what was cut away.
                self._damaged |= started
                continue
            for frame in frames:
                started = True
                self._damaged |= frame.is_corrupt or bool(frame.decode_error_flags)
                yield frame

    def _packets(self) -> Iterator[Any]:
        """Those of the pictures, and then None, which empties the decoder."""
        import av

        incomplete = False
        try:
            for packet in self._file.demux():
                if packet.pts is not None:
                    end = float((packet.pts + (packet.duration or 0)) * packet.time_base)
                    self._seconds_read = max(self._seconds_read, end)
                if packet.stream_index == self._stream.index and packet.size:
                    incomplete = packet.is_corrupt
                    yield packet
        except av.FFmpegError:
            incomplete = True
        self._damaged |= incomplete
        yield None

    def _is_cut(self, slack: float) -> bool:
        """Whether the file promises more. A count of frames is no promise: edits leave some out."""
        match self._file.format.name.split(",")[0]:
            case "mov":
                size = self.path.stat().st_size
                return any(entry.pos + entry.size > size for entry in self._stream.index_entries)
            case "avi" if self._stream.frames != UNKNOWN_AVI_LENGTH:
                return self._stream.frames * self.time_base > self._seconds_read + slack
            case "matroska" | "flv":
                return self._seconds_stated > self._seconds_read + slack
        return False


def _upright(frame: Any) -> tuple[np.ndarray, bool]:
    """The pixels as a player shows them, and whether rows have become columns."""
    pixels, on_its_side = frame.to_ndarray(format="rgb24"), False
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is not None:
        # It shows (x, y) at (a x + c y, b x + d y).
        a, b, _, c, d = np.frombuffer(matrix, np.int32)[:5].tolist()
        if on_its_side := abs(b) > abs(a):
            pixels, a, d = pixels.swapaxes(0, 1), c, b
        pixels = pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]
    return np.ascontiguousarray(pixels), on_its_side


@contextmanager
def video_writer(path: Path, like: Video) -> Iterator[Callable[[Frame], None]]:
    """Yield a function that adds a frame to an MP4 file that browsers play."""
    import av
    from av.video.reformatter import ColorPrimaries, ColorRange, Colorspace, ColorTrc

    with av.open(str(path.absolute()), "w", "mp4", options={"movflags": "+faststart"}) as file:
        stream = file.add_stream("libx264", like.rate, H264)
        codec = stream.cctx
        codec.pix_fmt, codec.color_range = "yuv420p", ColorRange.MPEG
        codec.colorspace = Colorspace.ITU709
        codec.color_primaries, codec.color_trc = ColorPrimaries.BT709, ColorTrc.BT709
        stream.time_base = codec.time_base = like.time_base

        def write(frame: Frame) -> None:
            # Browsers need even sides, so an odd one gains a pixel.
            height, width = frame.pixels.shape[:2]
            pixels = np.pad(frame.pixels, ((0, height % 2), (0, width % 2), (0, 0)), "edge")
            if not codec.is_open:
                codec.height, codec.width = pixels.shape[:2]
                codec.sample_aspect_ratio = frame.aspect
            picture = av.VideoFrame.from_ndarray(pixels).reformat(
                *(codec.width, codec.height, "yuv420p"),
                dst_colorspace=Colorspace.ITU709,
                dst_color_range=ColorRange.MPEG,
            )
            picture.time_base = like.time_base
            picture.pts = int(frame.time / like.time_base)
            picture.duration = int(frame.duration / like.time_base)
            try:
                packets = stream.encode(picture)
            except av.FFmpegError as error:
                message = f"cannot encode a copy of {width}x{height} pixels: {error.strerror}"
                raise DapeError(f"{like.path}: {message}.") from error
            file.mux(packets)

        yield write
        if codec.is_open:
            file.mux(stream.encode())
