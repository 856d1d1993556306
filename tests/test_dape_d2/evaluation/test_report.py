import base64
import io
from collections import Counter
from html.parser import HTMLParser

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from dape_d2.data.dataset import Dataset, make_annotation
from dape_d2.data.memory import read_examples
from dape_d2.evaluation.matching import THRESHOLDS, match
from dape_d2.evaluation.report import Report
from dape_d2.evaluation.scoring import to_detections

CLASSES = ("a", "b", "c")


def random_case(seed):
    """Objects on a grid, and detections that are right, confused, repeated or astray."""
    rng, records, rows = np.random.default_rng(seed), [], []
    for image, id_ in enumerate(rng.permutation(4).tolist()):
        boxes = [[30 * i, 0, 30 * i + 20, 20] for i in range(rng.integers(not image, 6))]
        objects = [make_annotation(box, int(rng.integers(3))) for box in boxes]
        size = {"height": 99, "width": 200}
        records.append({"image_id": id_, "file_name": "x", "annotations": objects, **size})
        for x in 30 * rng.integers(6, size=rng.integers(12)):
            box = [x + rng.uniform(0, 9), 0, 20, 20]
            rows.append((image, CLASSES[rng.integers(3)], rng.random(), *box))
    return Dataset(CLASSES, records), rows


def count_right(dataset, rows):
    """Boxes of one size on a line overlap by half if they are less than a third apart."""
    found = {
        (image, name, box["bbox"][0])
        for image, name, _, x, *_ in rows
        for box in dataset.records[image]["annotations"]
        if CLASSES[box["category_id"]] == name and abs(box["bbox"][0] - x) <= 20 / 3
    }
    return Counter(name for _, name, _ in found)


def report_of(dataset, rows, threshold=0.5, **more):
    shown = [row for row in rows if row[2] >= threshold]
    return Report(dataset=dataset, rows=rows, shown=shown, threshold=threshold, **more)


@given(st.integers(0, 10**6))
def test_counts_match_brute_force_and_curves_give_coco_s_ap50(seed):
    dataset, rows = random_case(seed)
    report = report_of(dataset, rows)
    right, objects = count_right(dataset, report.shown), dataset.counts()
    shown, curves = Counter(row[1] for row in report.shown), report.curves()
    for name in (name for name in CLASSES if objects[name]):
        own = report.scores["per_class"][name]
        assert own["recall"] == pytest.approx(100 * right[name] / objects[name])
        assert own["F1"] == pytest.approx(200 * right[name] / (objects[name] + shown[name]))
        assert 100 * curves[name].mean() == pytest.approx(own["AP50"])
    for name in CLASSES:
        cells = report.confusion.items()
        assert sum(n for (truth, _), n in cells if truth == name) == objects[name]
        assert sum(n for (_, guess), n in cells if guess == name) == shown[name]
    curve = match(dataset, to_detections(dataset, rows)).f1_curve()
    assert 100 * curve[[*THRESHOLDS].index(0.5)] == pytest.approx(report.scores["F1"])


def test_a_detection_on_a_crowd_is_neither_right_nor_wrong():
    boxes = [make_annotation([0, 0, 90, 90], 0, iscrowd=1), make_annotation([100, 0, 120, 20], 0)]
    record = {"image_id": 1, "file_name": "x", "height": 99, "width": 200, "annotations": boxes}
    rows = [(0, "a", 0.9, 5, 5, 9, 9), (0, "a", 0.8, 100, 0, 20, 20)]
    scores = report_of(Dataset(("a",), [record]), rows).scores
    assert (scores["objects"], scores["detections"], scores["F1"]) == (1, 1, 100)


@pytest.mark.parametrize(("copies", "low", "high"), [(1, 0.3, 0.4), (200, 0.72, 0.78)])
def test_many_objects_move_the_threshold_to_the_best_f1_and_few_do_not(copies, low, high):
    record = {"file_name": "x", "height": 99, "width": 99}
    record["annotations"] = [make_annotation([0, 0, 20, 20], 0)]
    dataset = Dataset(("a",), [record | {"image_id": i} for i in range(copies)])
    pairs = ((0.8, 0), (0.7, 50))
    rows = [(i, "a", score, x, 0, 20, 20) for i in range(copies) for score, x in pairs]
    assert low <= match(dataset, to_detections(dataset, rows)).best_threshold(0.3) <= high


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.sources, self.words = set(), [], []
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.sources += [value for key, value in attrs if key in ("src", "href", "onload")]

    def handle_data(self, data):
        self.words.append(data)


def test_the_page_stands_alone_shows_each_mistake_and_keeps_names_as_text():
    name, image = '"><script onload="x">{{ 7 * 7 }}', np.zeros((200, 400, 3), np.uint8)
    image[:, 200:] = 255
    dataset = read_examples([(image, {name: [[20, 20, 50, 50]], "b": [[20, 120, 50, 150]]})])
    rows = [(0, "b", 0.9, 20, 20, 30, 30), (0, "b", 0.8, 320, 80, 30, 30)]
    report = report_of(dataset, rows)
    assert report.confusion == {(name, "b"): 1, ("b", None): 1, (None, "b"): 1}
    page = Page(report.html())
    assert "script" not in page.tags
    assert {name, f"{name}, taken for b", "b 80%"} <= {*page.words}
    pictures = [Image.open(io.BytesIO(base64.b64decode(s.split(",")[1]))) for s in page.sources]
    assert [round(p.convert("L").getpixel((112, 112)) / 255) for p in pictures] == [0, 0, 1]
    assert not Page(report.html(pictures=False)).sources

    partial = report_of(dataset, rows, complete=False)
    assert [partial.scores.get(key) for key in ("recall", "precision", "AP50")] == [0, None, None]
    assert len(Page(partial.html()).sources) == 2
