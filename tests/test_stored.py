"""What users have stored. Never regenerate these files: add a folder for each new format."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml
from builders import FP32
from PIL import Image, ImageDraw

import fewshot
from dape_d2 import DapeError
from dape_d2.data.dataset import xyxy
from dape_d2.data.formats.coco import read_coco
from fewshot.config import load_config
from fewshot.report.record import Result

# Written by release 0.3.0, and `adapt` by 0.5.0.
FOLDER = Path(__file__).parent / "stored/version_1"
READERS = {
    "finetune/model.json": lambda file: fewshot.load(file.parent),
    "shots.json": lambda file: read_coco(file, Path()),
    "result.json": Result.read,
}


@pytest.mark.device
@pytest.mark.parametrize(
    ("method", "score", "box"),
    [
        ("finetune", 0.1298, [65.08, 8.62, 118.12, 49.14]),
        ("meta-dape", 0.21406, [86.49, 0.0, 128.0, 24.73]),
    ],
)
def test_a_model_detects_what_it_did(method, score, box):
    y, x = np.mgrid[:96, :128]
    image = np.stack([2 * x, 2 * y, x * y % 256], -1).astype(np.uint8)
    model = fewshot.load(FOLDER / method, FP32)
    found = model.predict(image, threshold=0)
    assert (model.classes, found.pred_names[0]) == (("red disc", "blue triangle"), "red disc")
    assert found.scores[0].item() == pytest.approx(score, abs=1e-4)
    assert found.pred_boxes.tensor[0].tolist() == pytest.approx(box, abs=0.02)


@pytest.mark.device
def test_a_model_from_adapt_detects_what_it_did_and_is_saved_with_its_constants(tmp_path):
    image = Image.new("RGB", (160, 120), (120, 120, 120))
    ImageDraw.Draw(image).ellipse((15, 20, 60, 65), (215, 50, 45))
    ImageDraw.Draw(image).polygon([(90, 100), (140, 100), (115, 55)], (55, 90, 225))
    names, scores, *box = zip(*json.loads((FOLDER / "adapt_detections.json").read_text()))
    backbone = ["MODEL.TIMM.FILE", FOLDER / "adapt_backbone.safetensors"]
    # It gave one object under several classes, and had no more queries for a crowd.
    as_then = ["TEST.CROSS_CLASS_NMS_THRESH", 1, "CLASS_MAPS.FIXED_LIMITS", True]
    fewshot.load(FOLDER / "adapt", [*FP32, *backbone]).save(tmp_path)
    for folder in (FOLDER / "adapt", tmp_path):
        found = fewshot.load(folder, [*FP32, *backbone, *as_then]).predict(image, 0)[: len(names)]
        assert tuple(found.pred_names) == names
        assert np.allclose(found.scores, scores, atol=1e-4)
        assert np.allclose(found.pred_boxes.tensor.T, box, atol=0.02)
    now = fewshot.load(FOLDER / "adapt", [*FP32, *backbone])
    assert now.predict(image).pred_names.count("red disc") == 1
    assert not {"red square", "red triangle"} & {*now.predict(image).pred_names}
    assert not now.cfg.TEST.TILES.ALWAYS
    saved = yaml.safe_load((tmp_path / "config.yaml").read_text())
    assert saved["MODEL"]["META_ARCHITECTURE"] == "ClassMaps"
    assert (saved["CLASS_MAPS"]["CLUSTERS"], saved["CLASS_MAPS"]["VOTING_IOU"]) == (16, 0.6)
    assert saved["TEST"]["TILES"]["OVERLAP"] == 0.25


def test_a_users_config_may_hold_the_old_names(tmp_path):
    (file := tmp_path / "mine.yaml").write_text(
        "_BASE_: fewshot/class-maps_lite.yaml\n"
        "MODEL: {META_ARCHITECTURE: MetaDAPEOnMaps}\nMETA: {WORDS: 9, WAYS: 4}"
    )
    cfg = load_config(file)
    assert (cfg.MODEL.META_ARCHITECTURE, cfg.CLASS_MAPS.CLUSTERS) == ("ClassMaps", 9)
    assert cfg.META.WAYS == 4


@pytest.mark.parametrize(
    ("preset", "release", "overrides", "method"),
    [
        ("lite", "0.5.0", [], "class-maps"),
        ("large", "0.4.0", ["SEED", "1"], "class-maps"),
        ("lite", "0.3.0", [], "meta-dape"),
        ("lite", "0.5.0", ["MODEL.META_ARCHITECTURE", "MetaDAPE"], "meta-dape"),
        ("tiny", "0.5.0", [], "meta-dape"),
        ("paper", "0.5.0", [], "meta-dape"),
    ],
)
def test_a_record_shows_under_the_name_of_its_model(tmp_path, preset, release, overrides, method):
    record = json.loads((FOLDER / "result.json").read_text())
    record["conditions"] |= {"method": "meta-dape", "preset": preset, "overrides": overrides}
    record["versions"]["dape"] = release
    for version, expected in ((1, method), (2, "meta-dape")):
        (file := tmp_path / "r.json").write_text(json.dumps(record | {"format_version": version}))
        assert Result.read(file).conditions.method == expected


def test_a_shot_file_keeps_its_boxes():
    shots = read_coco(FOLDER / "shots.json", Path())
    boxes = [
        (record["file_name"], shots.classes[box["category_id"]], *xyxy(box))
        for record in shots.records
        for box in record["annotations"]
    ]
    assert boxes == [
        ("images/0006.jpg", "blue triangle", 41, 30, 66, 60),
        ("images/0019.jpg", "red disc", 21, 34, 68, 81),
    ]


def test_a_result_record_keeps_every_field(tmp_path):
    Result.read(FOLDER / "result.json").write(tmp_path / "result.json")
    before, after = (json.loads((f / "result.json").read_text()) for f in (FOLDER, tmp_path))
    before["conditions"] |= dict.fromkeys(("code", "base", "dataset", "part"))
    assert after == before | {"format_version": 2, "shared_classes": []}


@pytest.mark.parametrize("name", READERS)
def test_a_newer_format_is_refused(tmp_path, name):
    file = shutil.copytree(FOLDER, tmp_path / "copy") / name
    file.write_text(file.read_text().replace('"format_version": 1', '"format_version": 99'))
    with pytest.raises(DapeError, match=r"copy.*Upgrade DAPE"):
        READERS[name](file)
