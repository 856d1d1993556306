"""What users have stored. Never regenerate these files: add a folder for each new format."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from builders import CPU_FP32

import fewshot
from dape_d2 import DapeError
from dape_d2.data.dataset import xyxy
from dape_d2.data.formats.coco import read_coco
from fewshot.report.record import Result

# Written by release 0.3.0.
FOLDER = Path(__file__).parent / "stored/version_1"
READERS = {
    "finetune/model.json": lambda file: fewshot.load(file.parent),
    "shots.json": lambda file: read_coco(file, Path()),
    "result.json": Result.read,
}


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
    model = fewshot.load(FOLDER / method, CPU_FP32)
    found = model.predict(image, threshold=0)
    assert (model.classes, found.pred_names[0]) == (("red disc", "blue triangle"), "red disc")
    assert found.scores[0].item() == pytest.approx(score, abs=1e-4)
    assert found.pred_boxes.tensor[0].tolist() == pytest.approx(box, abs=0.02)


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
    assert after == before


@pytest.mark.parametrize("name", READERS)
def test_a_newer_format_is_refused(tmp_path, name):
    file = shutil.copytree(FOLDER, tmp_path / "copy") / name
    file.write_text(file.read_text().replace('"format_version": 1', '"format_version": 2'))
    with pytest.raises(DapeError, match=r"copy.*Upgrade DAPE"):
        READERS[name](file)
