import json
import os
import re
import subprocess
import sys
from functools import partial
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from builders import BRIEF, CPU_FP32, config, random_model, write_coco, write_voc
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data.datasets import register_coco_instances
from typer import BadParameter
from typer.testing import CliRunner

from dape_d2.data.dataset import Dataset, data_root
from dape_d2.data.formats.coco import to_coco
from dape_d2.data.formats.voc import VOC_CLASSES
from dape_d2.data.mapper import ground_truth
from dape_d2.engine.inference import evaluate
from dape_d2.evaluation import voc07_average_precision
from dape_d2.utils.structures import xyxy_to_cxcywh
from dape_d2.weights import save_model
from dape_tools import train_net
from dape_tools.arguments import parse_seeds, parse_sweep
from dape_tools.cli import app
from fewshot.protocol import coco
from fewshot.protocol.registry import BENCHMARKS

TOOLS = Path(__file__).parents[2] / "tools"


def run(*command):
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, env=environment)


def test_arguments():
    assert parse_sweep([]) == ([1], [10], [])
    assert parse_sweep(["5shot", "SEED", "1"]) == ([1], [5], ["SEED", "1"])
    assert parse_sweep(["split1,3", "1,2,10shot"]) == ([1, 3], [1, 2, 10], [])
    assert parse_seeds("7,0-2,1") == [7, 0, 1, 2]


@pytest.mark.parametrize("words", [["1", "10shot"], ["split1", "0shot"], ["10shot", "split1"]])
def test_bad_sweep_arguments(words):
    with pytest.raises(BadParameter):
        parse_sweep(words)


@pytest.mark.parametrize("text", ["", "3-1", "a", "0-99999999999"])
def test_bad_seeds(text):
    with pytest.raises(BadParameter):
        parse_seeds(text)


def demo_command(folder, *overrides):
    return [TOOLS / "run_fsod.sh", "demo", *overrides, "--seeds", "0", "--json", "--out", folder]


@pytest.mark.slow
def test_demo_learns(tmp_path):
    result = run(*demo_command(tmp_path / "out"))
    assert result.returncode == 0, result.stderr
    (row,) = json.loads(result.stdout)
    assert row["bAP50"]["mean"] >= 70
    assert row["nAP50"]["mean"] >= 50


def test_demo_runs_offline_and_a_rerun_trains_nothing(tmp_path):
    command = demo_command(tmp_path / "out", *BRIEF)
    first, second = run(*command), run(*command)
    assert first.returncode == 0, first.stderr
    (row,) = json.loads(first.stdout)
    assert (row["method"], row["split"], row["shots"], row["runs"]) == ("finetune", 1, 10, 1)
    assert f"{row['nAP50']['mean']:.1f}" in next(tmp_path.glob("out/table_*.md")).read_text()
    assert len(list(tmp_path.glob("out/**/pictures/*.jpg"))) == 8
    assert "eta:" in first.stderr
    assert "Warning" not in first.stderr
    assert "Traceback" not in first.stderr
    assert second.stdout == first.stdout
    assert "Running" not in second.stderr


def test_missing_data_prints_one_message():
    result = run(TOOLS / "run_fsod.sh", "voc", "split1", "10shot")
    assert result.returncode == 1
    assert result.stderr.startswith("Error: The benchmark voc needs")
    assert result.stdout == ""


@pytest.fixture
def small_voc():
    for image_set in ("trainval", "test"):
        images = {f"{image_set}{name}": [(name, 0, 5, 5, 40, 30)] for name in VOC_CLASSES}
        write_voc(data_root() / "VOC2007", image_set, images)


def test_shots_and_dry_run(small_voc, tmp_path):
    file, out = tmp_path / "shots.json", tmp_path / "out"
    CliRunner().invoke(app, ["shots", "voc07", "split2", "1shot", "--out", str(file)])
    content = json.loads(file.read_text())
    assert len(content["annotations"]) == 20
    assert content["categories"][15]["name"] == "aeroplane"
    assert content["images"][0]["file_name"] == "VOC2007/JPEGImages/trainvalaeroplane.jpg"

    arguments = ["fsod", "voc07", "1shot", "--preset", "tiny", "--dry-run", "--out", str(out)]
    assert CliRunner().invoke(app, arguments).stdout.count("to do") == 1 + 10 * 3
    assert not out.exists()


def test_train_net_on_detectron2s_voc_names(small_voc, tmp_path):
    options = ["SOLVER.MAX_ITER", 2, "OUTPUT_DIR", tmp_path / "out"]
    options += ["DATASETS.TRAIN", "('voc_2007_trainval',)", "DATASETS.TEST", "('voc_2007_test',)"]
    result = run(sys.executable, TOOLS / "train_net.py", "--config-file", "tiny.yaml", *options)
    assert result.returncode == 0, result.stderr
    assert "AP50-tvmonitor" in json.loads(result.stdout)["voc_2007_test"]["bbox"]


@pytest.mark.slow
def test_train_net_on_tfas_names_with_two_processes(small_voc, tmp_path, request):
    options = [TOOLS / "train_net.py", "--config-file", "tiny.yaml"]
    settings = ["SOLVER.MAX_ITER", 2, "OUTPUT_DIR", tmp_path / "out", "TEST.IMS_PER_BATCH", 1]
    settings += ["DATASETS.TRAIN", "('voc_2007_trainval_all1',)"]
    settings += ["DATASETS.TEST", "('voc_2007_test_novel1', 'voc_2007_test_all1')", *CPU_FP32]
    # Large anchors and every query-class pair, so that an untrained model scores above zero.
    settings += ["MODEL.DAPE.ANCHOR_SIZE", 0.5, "TEST.DETECTIONS_PER_IMAGE", 2000]
    settings += ["MODEL.DAPE.NUM_QUERIES", 100, "INPUT.MIN_SIZE_TEST", 48, "SOLVER.BASE_LR", 1e-5]
    joint = run(sys.executable, *options, "--num-gpus", 2, *settings)
    assert joint.returncode == 0, joint.stderr
    assert re.fullmatch(r"(\[\d\d:\d\d:\d\d\] .*\n)+", joint.stderr)  # only our own log
    novel, everything = (scores["bbox"] for scores in json.loads(joint.stdout).values())
    assert novel["AP50"] == everything["nAP50"]
    assert everything["bAP50"] > 0
    for catalog, name in product(
        (DatasetCatalog, MetadataCatalog), ("test_novel", "test_all", "trainval_all")
    ):
        request.addfinalizer(partial(catalog.remove, f"voc_2007_{name}1"))
    alone = CliRunner().invoke(
        app, ["train", *map(str, [*options[1:], "--eval-only", "--resume", *settings])]
    )
    assert json.loads(alone.stdout)["voc_2007_test_all1"]["bbox"] == pytest.approx(everything)


def test_a_sweep_of_cocos_layout_reports_failures_and_sizes(tmp_path):
    folder, ids = data_root() / "coco", list(coco.NAMES)
    for part in ("train2017", "val2017"):
        images = {f"{part}{index}.jpg": ids[index::20] for index in range(20)}
        write_coco(folder / f"annotations/instances_{part}.json", images, coco.NAMES, folder / part)
    command = [
        "fsod",
        "coco17",
        "1shot",
        "--preset",
        "tiny",
        "--seeds",
        "0",
        "--out",
        tmp_path / "out",
    ]
    failed = invoke(*command, *BRIEF, "ADAPT.LR_FACTORS", "[['misspelt', 0]]")
    assert failed.exit_code == 1
    assert "0 (1 failed)" in failed.stdout
    (row,) = json.loads(invoke(*command, "--json", "--setting", "novel", *BRIEF).stdout)
    assert (len(row["per_class"]), row["bAP"]["mean"], row["nAPl"]["mean"]) == (20, None, None)
    assert row["nAPs"] == row["nAP"]


def test_eval_only_reproduces_the_scores_after_training(shapes, tmp_path, capsys, request):
    (file := tmp_path / "shapes.json").write_text(json.dumps(to_coco(shapes)))
    register_coco_instances("shapes", {}, str(file), "/")
    for catalog in (DatasetCatalog, MetadataCatalog):
        request.addfinalizer(lambda catalog=catalog: catalog.remove("shapes"))
    out = tmp_path / "out"
    options = [
        "DATASETS.TRAIN",
        "['shapes']",
        "DATASETS.TEST",
        "['shapes']",
        "OUTPUT_DIR",
        str(out),
    ]
    options += ["SOLVER.MAX_ITER", "20", "TEST.EVAL_PERIOD", "10"]

    def scores(*arguments):
        train_net.main(["--config-file", "configs/tiny.yaml", *arguments])
        return json.loads(capsys.readouterr().out)["shapes"]["bbox"]

    expected = scores(*options)
    assert expected["AP50"] > 0
    assert scores("--eval-only", "--resume", *options) == expected
    assert scores("--eval-only", *options, "MODEL.WEIGHTS", str(out / "model")) == expected
    with pytest.raises(SystemExit, match="no weights to evaluate"):
        scores("--eval-only", *options)


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture
def small_demo(shapes, monkeypatch):
    test = Dataset(shapes.classes, shapes.records[:4])
    benchmark = SimpleNamespace(test=test, metric=voc07_average_precision)
    monkeypatch.setitem(BENCHMARKS, "demo", lambda: benchmark)
    return benchmark


def test_heads_ends_with_the_models_own_score(small_demo, tmp_path):
    cfg = config(name="fewshot/sparse-rcnn_tiny.yaml", classes=small_demo.test.classes)
    cfg.MODEL.PRECISION = "fp32"
    model = random_model(cfg)
    # Proposals on the objects, so that an untrained model scores above zero.
    boxes = torch.cat([ground_truth(record).gt_boxes.tensor for record in small_demo.test.records])
    model.proposal_boxes.data[: len(boxes)] = xyxy_to_cxcywh(boxes / 128)
    for head in model.heads:
        head.box_head.weight.data *= 0.1
    save_model(model, cfg, tmp_path)
    rows = json.loads(invoke("heads", tmp_path, "demo", "--json").stdout)
    expected = evaluate(cfg, model, small_demo.test, small_demo.metric).evaluate()["bbox"]
    assert [row["head"] for row in rows] == [1, 2, 3]
    assert 0 < rows[2]["AP"] == expected["AP"] != rows[0]["AP"]
    assert rows[0]["degraded"] is None
    assert 0 < rows[1]["degraded"] <= 100
    assert "degraded" in invoke("heads", tmp_path, "demo").stdout
    assert "not a DAPE" in invoke("plot", "queries", tmp_path, "demo", "--out", "q.png").output


def test_query_plot_never_replaces_a_file(small_demo, tmp_path):
    cfg = config(classes=small_demo.test.classes)
    save_model(random_model(cfg), cfg, tmp_path)
    command = ("plot", "queries", tmp_path, "demo", "--out", tmp_path / "queries.svg")
    assert "With SQS" in invoke(*command).stdout
    assert "<svg" in (tmp_path / "queries.svg").read_text()
    assert "exists" in invoke(*command).output
    assert "not a Sparse" in invoke("heads", tmp_path, "demo").output
