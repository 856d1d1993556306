import json

from builders import write_coco
from typer.testing import CliRunner

from dape_tools.cli import app


def check(*words):
    return CliRunner().invoke(app, ["data", "check", *map(str, words)], catch_exceptions=False)


def test_data_check_prints_a_table_or_json(tmp_path):
    images, file = {"a.jpg": [3, 9], "b.jpg": [3]}, tmp_path / "labels.json"
    write_coco(file, images, {3: "blue", 9: "red"}, tmp_path)
    (tmp_path / "b.jpg").unlink()
    assert json.loads(check(file, "--json").stdout)["classes"] == {"blue": 2, "red": 1}
    assert "missing image: 1" in check(file).stdout


def test_data_check_prints_the_inventory(tmp_path):
    write_coco(tmp_path / "train.json", {"a.jpg": [3]}, {3: "blue"}, tmp_path / "images")
    for name in ("README.md", "clip.mp4"):
        (tmp_path / name).touch()
    printed = " ".join(check(tmp_path).stdout.split())
    assert "1 images (train 1)" in printed and "clip.mp4 is not used" in printed
    for row in (". | COCO | used", ". | irrelevant | ignored", "images | image | used"):
        assert f"| {row} | 1 |" in printed
