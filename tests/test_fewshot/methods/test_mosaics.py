import numpy as np
import pytest
from builders import SMALL_MAPS, config
from PIL import Image
from scipy.ndimage import find_objects, label

from dape_d2.data.dataset import Dataset, make_annotation, xyxy
from dape_d2.data.mapper import Mapper, read_image
from dape_d2.predict.tiling import Tiling
from dape_d2.utils.files import cache_root
from fewshot.methods.class_maps.bank import bank_records
from fewshot.methods.class_maps.mosaics import make_mosaics, with_mosaics


@pytest.fixture
def dataset(tmp_path):
    """One white bar on black."""
    pixels = np.zeros((900, 900, 3), np.uint8)
    pixels[10:70, 500:520] = 255
    Image.fromarray(pixels).save(file := tmp_path / "large.png")
    record = {"file_name": str(file), "image_id": 1, "height": 900, "width": 900}
    return Dataset(("a",), [record | {"annotations": [make_annotation([500, 10, 520, 70], 0)]}])


def lite(*overrides):
    few = ("ADAPT.MOSAIC_MEGAPIXELS", 0.1)
    return config(*SMALL_MAPS, *few, *overrides, name="fewshot/class-maps_lite.yaml")


@pytest.mark.parametrize(("tile", "zoom"), [(900, 0.5), (300, 1.5)])
def test_boxes_frame_their_pixels_at_the_scale_of_prediction(dataset, tmp_path, tile, zoom):
    boxes = []
    for mosaic in make_mosaics(
        dataset,
        8,
        (450, 340),
        tmp_path,
        Tiling.from_config(lite("TEST.TILE_SIZE", tile)),
        turned_share=1,
    ):
        bright = read_image(mosaic)[..., 0] > 100
        spots = [(x.start, y.start, x.stop, y.stop) for y, x in find_objects(label(bright)[0])]
        own = np.array([xyxy(annotation) for annotation in mosaic["annotations"]])
        assert mosaic["sources"] == [1] * len(spots)
        assert np.abs(own[:, None] - spots).max(-1).min(0).max() <= 1.5
        boxes += [*own]
    sides = np.array(boxes)[:, 2:] - np.array(boxes)[:, :2]
    assert {*sides.argmax(1)} == {0, 1}
    assert np.median(sides.max(1)) == pytest.approx(60 * zoom, rel=0.25)


@pytest.mark.parametrize(("tile", "generated"), [(0, False), (100, True)])
def test_supports_come_from_mosaics_only_for_tiled_images(dataset, tmp_path, tile, generated):
    supports = bank_records(with_mosaics(dataset, lite("TEST.TILE_SIZE", tile), tmp_path), {0: 64})
    assert {"pixels" in record for record in supports} == {generated}
    assert {record["image_id"] for record in supports} == {1}


def test_mosaics_leave_nothing_in_the_users_cache(dataset, tmp_path):
    records = with_mosaics(dataset, lite(), tmp_path).records
    Mapper.from_config(lite(), is_train=True).fill_cache(records)
    assert len([*cache_root().rglob("*.safetensors")]) == 1
    assert len([*tmp_path.glob("*.safetensors")]) == len(records) - 1 > 0


@pytest.mark.parametrize("shape", [(900, 900), (60, 16000)])
def test_no_class_is_lost_with_a_tiled_image_however_large_its_objects(tmp_path, shape):
    Image.new("RGB", shape[::-1]).save(file := tmp_path / "large.png")
    shares = np.geomspace(0.02, 1, 30)
    boxes = [make_annotation([0, 0, s * shape[1], s * shape[0]], i) for i, s in enumerate(shares)]
    record = dict(zip(("height", "width"), shape), file_name=str(file), image_id=1)
    dataset = Dataset(tuple(map(str, range(30))), [record | {"annotations": boxes}])
    assert all(with_mosaics(dataset, lite("TEST.TILE_SIZE", 100), tmp_path).counts().values())
