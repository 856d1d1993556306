import hashlib
import json
import os
import shutil
import subprocess
import sys

import cv2
import numpy as np
import pillow_heif
import pytest
from blobs import blob_predictor, paint
from builders import config, random_model
from clips import write_clip
from PIL import Image
from pycocotools import mask as mask_util
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from typer.testing import CliRunner

import fewshot
from dape_d2.data.dataset import Dataset
from dape_d2.data.formats.coco import to_coco
from dape_d2.utils.files import hash_file, image_marks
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
    monkeypatch.setattr(fewshot, "load", lambda *_: model)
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


def read(out="out"):
    with open(f"{out}/predictions.json") as file:
        return json.load(file)


def test_every_file_is_read_or_plainly_irrelevant_or_named(blobs, caplog):
    red = Image.fromarray(paint([RED]))
    for name in ("in/a.avif", "elsewhere/b.png", "in/.c.png", "in/.old/d.png", "in/out/mine.png"):
        save(blobs / name, RED)
    pillow_heif.from_pillow(red).save("in/e.HEIC")
    red.save("in/f.tif", append_images=[red.resize((80, 50))], save_all=True)
    write_clip("in/g.MTS", [0, 1], format="mpegts")
    (blobs / "in/linked").symlink_to(blobs / "elsewhere")
    (blobs / "in/loop").symlink_to(blobs / "in")
    (blobs / "in/.git").mkdir()
    os.mkfifo("in/pipe.jpg")
    for name in ("raw.CR2", "noname", "a.txt", "Thumbs.db", "._a.avif", ".DS_Store", ".git/HEAD"):
        (blobs / "in" / name).write_text("?")
    assert dape("predict", "model", "in", "--out", "in/out").exit_code == 0
    content = read("in/out")
    assert [(e["picture"], e.get("page", e.get("frame"))) for e in content["images"]] == [
        *[("a.jpg", None), ("e.jpg", None), ("f.jpg", 0), ("f.pages/1.jpg", 1)],
        *[("g.mp4", 0), ("g.mp4", 1), ("b.jpg", None)],
    ]
    for entry in content["images"]:
        assert entry["detections"][0]["name"] == "red"
        assert entry["sha256"] == hashlib.sha256((blobs / entry["file"]).read_bytes()).hexdigest()
        assert (blobs / "in/out" / entry["picture"]).exists()
    skipped = [os.path.relpath(item["file"], "in") for item in content["skipped"]]
    assert skipped == [".c.png", ".old", "noname", "out/mine.png", "pipe.jpg", "raw.CR2"]
    assert all(f"{name} is skipped" in caplog.text for name in skipped)
    assert dape("predict", "model", "in", "--out", "in/out").exit_code == 0
    assert read("in/out") == content


def test_a_cut_video_is_named_and_keeps_what_was_read(blobs):
    content = write_clip(file := blobs / "a.mkv", range(40)).read_bytes()
    file.write_bytes(content[: len(content) // 2])
    assert dape("predict", "model", file, "--out", "out").exit_code == 1
    count, (failure,) = len(read()["images"]), read()["failed"]
    assert f"a.mkv breaks off after {count} frames" in failure["error"]
    assert 0 < count == cv2.VideoCapture("out/a.mp4").get(cv2.CAP_PROP_FRAME_COUNT)


def write_case(folder, objects, results, class_ids=(0, 1, 2), image_ids=range(6)):
    """COCO files of (image, class, box) objects, and results with the changes of `results`."""
    for id_ in image_ids:
        save(folder / f"{50 - id_}.png")
    truth = [{"image_id": i, "category_id": c, "bbox": b, "iscrowd": 0} for i, c, b in objects]
    content = {
        "info": {},
        "images": [{"id": id_, "file_name": f"{50 - id_}.png"} for id_ in image_ids],
        "categories": [{"id": id_, "name": name} for id_, name in zip(class_ids, "zyx")],
        "annotations": [a | {"id": i, "area": 16} for i, a in enumerate(truth, 1)],
    }
    (folder / "truth.json").write_text(json.dumps(content))
    found = [a | {"score": 0.9} | results(a) for a in truth]
    (folder / "p.json").write_text(json.dumps(found))
    return "truth.json", "--predictions", "p.json"


def test_every_detection_counts_as_in_pycocotools_without_its_cap(blobs):
    rng = np.random.default_rng(0)
    objects = [(0, 1, [6 * (i % 25), 6 * (i // 25), 4, 4]) for i in range(400)]
    assert scores(*write_case(blobs, objects, lambda _: {}))["AP"] == pytest.approx(100)

    def jitter(a):
        return {"bbox": (a["bbox"] + rng.normal(0, 0.4, 4)).tolist(), "score": rng.random()}

    result, truth = scores(*write_case(blobs, objects, jitter)), COCO("truth.json")
    reference = COCOeval(truth, truth.loadRes("p.json"), "bbox")
    reference.params.maxDets = [400]
    reference.evaluate(), reference.accumulate()
    assert result["AP"] == pytest.approx(100 * reference.eval["precision"][:, :, 1, 0].mean())


def scattered(class_ids):
    """In neither the first image nor the last, so that shifted ids are still valid."""
    return [(i, class_ids[i % len(class_ids)], [25 * i, 15 * i, 9, 9]) for i in range(1, 5)]


@pytest.mark.parametrize(
    ("class_ids", "used", "change", "cause"),
    [
        ((0, 1, 2), (0, 1, 2), lambda a: {"category_id": a["category_id"] + 1}, "1 higher"),
        ((0, 1, 2), (0, 1), lambda a: {"category_id": a["category_id"] + 1}, "1 higher"),
        ((1, 2, 3), (1, 2, 3), lambda a: {"category_id": a["category_id"] - 1}, "1 lower"),
        ((1, 2, 9), (1, 2, 9), lambda a: {"category_id": min(a["category_id"], 3)}, "from 1"),
        ((0, 1, 2), (0, 2), lambda a: {"category_id": 2 - a["category_id"]}, "alphabetically"),
        ((0, 1, 2), (0, 1), lambda a: {"category_id": 7 - 7 * a["category_id"]}, "category_id [7]"),
        ((0, 1, 2), (0,), lambda a: {"image_id": a["image_id"] + 1}, "image_ids are 1 higher"),
        ((0, 1, 2), (0,), lambda a: {"image_id": 50 - a["image_id"]}, "no image with the id 49"),
        ((0, 1, 2), (0,), lambda a: {"bbox": [v / 160 for v in a["bbox"]]}, "fractions"),
        (
            (0, 1, 2),
            (0,),
            lambda a: {"bbox": [*a["bbox"][:2], a["bbox"][0] + 9, a["bbox"][1] + 9]},
            "corners",
        ),
    ],
)
def test_results_that_do_not_fit_the_data_are_refused(blobs, class_ids, used, change, cause):
    result = dape("eval", *write_case(blobs, scattered(used), change, class_ids))
    assert result.exit_code == 1 and cause in result.output


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda a: {"category_id": 1}, 25),
        (lambda a: {"bbox": [1, 80, 9, 9]}, 0),
        (lambda a: {"category_id": 77} if a["image_id"] == 4 else {}, 50 + 50 * 51 / 101),
    ],
)
def test_a_poor_model_or_one_with_more_classes_is_still_scored(blobs, change, expected):
    words = write_case(blobs, scattered((1, 0)), change)
    assert scores(*words)["AP"] == pytest.approx(expected)


@pytest.fixture
def twins(blobs):
    """Predictions for train/0001.png, and another image of its size in test/0001.png."""
    for part, blob in (("train", RED), ("test", ("red", 250, RED[2]))):
        save(blobs / part / "0001.png", blob)
        content = {
            "images": [{"id": 1, "file_name": "0001.png"}],
            "categories": [{"id": 1, "name": "red"}],
            "annotations": [{"image_id": 1, "category_id": 1, "bbox": [10, 20, 40, 40]}],
        }
        (blobs / part / "labels.json").write_text(json.dumps(content))
    dape("predict", "model", "train", "--out", "out")


def without_hashes():
    """As 0.5.0 wrote it."""
    content = {k: v for k, v in read().items() if k not in ("model", "tiles", "skipped")}
    del content["images"][0]["sha256"]
    with open("out/predictions.json", "w") as file:
        json.dump(content, file)


@pytest.mark.parametrize("hashed", [True, False])
def test_detections_are_never_scored_on_another_image_of_their_name(twins, hashed):
    if not hashed:
        without_hashes()
    words = ("--predictions", "out/predictions.json")
    assert scores("train/labels.json", *words)["AP"] == pytest.approx(100)
    os.rename("test", "monday")
    assert "is another image than" in dape("eval", "monday/labels.json", *words).output
    os.rename("monday", "test")
    os.rename("train", "moved")
    assert "is another image than" in dape("eval", "test/labels.json", *words).output
    assert scores("moved/labels.json", *words)["AP"] == pytest.approx(100)


def test_a_renamed_image_is_matched_and_a_replaced_one_refused(twins, blobs):
    words = ("train/labels.json", "--predictions", "out/predictions.json")
    shutil.copytree("train", "copy")
    os.rename("copy/0001.png", "copy/x.png")
    (file := blobs / "copy/labels.json").write_text(file.read_text().replace("0001", "x"))
    assert scores(file, *words[1:])["AP"] == pytest.approx(100)
    shutil.copy("test/0001.png", "train")
    assert "0001.png has changed" in dape("eval", *words).output


def test_scoring_a_file_loads_neither_pytorch_nor_a_media_library(twins):
    code = "from dape_tools.cli import app; app(standalone_mode=False); "
    code += "import sys; print(*sys.modules)"
    words = ["eval", "train/labels.json", "--predictions", "out/predictions.json"]
    output = subprocess.check_output([sys.executable, "-c", code, *words], text=True).split()
    assert "100.0" in output and not {"torch", "av", "pillow_heif", "cv2"} & {*output}


def test_images_that_the_model_learned_from_are_no_test(labelled, blobs):
    whole, model = scores(labelled, "--model", "m"), fewshot.load().model
    copy = shutil.copy("data/a/x.png", "renamed.png")
    model.training_images = {*image_marks([hash_file(copy)])}
    dape("predict", "m", "data/a", "data/b", "--out", "found")
    for source in (["--model", "m"], ["--predictions", "found/predictions.json"]):
        held_out = scores(labelled, *source)
        assert (held_out["images"], set(held_out["per_class"])) == (1, {"blue", "cat"})
        assert scores(labelled, *source, "--with-training-images") == whole | {"training_images": 1}
        assert (
            "Not a test score" in dape("eval", labelled, *source, "--with-training-images").stdout
        )
    model.training_images |= {*image_marks([hash_file("data/b/x.png")])}
    assert "learned from all of these 2 images" in dape("eval", labelled, "--model", "m").output


def test_an_objects_second_class_is_no_detection_at_any_threshold(blobs):
    save(blobs / "x.png", RED, ("green", 200, RED[2]))
    dape("predict", "m", "x.png", "--out", "found", "--threshold", 0)
    (entry,) = json.loads((blobs / "found/predictions.json").read_text())["images"]
    assert [detection["name"] for detection in entry["detections"]] == ["red"]
    assert [name for name, *_ in entry["below_threshold"]] == ["green"]


def test_each_kind_of_error_is_counted_and_priced_at_its_size(blobs):
    save(blobs / "x.png")
    small, large = ([[20 * i, 0, 10, 10] for i in range(3)], [[0, 0, 100, 100], [60, 0, 100, 100]])
    content = {
        "images": [{"id": 1, "file_name": "x.png", "width": 160, "height": 100}],
        "categories": [{"id": 1, "name": "red"}, {"id": 2, "name": "blue"}],
        "annotations": [
            {"id": id_, "image_id": 1, "category_id": 1 + (box in large), "bbox": box}
            for id_, box in enumerate([*small, *large], start=1)
        ],
    }
    # Of the small objects, one is found twice, one is confused and one is missed.
    found = [(1, small[0]), (1, small[0]), (2, small[1]), (1, [100, 80, 9, 9]), (2, large[1])]
    found.insert(0, (2, [-70, 0, 100, 100]))
    results = [
        {"image_id": 1, "category_id": label, "bbox": box, "score": 0.9 - rank / 10}
        for rank, (label, box) in enumerate(found)
    ]
    for name, value in (("data.json", content), ("results.json", results)):
        (blobs / name).write_text(json.dumps(value))
    result = scores("data.json", "--predictions", "results.json", "--errors")
    errors = result["errors"]
    assert [*errors] == ["all", "small", "large"]
    assert errors["all"].pop("AP50") == pytest.approx(result["AP50"])
    counts = {kind: own["count"] for kind, own in errors["all"].items()}
    assert counts == dict.fromkeys(counts, 1) | {"misplaced_and_confused": 0}
    # Mended, the misplaced box and the other one would be all that the large objects have.
    assert errors["large"]["AP50"] + errors["large"]["misplaced"]["lost"] == pytest.approx(100)
    assert errors["small"]["misplaced"]["count"] == 0
    assert (
        "| missed " in dape("eval", "data.json", "--predictions", "results.json", "--errors").stdout
    )


@pytest.mark.parametrize(("layout", "images", "expected"), [("studio", 1, 100), ("yolo", 2, 50)])
def test_an_image_without_labels_counts_only_where_that_means_background(
    blobs, layout, images, expected
):
    save(blobs / "data/a.png", ("red", 200, RED[2]))
    save(blobs / "data/b.png", RED)
    value = {"x": 6.25, "y": 20, "width": 25, "height": 40, "rectanglelabels": ["red"]}
    box = {"type": "rectanglelabels", "value": value, "original_width": 160, "original_height": 100}
    tasks = [
        {"id": 1, "data": {"image": "a.png"}, "annotations": [{"result": [box]}]},
        {"id": 2, "data": {"image": "b.png"}, "annotations": []},
    ]
    yolo = {"a.txt": "0 0.1875 0.4 0.25 0.4", "classes.txt": "red"}
    for name, text in ({"tasks.json": json.dumps(tasks)} if layout == "studio" else yolo).items():
        (blobs / "data" / name).write_text(text)
    result = scores("data", "--model", "m")
    assert (result["images"], round(result["AP50"]), result["training_images"]) == (
        images,
        expected,
        None,
    )
