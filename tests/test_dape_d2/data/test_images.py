import struct

import cv2
import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageOps, PngImagePlugin

from dape_d2 import DapeError
from dape_d2.data import images
from dape_d2.data.images import check_decodes, load_image, load_pages, read_header

RGB = np.random.default_rng(0).integers(256, size=(6, 10, 3), dtype=np.uint8)
GREY = np.arange(0, 240, 4, dtype=np.uint8).reshape(6, 10)
# Smooth, and large enough for lossy codecs and for outliers to be rare.
SCENE = cv2.resize(RGB, (320, 240), interpolation=cv2.INTER_CUBIC)


def near(pixels, expected, tolerance=3):
    return pixels.shape == expected.shape and cv2.absdiff(pixels, expected).mean() < tolerance


@pytest.mark.parametrize("suffix", ["JPG", "png", "tif", "webp", "avif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied_once(tmp_path, suffix, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    Image.fromarray(RGB).save(file := tmp_path / f"a.{suffix}", exif=exif)
    expected = np.asarray(ImageOps.exif_transpose(Image.open(file)))
    assert expected.shape[:2] == read_header(file)[:2] == ((10, 6) if orientation > 4 else (6, 10))
    assert np.array_equal(load_image(file), expected)
    assert np.array_equal(load_image(image := Image.open(file)), expected)
    assert np.array_equal(load_image(image), expected)  # now that it is decoded


@pytest.mark.parametrize("exif", [b"Exif\0\0no TIFF header", b"Exif\0\0II*\0"])
def test_damaged_exif_is_passed_over(tmp_path, exif):
    Image.fromarray(SCENE).save(file := tmp_path / "a.jpg", exif=exif)
    assert near(load_image(file), SCENE)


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


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp", "avif"])
@pytest.mark.parametrize("orientation", [3, 5, 6, 8])
def test_orientation_in_xmp_alone_turns_nothing_as_in_opencv(tmp_path, suffix, orientation):
    xmp = f'<x:xmpmeta><rdf:Description tiff:Orientation="{orientation}"/></x:xmpmeta>'
    (text := PngImagePlugin.PngInfo()).add_itxt("XML:com.adobe.xmp", xmp)
    (exif := Image.Exif())[271] = "A camera"
    options = {"tiffinfo": {700: xmp.encode()}} if suffix == "tif" else {"exif": exif}
    file = tmp_path / f"a.{suffix}"
    Image.fromarray(SCENE).save(file, xmp=xmp.encode(), pnginfo=text, **options)
    assert Image.open(file).getexif()[274] == orientation
    assert near(load_image(file), cv2.imread(file, cv2.IMREAD_COLOR_RGB))
    assert read_header(file)[:2] == SCENE.shape[:2]


@pytest.mark.parametrize("name", ["a.HEIC", "a.jpg"])
def test_heic_is_read_upright_whatever_its_name(tmp_path, name):
    (exif := Image.Exif())[274] = 6
    heif = pillow_heif.from_bytes("RGB", SCENE.shape[1::-1], SCENE.tobytes())
    heif.save(file := tmp_path / name, exif=exif.tobytes(), quality=90)
    assert near(load_image(file), np.rot90(SCENE, -1).copy())
    assert read_header(file)[:2] == (320, 240)
    file.write_bytes(file.read_bytes()[:-1000])
    with pytest.raises(DapeError, match=f"{name}: cannot read"):
        check_decodes(file)


@pytest.mark.parametrize("bits", [10, 12, 16])
@pytest.mark.parametrize("suffix", ["png", "tif", "ppm", "jp2"])
def test_deep_colour_keeps_its_shades(tmp_path, bits, suffix):
    file, lossless = tmp_path / f"a.{suffix}", [cv2.IMWRITE_JPEG2000_COMPRESSION_X1000, 1000]
    cv2.imwrite(file, SCENE[..., ::-1].astype(np.uint16) << bits - 8, lossless * (suffix == "jp2"))
    assert np.array_equal(load_image(file), SCENE)


def test_deep_colour_is_not_scaled_by_its_alpha(tmp_path):
    alpha = np.full(SCENE.shape[:2], 65535, np.uint16)
    alpha[:9] = 0
    cv2.imwrite(file := tmp_path / "a.png", np.dstack([SCENE[..., ::-1] * np.uint16(4), alpha]))
    assert np.array_equal(load_image(file), np.where(alpha[..., None], SCENE, 255))


@pytest.mark.parametrize("planes", [1, 3])
def test_a_deep_tiff_is_upright_with_its_colours_in_one_plane_or_three(tmp_path, planes):
    values = RGB.astype("<u2") << 4
    data = (values if planes == 1 else values.transpose(2, 0, 1)).tobytes()
    size, lists = len(data) // planes, 8 + len(data)
    strips = (
        [(273, 1, 8), (279, 1, size)] if planes == 1 else [(273, 3, lists), (279, 3, lists + 12)]
    )
    tags = {256: 10, 257: 6, 259: 1, 262: 2, 274: 6, 277: 3, 278: 6, 284: min(planes, 2)}
    fields = sorted([*strips, (258, 3, lists + 24), *((tag, 1, n) for tag, n in tags.items())])
    (file := tmp_path / "a.tif").write_bytes(
        struct.pack("<2sHI", b"II", 42, lists + 36)
        + data
        + struct.pack("<9IH", 8, 8 + size, 8 + 2 * size, *[size] * 3, *[16] * 3, len(fields))
        + b"".join(struct.pack("<HHII", tag, 4, count, n) for tag, count, n in fields)
        + bytes(4)
    )
    assert np.array_equal(load_image(file), np.rot90(RGB, -1))


@pytest.mark.parametrize(
    ("dtype", "scale", "offset", "outlier", "where"),
    [
        ("uint16", 4, 0, 65535, np.s_[7, 9]),
        ("uint16", 4, 0, 4000, np.s_[6:8, 100:102]),
        ("uint16", 16, 0, 65535, np.s_[:90]),
        ("uint16", 4, 0, 16383, np.s_[:, 5]),
        ("int32", 16, 0, -9999, np.s_[:, :99]),
        ("float32", 0.1, 280, 900, np.s_[::50, ::50]),
        ("float32", 0.1, 280, 0, np.s_[:30]),
        ("float32", 20, 0, -9999, np.s_[:200]),
        ("float32", 0.01, -1, -3.4e38, np.s_[:30]),
        ("float32", 0.1, 280, np.nan, np.s_[:30]),
    ],
)
def test_hot_pixels_and_no_data_leave_the_rest_as_it_is(
    tmp_path, dtype, scale, offset, outlier, where
):
    grey = SCENE[..., 0].copy()
    grey[-20:-10, -30:], grey[-10:, -30:] = 0, 255
    values = (grey * float(scale) + offset).astype(dtype)
    values[where], grey[where] = outlier, 255 * (outlier > 0)
    Image.fromarray(values).save(file := tmp_path / "a.tif")
    assert np.array_equal(load_image(file)[..., 0], grey)


@pytest.mark.parametrize("where", [np.s_[50:55, 50:55], np.s_[::40]])
def test_small_objects_and_thin_lines_on_a_dark_ground_are_no_outliers(where):
    grey = SCENE[..., 0] // 32
    grey[where] = np.linspace(130, 250, grey[where].shape[1])
    assert np.array_equal(load_image(grey * np.uint16(16))[..., 0], grey)


JPEG_KINDS = [{}, {"progressive": True}, {"restart_marker_rows": 1}]


@pytest.mark.parametrize("options", JPEG_KINDS)
@pytest.mark.parametrize("missing", [1, 2])
def test_a_jpeg_needs_no_end_marker(tmp_path, options, missing):
    Image.fromarray(SCENE).save(file := tmp_path / "a.jpg", **options)
    whole = np.asarray(Image.open(file))
    file.write_bytes(file.read_bytes()[:-missing])
    check_decodes(file)
    assert np.array_equal(load_image(file), whole)


def test_a_jpeg_may_lack_its_last_corner(tmp_path):
    Image.fromarray(SCENE).save(file := tmp_path / "a.jpg")
    whole = np.asarray(Image.open(file))
    file.write_bytes(file.read_bytes()[:-9])
    assert np.array_equal(load_image(file)[:220], whole[:220])


@pytest.mark.parametrize("options", JPEG_KINDS)
def test_a_jpeg_that_lacks_more_is_refused_even_if_cut_at_a_marker(tmp_path, options):
    Image.fromarray(SCENE).save(file := tmp_path / "a.jpg", **options)
    content = file.read_bytes()
    markers = [content.rfind(b"\xff" + kind) for kind in (b"\xc4", b"\xd3", b"\xda")]
    for end in [*range(700, len(content) - 200, 997), *(end for end in markers if end > 0)]:
        file.write_bytes(content[:end])
        with pytest.raises(DapeError, match=r"a\.jpg: cannot read"):
            check_decodes(file)


@pytest.mark.parametrize("suffix", ["tif", "gif", "png", "webp"])
def test_every_page_or_frame_is_read(tmp_path, suffix):
    first, *others = (Image.new("RGB", (9, 7), (shade,) * 3) for shade in (10, 120, 250))
    first.save(file := tmp_path / f"a.{suffix}", append_images=others, save_all=True, lossless=True)
    assert [(n, pixels[0, 0, 0]) for n, pixels in load_pages(file)] == [(0, 10), (1, 120), (2, 250)]


def test_deep_pages_are_read_and_previews_are_no_pages(tmp_path):
    cv2.imwritemulti(file := tmp_path / "a.tif", [x * np.uint16(16) for x in (RGB, SCENE)])
    assert np.array_equal([*load_pages(file)][1][1], SCENE[..., ::-1])
    small = Image.fromarray(RGB)
    small.encoderinfo = {"tiffinfo": {254: 1}}
    for name in ("b.tif", "b.mpo"):
        Image.fromarray(SCENE).save(tmp_path / name, append_images=[small], save_all=True)
        assert Image.open(tmp_path / name).n_frames == 2
        assert [page for page, _ in load_pages(tmp_path / name)] == [None]
