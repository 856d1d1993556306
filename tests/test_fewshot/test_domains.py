"""The cross-domain benchmark."""

import json
import shutil
from pathlib import Path

import pytest
from builders import BRIEF, config, random_model
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from typer.testing import CliRunner

import fewshot
from dape_d2.data.dataset import Dataset
from dape_d2.data.formats.coco import to_coco
from dape_d2.modeling import FrozenViT
from dape_d2.weights import save_model
from dape_tools.cli import app
from fewshot.protocol import demo
from fewshot.protocol.exact_sampler import SeededOrder

CLASSES = ["red disc", "green square"]


def dape(*words):
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)


def write(data, file, images):
    content = to_coco(data, images)
    file.parent.mkdir(exist_ok=True)
    file.write_text(json.dumps(content))


def generate(folder, seed):
    """Ten images. Their objects take the two names in turn."""
    records = [
        r | {"annotations": [a | {"category_id": i % 2} for i, a in enumerate(r["annotations"])]}
        for r in demo.generate(folder, 10, seed).records
    ]
    return Dataset(tuple(CLASSES), records)


@pytest.fixture(autouse=True)
def sets(tmp_path, monkeypatch):
    """`a` has CD-FSOD's layout, and `b` is as Roboflow exports COCO."""
    monkeypatch.chdir(tmp_path)
    a, b = tmp_path / "sets/a", tmp_path / "sets/b"
    for seed, (part, other) in enumerate([("train", "train"), ("val", "valid"), ("test", "test")]):
        data = generate(a / part, seed)
        write(data, a / f"annotations/{part}.json", a / part)
        if part == "train":
            write(SeededOrder(data).take(CLASSES, 2, 7), a / "annotations/2_shot.json", a / part)
        data = generate(b / other, 10 + seed)
        write(data, b / other / "_annotations.coco.json", b / other)


def test_it_scores_what_adapt_and_predict_give(options):
    fewshot.adapt(
        "sets/a/annotations/2_shot.json", images="sets/a/train", overrides=options, out="a"
    )
    model = fewshot.adapt("sets/b", shots=2, overrides=options, out="b")
    # A barely trained model finds nothing, so some of what it does find is labelled.
    content = json.loads((file := Path("sets/b/valid/_annotations.coco.json")).read_text())
    for box in content["annotations"][::2]:
        name = content["images"][box["image_id"] - 1]["file_name"]
        own = model.detect(file.with_name(name))[1]
        x0, y0, x1, y1 = own.pred_boxes.tensor[0].tolist()
        box |= {"bbox": [x0, y0, x1 - x0, y1 - y0], "category_id": int(own.pred_classes) + 1}
    content["annotations"] = list(
        {str(box["bbox"]): box for box in content["annotations"]}.values()
    )
    file.write_text(json.dumps(content))

    result = dape("fsod", "sets", "2shot", "--part", "val", "--json", *options)
    a, b, mean = json.loads(result.stdout)
    assert [(row["dataset"], row["sampler"]) for row in (a, b)] == [
        ("a", "K_shot.json"),
        ("b", "exact"),
    ]
    assert mean["dataset"] == "mean"
    assert mean["nAP50"]["mean"] == pytest.approx((a["nAP50"]["mean"] + b["nAP50"]["mean"]) / 2)
    assert a["shared_classes"] == ["red disc"]

    for name in "ab":
        (folder,) = Path("output/sets", name).glob("*/class-maps_lite-*/model")
        own, swept = (fewshot.load(path).model.state_dict() for path in (name, folder))
        # These mark each support's image, which a shot file numbers afresh.
        assert all(own[key].equal(swept[key]) for key in own.keys() - {"bank.sources"})

    truth, found = COCO("sets/b/valid/_annotations.coco.json"), []
    for image in truth.imgs.values():
        own = model.detect(Path("sets/b/valid", image["file_name"]))
        for label, score, (x0, y0, x1, y1) in zip(own.pred_classes, own.scores, own.pred_boxes):
            box = [round(float(value), 2) for value in (x0, y0, x1 - x0, y1 - y0)]
            ids = {"image_id": image["id"], "category_id": model.class_ids[label]}
            found.append(ids | {"score": float(score), "bbox": box})
    reference = COCOeval(truth, truth.loadRes(found), "bbox")
    reference.evaluate(), reference.accumulate(), reference.summarize()
    assert 0 < b["nAP50"]["mean"] == pytest.approx(100 * reference.stats[1])
    assert " a " in (table := dape("table", "output/sets").stdout) and " mean " in table


def test_the_backbone_sees_a_scored_image_once_and_a_rerun_does_nothing(options, monkeypatch):
    images, extract = [], FrozenViT.extract
    monkeypatch.setattr(FrozenViT, "extract", lambda vit, x: images.append(x) or extract(vit, x))
    command = [
        "fsod",
        "sets/a",
        "1,2shot",
        "--sampler",
        "exact",
        *options,
        "ADAPT.MOSAIC_MEGAPIXELS",
        0,
    ]
    first = dape(*command).stdout
    assert len(images) == len({image.numpy().tobytes() for image in images}) > 10
    assert "K_shot" not in first
    assert "to do" not in dape(*command, "--dry-run").stdout
    assert "to do" in dape(*command, "ADAPT.DOUBT_LEVEL", 0.15, "--dry-run").stdout


def test_another_method_starts_from_the_named_base_model():
    command = ["fsod", "sets/a", "2shot", "--method", "finetune", "--preset", "tiny", *BRIEF]
    assert "Name one with --base" in dape(*command).output
    save_model(random_model(cfg := config(classes=["Green_Square", "cat"])), cfg, Path("base"))
    row, _ = json.loads(dape(*command, "--base", "base", "--json").stdout)
    assert (row["runs"], row["base"], row["shared_classes"]) == (1, "kept", ["green square"])


def test_scored_images_never_give_a_shot(options):
    shots = json.loads(Path("sets/a/annotations/2_shot.json").read_text())
    shutil.copy(Path("sets/a/train", shots["images"][0]["file_name"]), "sets/a/test/0000.jpg")
    assert "not for training alone" in dape("fsod", "sets/a", "2shot", *options).output
    assert dape("fsod", "sets/a", "2shot", "--part", "val", "--dry-run", *options).exit_code == 0


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["sets", "--part", "train"], "scores the part val or test"),
        (["sets", "split2"], "takes no SPLIT"),
        (["sets", "--preset", "paper"], "has no preset 'paper'"),
        (["sets/b/train"], "neither a data set with parts"),
        (["demo", "--part", "val"], "--part goes with a folder"),
    ],
)
def test_mistakes_are_named(words, cause):
    assert cause in dape("fsod", *words).output


def test_a_data_set_without_the_part_is_refused_and_not_skipped():
    shutil.rmtree("sets/b/test")
    assert "has no test part" in dape("fsod", "sets").output
