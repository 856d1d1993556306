from fractions import Fraction

import av
import cv2
import numpy as np
import pytest
from clips import picture, write_clip

from dape_d2 import DapeError
from dape_d2.data.video import Video, video_writer

KINDS = [("mp4", "libx264"), ("mkv", "libx264"), ("avi", "mjpeg"), ("mts", "libx264")]
INDEX_FIRST = {"mp4": {"options": {"movflags": "faststart"}}}


def copy(file):
    video = Video(file)
    with video_writer(target := file.with_name("copy.mp4"), video) as write:
        for frame in video:
            write(frame)
    return target


def play(file):
    """OpenCV's times, in 25ths of a second, and frames."""
    capture, ticks, frames = cv2.VideoCapture(str(file)), [], []
    while (frame := capture.read()[1]) is not None:
        ticks.append(round(capture.get(cv2.CAP_PROP_POS_MSEC) / 40, 3))
        frames.append(frame[..., ::-1])
    return ticks, frames


@pytest.mark.parametrize(("suffix", "codec"), KINDS)
def test_a_variable_rate_and_longer_sound_are_no_damage_and_times_are_kept(tmp_path, suffix, codec):
    ticks = [0, 1, 2, 10, 11, 40, 41, 42]
    file = write_clip(tmp_path / f"a.{suffix}", ticks, codec, sound=150)
    assert [25 * frame.time for frame in Video(file)] == ticks
    assert play(copy(file))[0] == ticks


def test_a_video_trimmed_without_recoding_has_the_frames_that_it_shows(tmp_path):
    whole = write_clip(tmp_path / "whole.mp4", range(10))
    with av.open(whole) as source, av.open(file := tmp_path / "a.mp4", "w") as target:
        stream = target.add_stream_from_template(source.streams.video[0])
        for packet in (packet for packet in source.demux() if packet.size):
            cut = int(Fraction(7, 25) / packet.time_base)
            packet.pts, packet.dts, packet.stream = packet.pts - cut, packet.dts - cut, stream
            target.mux(packet)
    assert cv2.VideoCapture(str(file)).get(cv2.CAP_PROP_FRAME_COUNT) == 10
    assert [frame.pixels[40, :, 0].argmax() >= 12 for frame in Video(file)] == [True] * 3
    with av.open(copy(file)) as written:
        assert written.duration == 3 * av.time_base / 25


def test_joined_recordings_run_on(tmp_path):
    file = write_clip(tmp_path / "a.ts", range(5))
    file.write_bytes(2 * file.read_bytes())
    assert play(copy(file))[0] == [*range(10)]


def test_a_copy_is_h264_for_browsers_with_every_pixel_and_true_colours(tmp_path):
    target = copy(write_clip(tmp_path / "a.mkv", [0], "ffv1", size=(61, 45)))
    with av.open(target) as file:
        codec = file.streams.video[0].cctx
        assert (codec.name, codec.pix_fmt, codec.profile) == ("h264", "yuv420p", "High")
    assert target.read_bytes().index(b"moov") < target.read_bytes().index(b"mdat")
    (frame,) = play(target)[1]
    assert frame.shape == (62, 46, 3)
    assert frame[30:50, 44].mean((0,)) == pytest.approx([255, 20, 20], abs=9)


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("mirrored", [False, True])
def test_frames_are_turned_as_a_player_turns_them(tmp_path, degrees, mirrored):
    def turn(stream):
        stream.set_display_rotation(degrees, hflip=mirrored)
        stream.cctx.sample_aspect_ratio = Fraction(4, 3)

    file = write_clip(tmp_path / "a.mov", [0], prepare=turn)
    expected = np.rot90(picture(0), degrees // 90)[:, :: -1 if mirrored else 1]
    (frame,) = Video(file)
    assert np.array_equal(frame.pixels[..., 0] > 140, expected[..., 0] > 140)
    assert np.array_equal(play(copy(file))[1][0][..., 0] > 140, expected[..., 0] > 140)
    with av.open(tmp_path / "copy.mp4") as written:
        aspect = written.streams.video[0].cctx.sample_aspect_ratio
        assert aspect == Fraction(4, 3) ** (-1 if degrees % 180 else 1)


@pytest.mark.parametrize(("suffix", "codec"), KINDS)
def test_a_cut_file_gives_its_frames_and_is_then_named(tmp_path, suffix, codec):
    file = write_clip(tmp_path / f"a.{suffix}", range(40), codec, **INDEX_FIRST.get(suffix, {}))
    file.write_bytes(file.read_bytes()[: file.stat().st_size * 2 // 3])
    frames = []
    with pytest.raises(DapeError, match=rf"a\.{suffix} (breaks off|is damaged)"):
        frames.extend(Video(file))
    assert 10 < len(frames) < 30


def test_frames_after_a_damaged_place_are_read(tmp_path):
    content = bytearray(write_clip(file := tmp_path / "a.mp4", range(40)).read_bytes())
    content[len(content) // 3 : len(content) // 2] = bytes(len(content) // 2 - len(content) // 3)
    file.write_bytes(content)
    frames = []
    with pytest.raises(DapeError, match="is damaged"):
        frames.extend(Video(file))
    assert frames[-1].time == Fraction(39, 25)


def test_sound_alone_is_no_video(tmp_path):
    with pytest.raises(DapeError, match=r"a\.mp4: cannot read the video"):
        list(Video(write_clip(tmp_path / "a.mp4", [], sound=5)))
