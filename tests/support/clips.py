"""Short videos of a red square that moves to the right."""

from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from blobs import paint
from PIL import Image

X264 = {"crf": "15", "g": "10", "threads": "1"}


def picture(index, height=100, width=160):
    """On faint noise, so that every frame takes up some of its file."""
    noise = np.random.default_rng(index).integers(40, size=(height, width, 3), dtype=np.uint8)
    return np.maximum(noise, paint([("red", 255, (5 + index, 20, 45 + index, 60))], height, width))


def write_clip(path, ticks, codec="libx264", size=(100, 160), sound=0, prepare=None, **options):
    """A frame at each of `ticks`, and sound for `sound` ticks. There are 25 in a second."""
    with av.open(str(path), "w", **options) as file:
        stream = file.add_stream(codec, 25, X264 if codec == "libx264" else {})
        stream.cctx.height, stream.cctx.width = size
        stream.cctx.pix_fmt = {"ffv1": "bgr0", "mjpeg": "yuvj420p"}.get(codec, "yuv420p")
        audio = file.add_stream("mp2", 48000, layout="mono") if sound else None
        if prepare:
            prepare(stream)
        for index, tick in enumerate(ticks):
            frame = av.VideoFrame.from_ndarray(picture(index, *size))
            frame.pts, frame.time_base = tick, Fraction(1, 25)
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
        if sound:
            frame = av.AudioFrame.from_ndarray(np.zeros((1, 1920 * sound), np.int16), "s16", "mono")
            frame.sample_rate, frame.pts = 48000, 0
            file.mux(audio.encode(frame) + audio.encode())
    return Path(path)


def write_mixed_inputs():
    """In the folder "in": a photo, a broken one, two pages, a video and a cut video."""
    Path("in").mkdir()
    first, second = (Image.fromarray(picture(index)) for index in range(2))
    first.save("in/a.png")
    Path("in/b.jpg").write_text("no picture")
    first.save("in/c.tif", append_images=[second], save_all=True)
    write_clip("in/d.mp4", [0, 1, 5])
    cut = write_clip("in/e.avi", range(4), "mjpeg")
    cut.write_bytes(cut.read_bytes()[:-3000])
