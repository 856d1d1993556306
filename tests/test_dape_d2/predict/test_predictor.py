from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from blobs import COLOURS, blob_predictor, paint
from builders import SMALL_VIT, config, random_boxes, random_model
from detectron2.structures import Boxes, Instances, pairwise_iou
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from dape_d2 import DapeError
from dape_d2.data.mapper import Mapper
from dape_d2.predict import duplicates
from dape_d2.predict.predictor import Predictor
from dape_d2.predict.tiling import Tiling
from dape_d2.utils.structures import cxcywh_to_xyxy
from fewshot import load_model_config

TILING = Tiling.from_config(config())
OBJECTS = [("blue", 250, (100, 10, 150, 40)), ("red", 130, (5, 50, 45, 90))]
SMALL_TFA = [
    *("MODEL.TIMM.PRETRAINED", False, "MODEL.RPN.POST_NMS_TOPK_TEST", 20),
    *("MODEL.ROI_HEADS.SCORE_THRESH_TEST", 0.0),
]


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("tiny.yaml", []),
        ("mask_lite.yaml", SMALL_VIT),
        ("fewshot/meta-dape_tiny.yaml", []),
        ("fewshot/sparse-rcnn_tiny.yaml", []),
        ("fewshot/tfa_tiny.yaml", SMALL_TFA),
    ],
)
def test_a_saved_model_predicts_what_testing_sees(shapes, tmp_path, name, overrides):
    cfg = config(
        *overrides, "TEST.DETECTIONS_PER_IMAGE", 10, "TEST.CROSS_CLASS_NMS_THRESH", 1, name=name
    )
    record, predictor = shapes.records[0], Predictor(cfg, random_model(cfg))
    if "meta" in name:
        with torch.no_grad():
            predictor.model.after_training(cfg, supports(shapes, predictor.classes))
    with torch.no_grad():
        expected = predictor.model([Mapper.from_config(cfg, False)(record)])[0]["instances"]
    if "lite" not in name:  # a random frozen backbone is not saved
        predictor.save(tmp_path / "model")
        with pytest.raises(DapeError, match="exists"):
            predictor.save(tmp_path / "model")
        predictor = Predictor(load_model_config(tmp_path / "model", ["MODEL.DEVICE", "cpu"]))
    found = predictor.predict(record["file_name"], threshold=0)
    assert len(found) > 0
    torch.testing.assert_close(found.pred_boxes.tensor, expected.pred_boxes.tensor)
    torch.testing.assert_close(found.scores, expected.scores)
    assert found.pred_names == ["abc"[label] for label in expected.pred_classes]
    if cfg.MODEL.MASK_ON:
        assert expected.pred_masks.any()
        assert found.pred_masks.equal(expected.pred_masks)
    for shape in ((90, 1), (1, 90), (1, 1)):
        assert predictor.draw(np.zeros(shape, np.uint8)).size == shape[::-1]


def supports(shapes, names):
    chosen = shapes.select(shapes.classes[: len(names)])
    return type(shapes)(names, chosen.records)


def test_files_images_and_arrays_give_the_same_named_boxes(tmp_path):
    predictor, image = blob_predictor(), paint(OBJECTS)
    Image.fromarray(image).save(file := tmp_path / "a.png")
    for source in (image, Image.fromarray(image), file, str(file)):
        found = predictor.predict(source)
        assert found.pred_boxes.tensor.tolist() == [list(box) for *_, box in OBJECTS]
        assert found.pred_names == ["blue", "red"]
    assert found[found.scores < 0.6].pred_names == found[1].pred_names == ["red"]
    assert predictor.predict(image, threshold=0.6).pred_names == ["blue"]
    assert blob_predictor("TEST.SCORE_THRESH", 0.99).predict(image).pred_names == []
    with pytest.raises(DapeError, match="between 0 and 1"):
        predictor.predict(image, threshold=50)


@given(st.integers(1, 12_000), st.integers(1, 12_000), st.integers(64, 2000), st.randoms())
def test_a_small_object_is_whole_in_one_of_few_tiles(height, width, tile_size, random):
    whole, *tiles = replace(TILING, size=tile_size).windows(height, width)
    assert whole == (0, 0, width, height)
    assert bool(tiles) == (max(height, width) > 2.5 * tile_size)
    assert len(tiles) < 1.5 * TILING.max_count
    assert all(0 <= x0 < x1 <= width and 0 <= y0 < y1 <= height for x0, y0, x1, y1 in tiles)
    w, h = (min(side, int(TILING.overlap * tile_size) - 1) for side in (width, height))
    x, y = random.randint(0, width - w), random.randint(0, height - h)
    holders = [t for t in tiles if t[0] <= x <= t[2] - w and t[1] <= y <= t[3] - h]
    assert holders or not tiles


@pytest.mark.parametrize("seed", range(8))
def test_tiles_find_every_object_once(seed):
    rng, objects = np.random.default_rng(seed), []
    # Each colour has one size of object, one in each cell of a grid, so that none touch.
    for colour, side, cell in zip(COLOURS, (10, 60, 200), (50, 125, 250)):
        for x, y in np.ndindex(500 // cell, 500 // cell):
            x0, y0 = np.multiply((x, y), cell) + rng.integers(cell - side - 14, size=2)
            objects.append((colour, rng.integers(120, 256), (x0, y0, x0 + side, y0 + side)))
    predictor, image = blob_predictor(masks=True), paint(objects, 500, 500)
    found = predictor.predict(image)
    truth = Boxes(torch.tensor([box for *_, box in objects]))
    overlap, matched = pairwise_iou(found.pred_boxes, truth).max(1)
    assert sorted(matched.tolist()) == list(range(len(objects)))
    assert overlap.min() > 0.5
    assert found.pred_names == [objects[index][0] for index in matched]
    assert (found.scores.diff() <= 0).all()
    for mask, index in zip(found.pred_masks.numpy(), matched):
        expected = paint([objects[index]], 500, 500).any(2)
        assert (mask & expected).sum() > 0.5 * (mask | expected).sum()
    assert len(predictor.predict(image, tiles=False)) < len(objects)


def test_a_tile_within_an_object_adds_no_fragment_but_keeps_other_classes():
    def found(boxes, scores, classes):
        boxes, scores, classes = map(torch.tensor, (boxes, scores, classes))
        return Instances((400, 400), pred_boxes=Boxes(boxes), scores=scores, pred_classes=classes)

    whole = found([[50, 50, 350, 350]], [0.9], [0])
    tile = found([[120, 120, 180, 180]] * 2, [0.6, 0.5], [0, 1])
    merged = TILING.merge([whole, tile], [(0, 0, 400, 400), (100, 100, 200, 200)])
    assert merged.scores.tolist() == pytest.approx([0.9, 0.5])


def test_masks_of_a_large_image_are_made_small_and_enlarged():
    image = paint([("red", 255, (1500, 300, 2700, 900))], 1500, 3000)
    found = blob_predictor(masks=True).predict(image, tiles=False)
    (mask,), expected = found.pred_masks.numpy(), image.any(2)
    assert (mask & expected).sum() > 0.9 * (mask | expected).sum()
    assert found.pred_boxes.tensor[0].tolist() == pytest.approx([1500, 300, 2700, 900], abs=16)


def test_one_object_has_one_class_unless_the_labels_say_otherwise():
    person, helmet = (10, 10, 50, 90), (20, 10, 40, 30)
    image = paint([("red", 250, person), ("green", 200, (10, 12, 50, 90)), ("blue", 150, helmet)])
    assert blob_predictor().predict(image, threshold=0).pred_names == ["red", "blue"]
    everything = blob_predictor().detect(image)
    assert everything.pred_names == ["red", "blue", "green"]
    assert everything.scores[2] == pytest.approx(0.3 * 200 / 255)
    both = blob_predictor("TEST.COINCIDING_CLASSES", [["green", "red"]])
    assert both.predict(image).pred_names == ["red", "green", "blue"]


@given(seed=st.integers(0, 999), count=st.integers(0, 30))
def test_suppression_between_classes_equals_brute_force(seed, count):
    torch.manual_seed(seed)
    boxes, classes = Boxes(cxcywh_to_xyxy(random_boxes(count))), torch.randint(3, (count,))
    overlaps, kept = pairwise_iou(boxes, boxes), []
    for i in range(count):
        if all(overlaps[i, j] <= 0.3 or classes[i] == classes[j] for j in kept):
            kept.append(i)
    found = Instances((1, 1), pred_boxes=boxes, pred_classes=classes)
    with mock.patch.object(duplicates, "BLOCK", 7):
        result = duplicates.runners_up(found, ~torch.eye(3, dtype=torch.bool), 0.3)
    assert (~result).nonzero()[:, 0].tolist() == kept


def test_a_large_image_is_taken_at_the_scale_at_which_its_objects_are_clear():
    predictor, seen = blob_predictor("TEST.TILES.ALWAYS", False), []
    predictor.model.register_forward_hook(lambda *_: seen.append(1))
    # The same scene in more pixels. Only tiles would show the speck, which is no object.
    card, speck = ("red", 230, (300, 200, 700, 600)), ("blue", 200, (480, 380, 490, 390))
    assert predictor.predict(paint([card, speck], 800, 1000)).pred_names == ["red"]
    assert len(seen) <= 3
    wider = [("blue", 200, (x, 100, x + 10, 110)) for x in (50, 480, 900)]
    assert predictor.predict(paint(wider, 800, 1000)).pred_names == ["blue"] * 3
    # The whole image shows one object well, among many that only tiles can.
    crowd = [("blue", 230, (x, y, x + 10, y + 10)) for x in range(400, 600, 30) for y in (350, 430)]
    image = paint([("red", 230, (480, 375, 520, 415)), *crowd], 800, 1000)
    assert len(predictor.predict(image)) == 1 + len(crowd)
