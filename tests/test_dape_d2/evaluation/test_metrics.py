import numpy as np
import pytest
import torch
from builders import write_voc
from detectron2.evaluation.pascal_voc_evaluation import voc_eval
from detectron2.structures import Boxes, Instances

from dape_d2.data.dataset import Dataset, make_annotation
from dape_d2.data.formats.voc import read_voc
from dape_d2.evaluation import Detections, coco_average_precision, voc07_average_precision
from dape_d2.evaluation.evaluator import BoxEvaluator

CLASSES = ("cat", "dog", "cow")
METRICS = [voc07_average_precision, coco_average_precision]


def noisy_detections(dataset, rng):
    """Jittered, repeated and sometimes mislabelled copies of the objects, with tied scores."""
    rows = [
        [
            image,
            a["category_id"] if rng.random() < 0.8 else rng.integers(len(dataset.classes)),
            rng.integers(1, 60) / 60,
            *(np.array(a["bbox"]) + rng.normal(0, 2, 4)),
        ]
        for image, record in enumerate(dataset.records)
        for a in record["annotations"]
        for _ in range(rng.integers(4))
    ]
    rows = np.array(rows)
    return Detections(rows[:, 0].astype(int), rows[:, 1].astype(int), rows[:, 2], rows[:, 3:])


@pytest.mark.parametrize("seed", range(5))
def test_voc_metric_equals_detectron2s(seed, tmp_path):
    rng = np.random.default_rng(seed)
    images = {
        f"{index:03}": [
            (
                rng.choice(CLASSES),
                int(rng.random() < 0.2),
                *corner,
                *(corner + rng.integers(12, 30, 2)),
            )
            for corner in rng.integers(1, 20, (rng.integers(6), 2))
        ]
        for index in range(30)
    }
    write_voc(tmp_path, "test", images)
    dataset = read_voc(tmp_path, "test", CLASSES)
    detections = noisy_detections(dataset, rng)
    ours = voc07_average_precision(dataset, detections)

    paths = [str(tmp_path / p) for p in ("{}.txt", "Annotations/{}.xml", "ImageSets/Main/test.txt")]
    for label, name in enumerate(CLASSES):
        lines = [
            f"{image:03} {score:.3f} {x0 + 1:.1f} {y0 + 1:.1f} {x1:.1f} {y1:.1f}\n"
            for image, predicted, score, (x0, y0, x1, y1) in zip(*detections)
            if predicted == label
        ]
        (tmp_path / f"{name}.txt").write_text("".join(lines))
        expected = [100 * voc_eval(*paths, name, t / 100, True)[2] for t in range(50, 100, 5)]
        assert expected[0] > 0
        assert ours[label, 0] == pytest.approx(expected, abs=1e-9)


def evaluate(metric, boxes, classes):
    annotations = [make_annotation([0, 0, 100, 100], 0), make_annotation([200, 0, 300, 100], 1)]
    record = {"file_name": "x.jpg", "image_id": "x", "height": 100, "width": 300}
    evaluator = BoxEvaluator(Dataset(CLASSES, [record | {"annotations": annotations}]), metric)
    instances = Instances(
        (100, 300),
        pred_boxes=Boxes(torch.tensor(boxes).view(-1, 4)),
        pred_classes=torch.tensor(classes).long(),
        scores=torch.ones(len(classes)),
    )
    evaluator.process([record], [{"instances": instances}])
    return evaluator.evaluate()["bbox"]


@pytest.mark.parametrize("metric", METRICS)
def test_worked_case_leaves_out_the_class_without_objects(metric):
    # The dog's IoU of 0.72 passes five of the ten thresholds.
    scores = evaluate(metric, [[0, 0, 100, 100], [200, 0, 272, 100], [0, 0, 9, 9]], [0, 1, 2])
    per_class = {"AP-cat": 100, "AP50-cat": 100, "AP-dog": 50, "AP50-dog": 100}
    per_class |= {"APl": 75} if metric is coco_average_precision else {}
    assert scores == pytest.approx({"AP": 75, "AP50": 100, "AP75": 50} | per_class)


@pytest.mark.parametrize("metric", METRICS)
def test_no_detections_score_zero(metric):
    assert set(evaluate(metric, [], []).values()) == {0}
