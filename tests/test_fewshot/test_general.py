import json

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from typer.testing import CliRunner

import fewshot
from dape_d2 import DapeError
from dape_d2.data.dataset import Dataset, make_annotation, xyxy
from dape_d2.data.formats.coco import to_coco
from dape_d2.engine.trainer import Trainer
from dape_d2.weights import read_weights
from dape_tools.cli import app
from fewshot.general.scenes import Materials, World, _Canvas
from fewshot.general.tasks import SLOTS, draw_task, share_out
from fewshot.general.training import pretrain

BRIEF = [
    *("PRETRAIN.EDGE_STEPS", "2", "PRETRAIN.EDGE_WORLDS", "1", "PRETRAIN.WORLDS", "1"),
    *("PRETRAIN.IMAGES", "24", "PRETRAIN.REAL_TASKS", "3"),
    *("SOLVER.MAX_ITER", "4", "SOLVER.CHECKPOINT_PERIOD", "1"),
]


@settings(max_examples=12)
@given(seed=st.integers(0, 999))
def test_a_scene_repeats_and_its_boxes_lie_in_it(shapes, seed):
    materials = Materials(shapes.records[:3], [[Image.new("RGBA", (30, 50), "red")]])
    (image, boxes), again = (World((seed,), materials).scene(0) for _ in range(2))
    assert (image.tobytes(), boxes) == (again[0].tobytes(), again[1])
    for x0, y0, x1, y1 in map(xyxy, boxes):
        assert 0 <= x0 < x1 <= image.width
        assert 0 <= y0 < y1 <= image.height


def test_a_box_holds_what_is_visible_and_nothing_is_hidden_or_invisible():
    canvas = _Canvas(Image.new("RGB", (100, 100)))

    def put(colour, label, x, y):
        return canvas.put(Image.new("RGBA", (20, 20), colour), label, np.array([x, y]), False)

    assert put("white", 0, 10, 10)
    assert put("red", 1, 22, 10)
    assert not put("blue", 1, 9, 10)
    assert not put("black", 1, 60, 60)
    assert not put("white", 1, 95, 60)
    assert put("white", 0, 85, 60)
    boxes = [[10, 10, 22, 30], [22, 10, 42, 30], [85, 60, 100, 80]]
    assert canvas.annotations() == [*map(make_annotation, boxes, (0, 1, 0))]


def test_cut_outs_are_the_masked_objects(shapes):
    square = make_annotation([10, 10, 70, 70], 1, segmentation=[[10, 10, 70, 10, 70, 40, 10, 40]])
    record = shapes.records[0] | {"annotations": [square, make_annotation([0, 0, 90, 90], 0)]}
    ((cut,),) = Materials.of([Dataset(shapes.classes, [record])]).cut_outs
    assert (cut.size, cut.getchannel("A").getbbox()) == ((60, 60), (0, 0, 60, 30))


@given(seed=st.integers(0, 999))
def test_a_task_has_every_box_of_its_classes_in_its_images(shapes, seed):
    (chosen,) = share_out([shapes], 30)
    task = draw_task(chosen, np.random.default_rng(seed))
    assert len(chosen.records) <= 30
    assert 0 < len(task.classes) <= len(SLOTS)
    assert all(task.counts().values())
    whole = {record["image_id"]: record for record in shapes.select(task.classes).records}
    assert all(record == whole[record["image_id"]] for record in task.records)


def test_pretraining_resumes_and_gives_a_model_to_adapt(shapes, options, tmp_path, monkeypatch):
    files, words = [tmp_path / "first.json", tmp_path / "second.json"], [*options, *BRIEF]
    for file, classes in zip(files, (shapes.classes[3:5], shapes.classes[5:8])):
        file.write_text(json.dumps(to_coco(shapes.select(classes), tmp_path)))
    named = [word for file in files for word in ("--data", str(file))]
    result = CliRunner().invoke(app, ["pretrain", *named, "--out", str(tmp_path / "a"), *words])
    assert result.exit_code == 0, result.output

    taken, run_step = [], Trainer.run_step

    def step(trainer):
        taken.append(trainer.iter)
        if len(taken) == 5:
            raise KeyboardInterrupt
        run_step(trainer)

    monkeypatch.setattr(Trainer, "run_step", step)
    with pytest.raises(KeyboardInterrupt):
        pretrain(files, tmp_path / "b", words)
    with pytest.raises(DapeError, match="a run of other data"):
        pretrain(files[:1], tmp_path / "b", words)
    resumed, whole = map(
        read_weights, (pretrain(files, tmp_path / "b", words), tmp_path / "a/model")
    )
    assert taken == [0, 1, 0, 1, 2, 2, 3]
    assert all(torch.equal(resumed.tensors[key], x) for key, x in whole.tensors.items())

    base = read_weights(tmp_path / options[-1]).tensors
    assert torch.equal(whole.tensors["space.whitener"], base["space.whitener"])
    assert not torch.equal(whole.tensors["encoder.stem.weight"], base["encoder.stem.weight"])
    assert (tuple(whole.classes), {*whole.trained_on}) == (
        shapes.classes[3:5],
        {*shapes.classes[:8]},
    )
    model = fewshot.adapt(
        files[1], 2, overrides=[*options, "MODEL.WEIGHTS", str(tmp_path / "a/model")]
    )
    assert len(model.predict(shapes.records[0]["file_name"], 0)) > 0
