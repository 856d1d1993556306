import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps

from dape_d2 import DapeError
from dape_d2.data import images
from dape_d2.data.images import load_image, read_header

RGB = np.random.default_rng(0).integers(256, size=(6, 10, 3), dtype=np.uint8)
GREY = np.arange(0, 240, 4, dtype=np.uint8).reshape(6, 10)


@pytest.mark.parametrize("suffix", ["JPG", "png", "tif", "webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied_once(tmp_path, suffix, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    Image.fromarray(RGB).save(file := tmp_path / f"a.{suffix}", exif=exif)
    expected = np.asarray(ImageOps.exif_transpose(Image.open(file)))
    assert expected.shape[:2] == read_header(file)[:2] == ((10, 6) if orientation > 4 else (6, 10))
    assert np.array_equal(load_image(file), expected)
    assert np.array_equal(load_image(Image.open(file)), expected)


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [("L", "png"), ("LA", "png"), ("P", "gif"), ("RGBA", "png"), ("CMYK", "tif"), ("CMYK", "jpg")],
)
def test_every_mode_becomes_rgb(tmp_path, mode, suffix):
    Image.fromarray(GREY).convert(mode).save(file := tmp_path / f"a.{suffix}", quality=100)
    assert np.abs(load_image(file) - np.dstack([GREY] * 3).astype(int)).max() <= 2


@pytest.mark.parametrize("bits", [8, 12, 16])
@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_deep_images_keep_their_shades(tmp_path, bits, suffix):
    cv2.imwrite(file := str(tmp_path / f"a.{suffix}"), GREY.astype(np.uint16) << bits - 8)
    assert np.array_equal(load_image(file)[..., 1], GREY)


def test_floats_are_stretched_and_transparency_is_white():
    assert load_image(Image.fromarray(np.float32([[-1, 0, 4]])))[0, :, 0].tolist() == [0, 51, 255]
    assert load_image(np.uint8([[[9, 8, 7, 0], [9, 8, 7, 255]]])).tolist() == [
        [[255, 255, 255], [9, 8, 7]]
    ]


@pytest.mark.parametrize("array", [RGB / 255, RGB.transpose(2, 0, 1), RGB[:0], RGB[None]])
def test_other_arrays_are_refused(array):
    with pytest.raises(DapeError, match="must be uint8"):
        load_image(array)


@pytest.mark.parametrize("length", [0, 20, 100])
def test_a_broken_file_is_named(tmp_path, length):
    Image.fromarray(RGB).save(file := tmp_path / "a.png")
    file.write_bytes(file.read_bytes()[:length])
    with pytest.raises(DapeError, match=r"a\.png: cannot read"):
        load_image(file)


@pytest.mark.parametrize("side", [13_000, 60_000])
def test_too_many_pixels_are_refused_from_the_header(tmp_path, side, recwarn):
    assert side**2 > images.MAX_PIXELS
    (file := tmp_path / "a.pgm").write_text(f"P5 {side} {side} 255 ")
    with pytest.raises(DapeError, match="160 megapixels"):
        load_image(file)
    assert not recwarn
