from pathlib import Path

import numpy as np
import torch
from detectron2.structures import Boxes, Instances

from dape_d2.evaluation import Detections
from dape_d2.predict.pictures import draw_detections, draw_instances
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
