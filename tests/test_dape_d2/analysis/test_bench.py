import json

import pytest
from PIL import Image
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.testing import assert_close
from typer.testing import CliRunner

from dape_d2.analysis.bench.measure import SYSTEMS, Subject, summarise
from dape_d2.analysis.bench.workload import Workload
from dape_d2.analysis.stored_memory import plot_stored_memory
from dape_d2.data.formats.coco import to_coco
from dape_tools.cli import app

peer = pytest.importorskip("dape_d2.analysis.bench.transformers")
dape = SYSTEMS["dape"]()
SMALL = Workload(height=224, width=256, batch=1, objects=2, device="cpu")


def test_medians_and_ratios():
    runs = {
        Subject("training", "transformers", "fp32"): [(8, 2**30), (6, 2**32), (100, 2**32)],
        Subject("training", "dape", "bf16"): [(2, 2**30)],
    }
    keys = ("seconds", "speedup", "peak_gib", "memory_ratio")
    assert [[row[key] for key in keys] for row in summarise(runs)] == [
        [8, 1, 4, 1],
        [2, 4, 1, 0.25],
    ]


def test_both_attention_jobs_compute_the_same_gradients():
    ours, theirs = (system.attention(SMALL, "fp32")() for system in (dape, peer))
    assert_close((ours[0], ours[2]), (theirs[0], theirs[2]), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("system", [dape, peer])
@pytest.mark.slow
def test_training_job_is_a_whole_step(system):
    steps = []
    with register_optimizer_step_post_hook(lambda optimizer, *_: steps.append(optimizer)):
        system.training(SMALL, "fp32")()
    (optimizer,) = steps
    assert 40e6 < sum(parameter.numel() for parameter in optimizer.state) < 50e6


@pytest.mark.slow
def test_command_reports_both_systems():
    arguments = ["bench", "--size", "64x64", "--tasks", "attention", "--repeats", "1", "--json"]
    rows = json.loads(CliRunner().invoke(app, arguments, catch_exceptions=False).stdout)
    assert [(row["system"], row["task"]) for row in rows] == [
        ("transformers", "attention"),
        ("dape", "attention"),
    ]


def test_stored_memory_is_linear_for_lrpe_and_quadratic_for_the_full_encoding(tmp_path):
    full, low_rank = plot_stored_memory(tmp_path / "memory.png", [150, 450]).values()
    assert 2.5 < low_rank[1] / low_rank[0] < 3.01
    assert full[1] / full[0] > 7
    assert Image.open(tmp_path / "memory.png").format == "PNG"


def test_a_task_that_dies_does_not_cost_the_rows_before_it(monkeypatch):
    def interleave(workload, systems, subjects, repeats):
        if subjects[0].task == "training":
            raise MemoryError
        return {subject: [(1, 1)] for subject in subjects}

    monkeypatch.setattr("dape_d2.analysis.bench.measure._interleave", interleave)
    result = CliRunner().invoke(app, ["bench", "--json"], catch_exceptions=False)
    assert result.exit_code == 1
    assert {row["task"] for row in json.loads(result.stdout.partition("Error")[0])} == {"inference"}


@pytest.mark.slow
def test_command_times_what_users_do_with_their_data(shapes, tmp_path):
    (file := tmp_path / "data.json").write_text(
        json.dumps(to_coco(shapes.select(shapes.classes[:1]), tmp_path))
    )
    words = ["--systems", "class-maps", "--size", "128x128", "--repeats", "1", "--json"]
    result = CliRunner().invoke(app, ["bench", "--data", str(file), *words], catch_exceptions=False)
    tasks = [row["task"] for row in json.loads(result.stdout) if row["seconds"] > 0]
    assert tasks == ["adapt", "predict", "video", "exported"]
