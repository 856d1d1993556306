import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from builders import BRIEF_ADAPT
from PIL import Image
from typer.testing import CliRunner

import fewshot
from dape_d2 import DapeError
from dape_d2.data.dataset import Dataset, make_annotation, xyxy
from dape_d2.data.formats import read_data, read_validation
from dape_d2.data.formats.coco import to_coco
from dape_d2.data.images import IMAGE_SUFFIXES
from dape_d2.data.memory import read_examples
from dape_d2.evaluation.matching import Matches
from dape_d2.predict.predictor import Predictor
from dape_d2.predict.suggestions import Candidate, choose
from dape_d2.utils.files import cache_root
from dape_tools.cli import app
from fewshot.methods.class_maps.bank import image_key
from fewshot.methods.class_maps.losses import IgnoreRegions
from fewshot.own_data import validation
from fewshot.own_data.examples import choose_examples
from fewshot.own_data.validation import CHOSEN, own_validation
from fewshot.protocol import demo

PLAIN = ["ADAPT.MOSAIC_MEGAPIXELS", "0.0"]


@pytest.fixture(scope="module")
def few(tmp_path_factory):
    """Twelve images that are new to the base model, and each show one of two classes at least."""
    shapes = demo.generate(tmp_path_factory.mktemp("new"), count=40, seed=6)
    two = shapes.select(shapes.classes[3:5])
    return Dataset(two.classes, [record for record in two.records if record["annotations"]][:12])


def write(dataset, folder, **parts):
    (folder / "images").mkdir(parents=True)
    for record in dataset.records:
        (folder / "images" / Path(record["file_name"]).name).hardlink_to(record["file_name"])
    for name, part in parts.items():
        root = Path(dataset.records[0]["file_name"]).parent
        content = to_coco(Dataset(dataset.classes, dataset.records[part]), root)
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def pairs(dataset, part):
    return [
        (
            np.array(Image.open(record["file_name"])),
            {
                name: [xyxy(box) for box in record["annotations"] if box["category_id"] == label]
                for label, name in enumerate(dataset.classes)
            },
        )
        for record in dataset.records[part]
    ]


def test_the_validation_part_sets_the_saved_threshold_and_eval_repeats_the_report(
    few, options, tmp_path, monkeypatch
):
    data = write(few, tmp_path / "data", train=slice(4), val=slice(4, 9), test=slice(8, 12))
    monkeypatch.setattr(Matches, "best_threshold", lambda *_: 0.07)
    model = fewshot.adapt(data, overrides=[*options, *PLAIN], out=tmp_path / "model")
    names = {Path(record["file_name"]).name for record in model.report.dataset.records}
    assert names == {Path(record["file_name"]).name for record in few.records[4:8]}
    assert fewshot.load(tmp_path / "model").threshold() == 0.07
    assert "4 images of the validation part" in (tmp_path / "model.report.html").read_text()

    same = write(few, tmp_path / "same", held=slice(4, 8))
    words = ["eval", str(same / "held.json"), "--model", str(tmp_path / "model"), "--out"]
    assert CliRunner().invoke(app, [*words, str(tmp_path / "page")]).exit_code == 0
    scores = json.loads((tmp_path / "page/scores.json").read_text())
    assert scores["detections"] > 0
    for key in ("detections", "F1", "AP50", "threshold"):
        assert scores[key] == pytest.approx(model.report.scores[key], abs=1e-4)
    assert "data:image/jpeg" in (tmp_path / "page/report.html").read_text()
    assert CliRunner().invoke(app, [*words, str(tmp_path / "page")]).exit_code == 1


def test_tiles_count_against_the_images_that_validate(few, options, monkeypatch):
    monkeypatch.setattr(validation, "MAX_HELD_OUT_TILES", 6)
    tiles = ["TEST.TILE_SIZE", "48", "TEST.TILES.ALWAYS", "True", "TEST.TILES.MAX_COUNT", "4"]
    train, val = pairs(few, slice(2)), pairs(few, slice(2, 8))
    model = fewshot.adapt(train, val=val, overrides=[*options, *tiles])
    assert len(model.report.dataset.records) == 2  # each is seen whole, and in four tiles


def test_test_and_training_images_never_validate(few, options, tmp_path):
    data = write(few, tmp_path / "data", train=slice(4), test=slice(4, 8))
    assert read_validation(data, None, named=False) is None
    for val, cause in [
        (data, "has no val part"),
        (data / "test.json", "only the part test"),
        (write(few, tmp_path / "again", val=slice(4)), "neither for training nor for testing"),
    ]:
        with pytest.raises(DapeError, match=cause):
            fewshot.adapt(data, val=val, overrides=options)


def test_without_validation_no_image_is_judged_by_a_model_that_knows_it(
    few, options, tmp_path, monkeypatch
):
    states, detect = [], Predictor.detect

    def spy(self, *arguments):
        states.append((self.model.bank.sources.clone(), self.model.encoder.filters.any()))
        return detect(self, *arguments)

    monkeypatch.setattr(Predictor, "detect", spy)
    (tmp_path / "model.report.html").write_text("mine")
    model = fewshot.adapt(pairs(few, slice(5)), overrides=options, out=tmp_path / "model")
    records = model.report.dataset.records
    assert len(states) == len(records) > 0
    assert model.model.encoder.filters.any()
    for record, (sources, trained) in zip(records, states):
        assert image_key(record["image_id"]) in model.model.bank.sources
        assert image_key(record["image_id"]) not in sources
        assert not trained
    assert (model.report.scores["precision"], model.report.scores["F1"]) == (None, None)
    assert (tmp_path / "model.report.1.html").read_text() == "mine"
    assert not {file.suffix for file in cache_root().rglob("*")} & IMAGE_SUFFIXES


def test_images_in_memory_teach_as_files_do_and_are_known_again(few, options, tmp_path):
    data = write(few, tmp_path / "data", train=slice(4))
    settings = [*options, *PLAIN]
    filed, held = (fewshot.adapt(own, overrides=settings) for own in (data, pairs(few, slice(4))))
    assert held.classes == filed.classes
    torch.testing.assert_close(*(m.model.bank.means().supports for m in (held, filed)))
    assert filed.evaluate(pairs(few, slice(6))).scores["images"] == 2
    assert held.evaluate(write(few, tmp_path / "test", test=slice(6))).scores["images"] == 2


@pytest.mark.parametrize(
    ("boxes", "cause"),
    [
        ([[0.1, 0.1, 0.5, 0.5]], "fractions"),
        ([[20, 20, 8, 8]], "widths and heights"),
        ([[1, 2, 3]], "in fours"),
        ([[1, 2, 3, float("nan")]], "finite"),
        ([["a", 2, 3, 4]], "not numbers"),
    ],
)
def test_doubtful_boxes_in_memory_are_refused(boxes, cause):
    with pytest.raises(DapeError, match=f"cat boxes of image 0 .*{cause}"):
        read_examples([(np.zeros((40, 40, 3), np.uint8), {"cat": boxes})])


def test_complete_labels_leave_nothing_in_doubt(few, options, monkeypatch):
    doubts, trusted = [], IgnoreRegions.trusted_tokens

    def spy(self, grid):
        doubts.append(not (result := trusted(self, grid)).all())
        return result

    monkeypatch.setattr(IgnoreRegions, "trusted_tokens", spy)
    for complete in (False, True):
        doubts.clear()
        settings = [*options, "ADAPT.DOUBT_LEVEL", "0.001"]
        fewshot.adapt(pairs(few, slice(3)), complete=complete, overrides=settings)
        assert {*doubts} == {not complete}


def test_an_image_with_a_crowd_or_an_undrawn_box_is_not_complete():
    one, crowd = make_annotation([0, 0, 9, 9], 0), make_annotation([0, 0, 5, 5], 1, iscrowd=1)
    other = one | {"category_id": 1}
    boxes = [[one] * 3, [other], [other, crowd]]
    size = {"height": 9, "width": 9}
    records = [{"image_id": i, "annotations": own, **size} for i, own in enumerate(boxes)]
    for shots, expected in [(None, [True, True, False]), (2, [False, True, False])]:
        chosen = choose_examples(Dataset(("a", "b"), records), "data", shots, 0, complete=True)
        assert [record["complete"] for record in chosen.records] == expected


def test_suggestions_favour_full_images_and_rare_classes_but_no_repeated_view():
    views = np.eye(4)
    cases = {"full": ([8, 0], 0), "again": ([7, 0], 0), "other": ([3, 0], 1), "rare": ([0, 1], 2)}
    cases["empty"] = ([0, 0], 3)
    candidates = [Candidate(name, np.array(n), views[view]) for name, (n, view) in cases.items()]
    assert choose(candidates, np.array([1, 1]), 3) == ["full", "rare", "other"]
    assert choose(candidates, np.array([30, 0]), 1) == ["rare"]
    assert sorted(choose(candidates, np.zeros(2), 9)) == sorted(cases)


def test_suggested_images_are_new_and_go_back_into_adapt(few, options, tmp_path):
    data = write(few, tmp_path / "data", train=slice(9))
    settings = [*options, *PLAIN, "TEST.SCORE_THRESH", "0.01"]
    (model := fewshot.adapt(data, overrides=settings)).save(tmp_path / "model")
    (data / "images/broken.jpg").write_text("no image")
    new = [data / "images" / Path(record["file_name"]).name for record in few.records[9:]]
    Image.open(new[0]).save(converted := new[0].with_suffix(".webp"))
    new[0].unlink()
    words = ["suggest", tmp_path / "model", data / "images", "--out", tmp_path / "next"]
    assert CliRunner().invoke(app, [*map(str, words)]).exit_code == 0
    written = read_data(tmp_path / "next").records
    assert {Path(record["file_name"]).stem for record in written} == {file.stem for file in new}
    for record in written:  # the converted one is now a JPEG, so its source is asked
        (source,) = (data / "images").glob(f"{Path(record['file_name']).stem}.*")
        boxes = np.reshape([*map(xyxy, record["annotations"])], (-1, 4))
        assert boxes == pytest.approx(model.predict(source).pred_boxes.tensor.numpy(), abs=0.02)
    assert any(record["annotations"] for record in written)

    model = fewshot.adapt(tmp_path / "next", base=tmp_path / "model", overrides=BRIEF_ADAPT)
    with pytest.raises(DapeError, match="new to the model"):
        model.suggest(data / "images", 1, tmp_path / "again")
    with pytest.raises(DapeError, match="learned from all"):
        model.evaluate([(converted, {few.classes[0]: [[0, 0, 9, 9]]})])


def test_a_yolo_folder_validates_only_on_labelled_images_of_its_own(few, options, tmp_path):
    def add(part, indices, labelled=True):
        for index in indices:
            for kind in ("images", "labels"):
                (tmp_path / part / kind).mkdir(parents=True, exist_ok=True)
            shutil.copy(few.records[index]["file_name"], tmp_path / part / f"images/{index}.jpg")
            if labelled:
                (tmp_path / part / f"labels/{index}.txt").write_text("0 0.5 0.5 0.3 0.3")

    def validated(val):
        lines = f"train: train/images\nval: {val}/images\ntest: test/images\nnames: [a]"
        (tmp_path / "data.yaml").write_text(lines)
        held = own_validation(tmp_path / "data.yaml", None, ["a"], ())
        return held and sorted(Path(r["file_name"]).stem for r in held.dataset.records)

    add("train", [0, 1]), add("valid", [2, 3]), add("valid", [4], False), add("test", [3, 5])
    assert validated("valid") == ["2"]
    assert validated("train") is None
    shutil.rmtree(tmp_path / "valid/images")
    assert validated("valid") is None


def test_validation_of_some_classes_says_so_and_leaves_a_base_s_threshold(few, options, tmp_path):
    fewshot.adapt(pairs(few, slice(3)), overrides=[*options, *PLAIN]).save(tmp_path / "old")
    more, val = ([(x, {"new": [[9, 9, 60, 60]]})] for x, _ in pairs(few, slice(3, 5)))
    model = fewshot.adapt(more, val=val, base=tmp_path / "old", overrides=[*BRIEF_ADAPT, *PLAIN])
    assert f"do not name {few.classes[0]}" in str(model.report)
    assert CHOSEN not in model.report.notes
