"""Whole jobs under the default device and precision, so on a GPU where there is one."""

import json
from dataclasses import replace

import pytest
import torch
from builders import CPU_FP32, DEVICE, FP32, SHORT
from torch.testing import assert_close
from typer.testing import CliRunner

import fewshot
from dape_d2.data.dataset import Dataset
from dape_d2.data.formats.coco import to_coco
from dape_d2.engine.trainer import Trainer
from dape_tools.cli import app
from fewshot.config import method_config
from fewshot.methods import builtin_methods
from fewshot.protocol import demo

pytestmark = pytest.mark.device


def dape(*words):
    result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def by_colour(shapes):
    records = [
        r | {"annotations": [a | {"category_id": a["category_id"] // 3} for a in r["annotations"]]}
        for r in shapes.records
    ]
    return Dataset(tuple(demo.COLOURS), records)


def test_every_method_runs_a_sweep_and_its_model_detects_the_same_on_a_cpu(sweep):
    steps = [*SHORT, "ADAPT.MAX_ITER", "2", "MODEL.ROI_HEADS.SCORE_THRESH_TEST", "0"]
    sweep = replace(sweep, methods=builtin_methods(), seeds=[0], overrides=steps)
    assert [getattr(run, "error", None) for run in sweep.run()] == [None] * len(sweep.methods)
    for stage in sweep.stages:
        folder, image = stage.parents[1].folder / "model", sweep.benchmark.test.records[0]
        here, plain = (fewshot.load(folder, options) for options in (FP32, CPU_FP32))
        assert here.model.device.type == DEVICE
        best = [model.predict(image["file_name"], 0).scores[0] for model in (here, plain)]
        assert_close(*best, atol=0.01, rtol=0)


def test_the_default_method_learns_a_class_that_base_training_never_named(tmp_path):
    train, test = (by_colour(demo.generate(tmp_path / f"{n}", n, seed=n)) for n in (100, 30))
    quick = ["SOLVER.MAX_ITER", "120", "SOLVER.BASE_LR", "0.005", "OUTPUT_DIR", str(tmp_path)]
    Trainer(method_config("class-maps", "tiny", quick), train.select(["red", "green"])).train()
    for name, data in (("train", train), ("test", test)):
        (tmp_path / f"{name}.json").write_text(json.dumps(to_coco(data.select(["blue"]), tmp_path)))

    shots, model = ["adapt", tmp_path / "train.json", "--shots", 10], tmp_path / "adapted"
    few = ["ADAPT.MOSAIC_MEGAPIXELS", 1, "ADAPT.MAX_ITER", 30]
    dape(*shots, "--base", tmp_path / "model", "--out", model, *few)
    dape("predict", model, tmp_path / "30", "--out", tmp_path / "found")
    found = ["--predictions", tmp_path / "found/predictions.json"]
    assert json.loads(dape("eval", tmp_path / "test.json", *found, "--json"))["AP50"] > 70


@pytest.mark.skipif(DEVICE == "cpu", reason="fp16 is for GPUs")
def test_fp16_training_goes_on_after_overflows(shapes, tmp_path):
    options = ["MODEL.PRECISION", "fp16", "SOLVER.MAX_ITER", "30", "OUTPUT_DIR", str(tmp_path)]
    trainer = Trainer(method_config("finetune", "tiny", options), shapes)
    before = [parameter.clone() for parameter in trainer.model.parameters()]
    trainer.train()
    assert all(parameter.isfinite().all() for parameter in trainer.model.parameters())
    assert not all(map(torch.equal, before, trainer.model.parameters()))


@pytest.mark.skipif(DEVICE == "cpu", reason="test_bench.py has the CPU's share")
def test_bench_times_every_task():
    rows = json.loads(dape("bench", "--size", "256x320", "--repeats", 1, "--json"))
    assert len({(row["task"], row["system"]) for row in rows if row["peak_gib"] > 0}) == 6
