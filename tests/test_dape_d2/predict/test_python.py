"""The Python interface: chosen classes, kinds of input, and results."""

import io
import itertools
import pickle

import numpy as np
import pytest
import torch
from blobs import blob_predictor, paint
from clips import write_clip
from detectron2.structures import Instances
from PIL import Image
from torchvision.transforms.functional import pil_to_tensor, to_tensor

from dape_d2 import DapeError
from dape_d2.data.images import load_image
from dape_d2.predict.entries import to_rows
from dape_d2.predict.pictures import colour
from dape_d2.predict.predictor import Predictor

# Red and green claim the same object.
SCENE = paint(
    [
        ("red", 250, (10, 10, 50, 90)),
        ("green", 200, (10, 12, 50, 90)),
        ("blue", 150, (90, 9, 120, 30)),
    ]
)


def test_chosen_classes_keep_their_detections_and_gain_none():
    predictor = blob_predictor()
    predictor.__class__ = type("Subclass", (Predictor,), {})
    chosen = predictor.only(["blue, green"])
    assert type(chosen) is type(predictor)
    assert (chosen.wanted, predictor.wanted) == (("green", "blue"), ("red", "green", "blue"))
    assert chosen.predict(SCENE, threshold=0).pred_classes.tolist() == [2]
    assert to_rows(chosen.detect(SCENE)) == to_rows(predictor.detect(SCENE))[1:]
    assert len(chosen.predict(paint([]))) == 0


def test_a_name_is_split_at_commas_only_if_it_is_no_class():
    predictor = blob_predictor()
    predictor.classes = ("nut", "bolt", "nut,bolt")
    assert predictor.only(["nut,bolt"]).wanted == ("nut,bolt",)
    assert predictor.only("bolt,nut").wanted == ("nut", "bolt")
    for names, cause in ((["nut,cog"], "no class 'cog'"), ([], "No class"), ([0], "no class '0'")):
        with pytest.raises(DapeError, match=f"{cause}.*'nut', 'bolt', 'nut,bolt'"):
            predictor.only(names)


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_tensors_give_the_pixels_that_torchvision_made_them_from(channels):
    values = np.random.default_rng(0).integers(256, size=(20, 30, channels), dtype=np.uint8)
    image = Image.fromarray(values.squeeze())
    floats = to_tensor(image)
    for tensor in (pil_to_tensor(image), floats.half(), floats.requires_grad_()):
        assert np.array_equal(load_image(tensor), load_image(image))


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (torch.full((3, 9, 9), 255.0), "between 0 and 1"),
        (torch.full((3, 9, 9), -0.5), "between 0 and 1"),
        (torch.full((3, 9, 9), torch.nan), "between 0 and 1"),
        (torch.zeros(9, 9, 3), r"\(C, H, W\).*\(9, 9, 3\)"),
        (torch.zeros(3, 9, 9, dtype=torch.long), "int64"),
        (torch.zeros(3, 0, 9), r"\(3, 0, 9\)"),
        (None, "not NoneType"),
        ({"image": SCENE}, "not dict"),
        ([[SCENE]], "not list"),
        (["a.mp4"], "pass it alone"),
        ("missing.mp4", "cannot read the video"),
    ],
)
def test_what_is_no_clear_image_is_refused(source, cause):
    with pytest.raises(DapeError, match=cause):
        blob_predictor().predict(source)


def test_several_images_give_what_each_gives_alone():
    predictor, images = blob_predictor(), [SCENE, paint([]), SCENE[::-1].copy()]
    expected = [to_rows(predictor.predict(image, 0.6)) for image in images]
    for batch in (images, tuple(images), np.stack(images), torch.stack([*map(to_tensor, images)])):
        found = predictor.predict(batch, 0.6)
        assert type(found) is list and [*map(to_rows, found)] == expected
    assert predictor.predict([]) == []
    Image.fromarray(SCENE).save(file := io.BytesIO(), "PNG")
    assert to_rows(predictor.predict(file, 0.6)) == expected[0]


def test_generators_and_videos_are_read_lazily(tmp_path):
    predictor, counter = blob_predictor(), itertools.count()
    assert len(next(predictor.predict(SCENE for _ in counter))) == 2
    assert next(counter) == 1
    frames = predictor.predict(write_clip(tmp_path / "a.MKV", range(3), "ffv1"))
    assert iter(frames) is frames
    assert [found.pred_boxes.tensor[0, 0] for found in frames] == [5, 6, 7]


def test_a_result_passes_for_a_models_output_and_stays_small():
    image = np.random.default_rng(0).integers(40, size=(1500, 2000, 3), dtype=np.uint8)
    image[:500, :500, 0] = 255
    content = pickle.dumps(blob_predictor().predict(image, tiles=False))
    assert len(content) < image.nbytes / 50
    found = pickle.loads(content)
    assert isinstance(found, Instances)
    assert found["instances"].pred_names == ["red"]
    assert not hasattr(found["instances"], "pred_masks")


def test_a_notebook_shows_the_detections_that_a_result_holds():
    image = paint(
        [("red", 250, (160, 160, 480, 480)), ("blue", 150, (800, 320, 1120, 640))], 800, 1280
    )
    found = blob_predictor(masks=True).predict(image, tiles=False)

    def shown(result):
        picture = Image.open(io.BytesIO(result._repr_jpeg_()))
        assert picture.size == (640, 400)
        return np.array([picture.getpixel(xy) for xy in ((160, 160), (480, 240))])

    plain = np.array([(250, 0, 0), (0, 0, 150)])
    tinted = plain + (np.array([colour(0), colour(2)]) - plain) * 110 / 255
    assert shown(found) == pytest.approx(tinted, abs=5)
    assert shown(found[1].to("cpu")) == pytest.approx(np.array([plain[0], tinted[1]]), abs=5)
    assert shown(found[:0]) == pytest.approx(plain, abs=5)
