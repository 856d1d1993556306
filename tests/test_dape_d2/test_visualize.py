import numpy as np

from dape_d2.evaluation import Detections
from dape_d2.visualize import draw_detections


def test_a_box_shows_only_its_best_class(shapes, tmp_path):
    def picture(classes, scores):
        boxes = np.tile([20.0, 20, 90, 90], (len(classes), 1))
        detections = Detections(np.zeros(len(classes)), np.array(classes), np.array(scores), boxes)
        draw_detections(shapes, detections, [0], tmp_path, min_score=0.3)
        return (tmp_path / "0000.jpg").read_bytes()

    assert picture([1, 4, 2], [0.4, 0.9, 0.5]) == picture([4], [0.9]) != picture([4], [0.1])
