import json

import cv2
import numpy as np
import pytest
from blobs import blob_predictor, paint
from builders import config, random_model
from PIL import Image
from pycocotools import mask as mask_util
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from typer.testing import CliRunner

import fewshot
from dape_d2.data.dataset import Dataset
from dape_d2.data.formats.coco import to_coco
from dape_d2.predict import predictor
from dape_d2.weights import save_model
from dape_tools.cli import app

RED, BLUE = ("red", 255, (10, 20, 50, 60)), ("blue", 70, (90, 30, 150, 90))


def dape(*words):
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)


def scores(*words):
    return json.loads(dape("eval", *words, "--json").stdout)


def save(file, *objects):
    file.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(paint(objects)).save(file)


@pytest.fixture
def blobs(tmp_path, monkeypatch):
    """Works in an empty folder, where any model is the blob detector, with ids 0, 7 and 42."""
    model = blob_predictor("MODEL.CLASS_IDS", [0, 7, 42], masks=True)
    monkeypatch.setattr(fewshot, "load_model_config", str)
    monkeypatch.setattr(predictor, "Predictor", lambda _: model)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def labelled(blobs):
    """Two images whose classes are in another order than the model's, and one that it lacks."""
    save(blobs / "data/a/x.png", RED, BLUE)
    save(blobs / "data/b/x.png", BLUE)
    boxes = [(5, 9, [10, 20, 40, 40]), (5, 3, [90, 30, 60, 60]), (0, 3, [90, 30, 60, 60])]
    content = {
        "info": {},
        "images": [
            {"id": id_, "file_name": f"{folder}/x.png", "width": 160, "height": 100}
            for id_, folder in ((5, "a"), (0, "b"))
        ],
        "categories": [{"id": i, "name": n} for i, n in ((3, "blue"), (9, "red"), (20, "cat"))],
        "annotations": [
            {"id": i, "image_id": image, "category_id": c, "bbox": b, "area": 99, "iscrowd": 0}
            for i, (image, c, b) in enumerate([*boxes, (0, 20, [1, 1, 30, 30])], start=1)
        ],
    }
    (file := blobs / "data/labels.json").write_text(json.dumps(content))
    return file


def test_predict_survives_broken_files_and_equal_names(blobs, caplog):
    save(blobs / "in/a/x.PNG", RED, BLUE)
    save(blobs / "in/b/X.png")
    for name in ("bad.jpg", "bad.mp4", "notes.txt"):
        (blobs / "in" / name).write_text("no picture")
    result = dape("predict", "model", "in", "in/a/x.PNG", "--out", "in/out")
    assert result.exit_code == 1
    assert "2 of 4" in result.output
    assert "bad.jpg" in caplog.text and "bad.mp4" in caplog.text
    written = sorted(file.name for file in (blobs / "in/out").iterdir())
    assert written == ["X-2.jpg", "predictions.json", "x.jpg"]
    first, second = json.loads((blobs / "in/out/predictions.json").read_text())["images"]
    (found,) = first["detections"]
    assert np.array_equal(mask_util.decode(found.pop("segmentation")), paint([RED]).any(2))
    assert found == {"category_id": 0, "name": "red", "score": 1, "bbox": [10, 20, 40, 40]}
    assert (second["picture"], second["detections"]) == ("X-2.jpg", [])


def test_predict_overwrites_only_when_asked_and_never_an_input(blobs):
    save(blobs / "in/x.jpg", RED, BLUE)
    command, file = ["predict", "model", "in", "--out", "in/out"], blobs / "in/out/predictions.json"
    assert dape(*command).exit_code == 0
    before = file.read_text()
    assert "--overwrite" in dape(*command, "--threshold", 0.1).output
    assert file.read_text() == before
    assert dape(*command, "--threshold", 0.1, "--overwrite").exit_code == 0
    (entry,) = json.loads(file.read_text())["images"]
    assert [found["category_id"] for found in entry["detections"]] == [0, 42]
    assert "is an input" in dape("predict", "m", "in/x.jpg", "--out", "in", "--overwrite").output


def test_a_video_gives_a_video(blobs):
    writer = cv2.VideoWriter("clip.AVI", cv2.VideoWriter.fourcc(*"FFV1"), 12, (160, 100))
    for x in (10, 40, 70):
        writer.write(paint([("red", 255, (x, 40, x + 30, 80))])[..., ::-1].copy())
    writer.release()
    assert dape("predict", "model", "clip.AVI", "--out", "out").exit_code == 0
    entries = json.loads((blobs / "out/predictions.json").read_text())["images"]
    found = [(e["frame"], d["name"], d["bbox"][0]) for e in entries for d in e["detections"]]
    assert found == [(0, "red", 10), (1, "red", 40), (2, "red", 70)]
    video = cv2.VideoCapture("out/clip.mp4")
    assert (video.get(cv2.CAP_PROP_FRAME_COUNT), video.get(cv2.CAP_PROP_FPS)) == (3, 12)
    frame = video.read()[1]
    assert frame[60, 25].argmax() == 2
    assert frame[28:38, 12:50].mean() > 60  # the label


def test_eval_matches_classes_by_name_and_counts_weak_detections(labelled, blobs):
    result = scores(labelled, "--model", "model")
    by_class = {name: values["AP"] for name, values in result["per_class"].items()}
    assert by_class == pytest.approx({"blue": 100, "red": 100, "cat": 0})
    assert result["AP50"] == pytest.approx(200 / 3)
    dape("predict", "model", "data", "--out", "out")
    moved = (blobs / "data").rename(blobs / "moved")
    assert scores(moved, "--predictions", "out/predictions.json") == result
    assert "66.7" in dape("eval", moved, "--model", "model", "--metric", "voc07").stdout


@pytest.mark.parametrize("seed", range(3))
def test_a_list_of_coco_results_scores_as_in_pycocotools(labelled, seed):
    rng, truth = np.random.default_rng(seed), COCO(labelled)
    results = [
        a | {"bbox": (a["bbox"] + rng.normal(0, 4, 4)).tolist(), "score": rng.random()}
        for a in truth.dataset["annotations"] * 4
    ]
    (file := labelled.with_name("results.json")).write_text(json.dumps(results))
    reference = COCOeval(truth, truth.loadRes(results), "bbox")
    reference.evaluate(), reference.accumulate(), reference.summarize()
    result = scores(labelled, "--predictions", file)
    assert [result[k] for k in ("AP", "AP50", "AP75")] == pytest.approx(100 * reference.stats[:3])


ONE = {"image_id": 5, "category_id": 9, "bbox": [1, 1, 5, 5], "score": 1}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ([ONE | {"image_id": 6}], "no image with the id 6"),
        ([ONE | {"category_id": 1}], "no category_id [1]"),
        ([ONE | {"score": "nan"}], "not finite"),
        ([{"image_id": 5}], "'category_id' is missing"),
        ({"images": []}, "neither"),
        ({"format_version": 2}, "newer DAPE"),
        ({"format_version": 1, "images": [{"file": "y.png"}]}, "none of the data's images"),
        ({"format_version": 1, "images": [{"file": "x.png"}]}, "none of the data's images"),
    ],
)
def test_bad_predictions_get_one_message(labelled, blobs, content, cause):
    (blobs / "p.json").write_text(json.dumps(content))
    result = dape("eval", labelled, "--predictions", "p.json", "--json")
    assert (result.exit_code, result.output.count("\n")) == (1, 1)
    assert "p.json" in result.output and cause in result.output


def test_no_detections_score_zero(labelled, blobs):
    (blobs / "p.json").write_text("[]")
    assert scores(labelled, "--predictions", "p.json")["AP"] == 0


def test_a_saved_model_scores_the_same_directly_and_from_its_file(shapes, tmp_path):
    cfg = config(classes=shapes.classes[::-1])
    save_model(random_model(cfg), cfg, model := tmp_path / "model")
    files, out = [record["file_name"] for record in shapes.records[:3]], tmp_path / "out"
    assert dape("predict", model, *files, "--out", out, "--threshold", 1).exit_code == 0
    # A random model finds no real object, so some of its own detections stand in for them.
    content = to_coco(Dataset(shapes.classes, shapes.records[:3]))
    content["annotations"] = [
        {"image_id": image, "category_id": shapes.classes.index(name) + 1, "bbox": box}
        for image, entry in enumerate(
            json.loads((out / "predictions.json").read_text())["images"], 1
        )
        for name, _, *box in entry["below_threshold"][3::7]
    ]
    (data := tmp_path / "data.json").write_text(json.dumps(content))
    result = scores(data, "--model", model)
    assert 0 < result["AP"] < 100
    assert result == scores(data, "--predictions", out / "predictions.json")
