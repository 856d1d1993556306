from pathlib import Path

import numpy as np
import pytest
import torch
from detectron2.structures import Boxes, Instances, pairwise_iou

from dape_d2.evaluation import Detections
from dape_d2.predict.labels import LEGEND_GROUND
from dape_d2.predict.layout import Layout
from dape_d2.predict.pictures import colour, draw_detections, draw_instances
from dape_d2.utils import fonts


def test_a_box_shows_only_its_best_class(shapes, tmp_path):
    def picture(classes, scores):
        boxes = np.tile([20.0, 20, 90, 90], (len(classes), 1))
        detections = Detections(np.zeros(len(classes)), np.array(classes), np.array(scores), boxes)
        draw_detections(shapes, detections, [0], tmp_path, min_score=0.3)
        return (tmp_path / "0000.jpg").read_bytes()

    assert picture([1, 4, 2], [0.4, 0.9, 0.5]) == picture([4], [0.9]) != picture([4], [0.1])


def test_a_mask_tints_its_own_pixels_and_a_near_twin_box_is_not_drawn():
    masks = torch.zeros(2, 100, 100, dtype=torch.bool)
    masks[0, 40:60, 30:50] = masks[1, 65:80, 30:50] = True
    instances = Instances(
        (100, 100),
        pred_boxes=Boxes(torch.tensor([[20, 30, 90, 90], [21, 29, 90, 91]])),
        scores=torch.tensor([0.9, 0.8]),
        pred_classes=torch.tensor([0, 1]),
        pred_masks=masks,
    )
    image = np.zeros((100, 100, 3), np.uint8)
    picture = np.asarray(draw_instances(image, instances, ["$é\n", "b"]))
    assert np.array_equal(picture[35:85, 25:85].any(2), masks[0, 35:85, 25:85])
    assert np.array_equal(picture, draw_instances(image, instances[:1], ["$é\n", "b"]))
    assert not image.any()


def test_a_name_that_the_default_font_lacks_takes_another_font_or_its_number(monkeypatch):
    def picture(name):
        boxes, scores = Boxes(torch.tensor([[5, 30, 90, 90]])), torch.tensor([0.9])
        found = Instances((99, 99), pred_boxes=boxes, scores=scores, pred_classes=torch.tensor([0]))
        return draw_instances(np.zeros((99, 99, 3), np.uint8), found, [name]).tobytes()

    other = str(Path(fonts.DEFAULT_FONT).with_name("STIXGeneral.ttf"))
    monkeypatch.setattr(fonts, "_installed", lambda: [__file__, other])
    assert fonts.font_for("の") == other
    assert picture("猫") == picture("class 1") != picture("の")


def drawn(boxes, labels, classes, size):
    """On black, with scores that fall."""
    found = Instances(
        size,
        pred_boxes=Boxes(torch.tensor(boxes)),
        scores=torch.linspace(0.9, 0.5, len(boxes)),
        pred_classes=torch.tensor(labels),
    )
    return np.asarray(draw_instances(np.zeros((*size, 3), np.uint8), found, classes))


@pytest.mark.parametrize("seed", range(6))
def test_labels_touch_their_box_and_cover_no_box_or_label(seed):
    rng, cell, size = np.random.default_rng(seed), 1 + seed, (901, 703)
    corners = rng.integers(0, (860, 660), (200, 2))
    boxes = np.hstack([corners, corners + rng.integers(0, 40, (200, 2))]).tolist()
    layout, tags = Layout(size, boxes, cell), []
    for x0, y0, x1, y1 in boxes:
        width, height = rng.integers(10, (70, 16)).tolist()
        if place := layout.beside((x0, y0, x1, y1), (width, height)):
            x, y = place
            tags.append((x, y, x + width, y + height))
            assert max(x - x1, x0 - x - width, y - y1, y0 - y - height) <= 2 * cell
            assert 0 <= x <= size[0] - width and 0 <= y <= size[1] - height
    assert 100 < len(tags) < 200
    tags, objects = (
        Boxes(torch.tensor(tags)),
        Boxes(torch.tensor(boxes) + torch.tensor([0, 0, 1, 1])),
    )
    assert not pairwise_iou(tags, objects).any()
    assert not pairwise_iou(tags, tags).triu(1).any()


def test_a_crowd_stays_visible_and_gets_a_legend_in_free_space():
    boxes = [(x, y, x + 18, y + 18) for x in range(0, 400, 20) for y in range(0, 200, 20)]
    picture = drawn(boxes, [0, 0, 0, 1] * 50, ["cell", "platelet"], (300, 400))
    assert picture.shape == (300, 400, 3)
    assert not any(picture[y0 + 2 : y1 - 1, x0 + 2 : x1 - 1].any() for x0, y0, x1, y1 in boxes)
    rows, columns = (picture == LEGEND_GROUND).all(2)[230:].nonzero()
    legend = picture[230 + rows.min() :, : columns.max() + 1]
    first, second = ((legend == colour(label)).all(2).nonzero()[0] for label in (0, 1))
    assert first.max() < second.min()


def test_a_box_that_fills_the_picture_has_its_label_inside_and_needs_no_legend():
    picture = drawn([(0, 0, 200, 200)], [0], ["dog"], (200, 200))
    assert (picture[3:12, 3:40] == colour(0)).all(2).any()
    assert not (picture == LEGEND_GROUND).all(2).any()


@pytest.mark.parametrize("size", [(1, 1), (40, 300), (300, 40), (300, 300)])
def test_a_legend_of_many_long_names_stays_small(size):
    boxes = [(i, i, i + 1, i + 1) for i in range(50)]
    picture = drawn(boxes, range(50), ["long " * 30] * 50, size)
    assert (picture == LEGEND_GROUND).all(2).mean() <= 0.16
