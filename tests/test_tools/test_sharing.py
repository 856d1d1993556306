"""`predict` and `eval` as several jobs, or on several threads, give the files of one."""

import json
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from blobs import blob_predictor
from builders import CPU_FP32, SMALL_VIT, config, random_model
from clips import picture, write_mixed_inputs
from PIL import Image
from typer.testing import CliRunner

from dape_d2 import DapeError
from dape_d2.data.formats.coco import to_coco
from dape_d2.predict import assessment, predictor
from dape_d2.predict.journal import Journal
from dape_d2.predict.media import Annotator
from dape_d2.predict.outputs import plan_outputs
from dape_d2.weights import save_model
from dape_tools.cli import app
from fewshot.pipeline.local import Local
from fewshot.pipeline.shares import Shares

LOAD = partial(blob_predictor, "TEST.TILES.ALWAYS", True, masks=True)


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_mixed_inputs()
    Path("in/more").mkdir()
    Image.fromarray(picture(2)).resize((480, 300)).save("in/more/a.png")


def run(out, shares=None, draws=True):
    plan = plan_outputs([Path("in")], Path(out), ["csv"], draws)
    summary = Annotator(LOAD(), 0.5).run(plan, share=shares and shares.annotate)
    return summary, files(out)


def files(out):
    return {p.relative_to(out): p.is_dir() or p.read_bytes() for p in Path(out).rglob("*")}


@pytest.mark.parametrize(("count", "draws"), [(2, True), (3, False), (20, True)])
def test_jobs_write_the_files_of_one_process(count, draws):
    assert run("many", Shares(Local(), count, LOAD, "cpu"), draws) == run("one", draws=draws)


def test_threads_write_the_files_of_one(monkeypatch):
    expected, before = run("one"), torch.get_num_threads()
    monkeypatch.setattr(predictor, "is_small", lambda _: True)
    torch.set_num_threads(3)
    try:
        assert run("many") == expected
    finally:
        torch.set_num_threads(before)


def test_after_a_failed_job_only_that_one_runs_again():
    loads = []

    def load():
        loads.append(None)
        if len(loads) == 2:
            raise DapeError("No room.")
        return LOAD()

    with pytest.raises(DapeError, match=r"1 of 3 jobs failed.*No room"):
        run("many", shares := Shares(Local(), 3, load, "cpu"))
    assert run("many", shares) == run("one")
    assert len(loads) == 4


@pytest.mark.parametrize("entries", [1, 4, 7])
def test_a_break_while_results_are_taken_in_costs_no_work(entries, monkeypatch):
    def add(journal, record):
        if journal.path.parent.name == "many" and journal.images == entries:
            raise KeyboardInterrupt
        real(journal, record)

    real = Journal.add
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Journal, "add", add)
        run("in/many", Shares(Local(), 3, LOAD, "cpu"))
    found = run("in/many", Shares(Local(), 3, pytest.fail, "cpu"))
    shutil.rmtree("in/many")
    assert found == run("one")


def test_jobs_find_what_one_process_does(shapes):
    model, dataset = LOAD(), shapes.select(shapes.classes)
    del dataset.records[7:]
    found = Shares(Local(), 3, LOAD, "cpu").find_all(model, dataset, True)
    assert found == assessment.find_all(model, dataset) != []


def test_the_commands_run_on_two_processes(shapes, tmp_path):
    def dape(*words):
        return CliRunner().invoke(app, [*map(str, words), *CPU_FP32], catch_exceptions=False)

    cfg = config(*SMALL_VIT, name="lite.yaml", classes=shapes.classes)
    save_model(random_model(cfg), cfg, Path("model"))
    shutil.copy(shapes.records[0]["file_name"], "in/b.jpg")
    Path("data.json").write_text(json.dumps(to_coco(shapes, tmp_path)))
    scores = []
    for count in (1, 2):
        words = ["--num-gpus", count, "--classes", shapes.classes[0], "--no-pictures"]
        dape("predict", "model", "in", "--out", f"out{count}", "--threshold", 0, *words)
        scores.append(dape("eval", "data.json", "--model", "model", "--json", *words).stdout)
    assert files("out1") == files("out2") != {}
    assert json.loads(scores[0]) == json.loads(scores[1])
