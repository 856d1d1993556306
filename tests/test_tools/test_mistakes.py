"""A user's mistake gives one message, and costs nothing that was there."""

import errno
import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from builders import config, random_model, write_coco
from typer.testing import CliRunner

import fewshot
from dape_d2 import DapeError
from dape_d2.data import dataset
from dape_d2.predict.predictor import Predictor
from dape_d2.weights import folder as model_folder
from dape_d2.weights import save_model
from dape_tools.cli import app
from dape_tools.console import command
from fewshot.heads import GENERAL_HEAD

STORED = Path(__file__).parents[1] / "stored/version_1"
RECORD = next(STORED.rglob("result.json"))
TRAIN = """train --config-file tiny.yaml DATASETS.TRAIN "['a/x.json']" SOLVER.MAX_ITER 1"""


def dape(line):
    return CliRunner().invoke(app, shlex.split(line), catch_exceptions=False)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a", "b", "torn"):
        images = {f"{index}.jpg": [1, 2, 3] for index in range(2)}
        write_coco(Path(name, "x.json"), images, {1: "a", 2: "b", 3: "c"}, Path(name))
    os.truncate("torn/1.jpg", 640)
    for image in Path("b").glob("*.jpg"):  # or they would be copies of the training images
        image.write_bytes(image.read_bytes() + b"\0")
    Path("bench.yaml").write_text("{train: a/x.json, test: b/x.json, novel: [c]}")
    texts = {"file": "x", "loop.yaml": "_BASE_: loop.yaml", "list.yaml": "- 1"}
    texts["odd/model.json"] = '{"format_version": 1, "classes": "abc", "trained_on": ""}'
    for name, score in (("odd.json", "high"), ("nan.json", float("nan"))):
        texts[name] = json.dumps(json.loads(RECORD.read_text()) | {"metrics": {"nAP": score}})
    for name, text in texts.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("adapt a --out file/model", "Cannot write file/model in"),
        ("adapt a --out b", "b exists"),
        ("export model --out file", "file exists"),
        ("predict odd a --out out", "odd/model.json is damaged"),
        ("predict missing a --out out", "missing/model.json: No such file or directory."),
        ("table odd.json", "odd.json is not a readable result record"),
        ("table nan.json", "the number NaN is not finite"),
        ("table a/0.jpg", "a/0.jpg is not a readable result record: 'utf-8' codec"),
        ("shots bench.yaml split1 1shot --out a", "a: Is a directory."),
        ("train --config-file loop.yaml", "loop.yaml is its own _BASE_"),
        ("train --config-file list.yaml", "list.yaml does not hold config keys"),
        (f"{TRAIN} DATASETS.TEST b/x.json", "DATASETS.TEST takes a list in quotes"),
        (f"{TRAIN} DATASETS.TEST [3]", "DATASETS.TEST is [3], but must list names"),
        (f"{TRAIN} SOLVER.LR_FACTORS [0.1]", "must list ['text', factor] pairs"),
        (f"{TRAIN} ADAPT.LR_FACTORS [[1,0]]", "ADAPT.LR_FACTORS is [[1, 0]]"),
        (f"{TRAIN} INPUT.MIN_SIZE_TRAIN [0]", "must list sizes in pixels"),
        (f"{TRAIN} INPUT.MIN_SIZE_TRAIN_SAMPLING range", "the two ends of its range"),
        (f"{TRAIN} SOLVER.WEIGHT_DECAY -1", "WEIGHT_DECAY is -1.0, but must be zero or more"),
        (f"{TRAIN} ADAPT.MOSAIC_MEGAPIXELS inf", "MEGAPIXELS is inf"),
        (f"{TRAIN} MODEL.MASK_ON True", "MASK_ON must be False for DAPE"),
        (f"{TRAIN} ADAPT.DECAY_AT nan", "DECAY_AT is nan"),
        (f"{TRAIN} MODEL.META_ARCHITECTURE RetinaNet", "'RetinaNet'; choose from DAPE"),
        (
            f"""{TRAIN} DATASETS.TRAIN "['torn/x.json']" DATALOADER.NUM_WORKERS 1""",
            "Error: torn/1.jpg: cannot read the image",
        ),
    ],
)
def test_one_line_names_the_cause(line, message):
    result = dape(line)
    assert (result.exit_code, result.output.count("\n")) == (1, 1)
    assert message in result.output


@pytest.mark.parametrize("allocate", [bytearray, torch.empty])
def test_running_out_of_memory_is_one_message(allocate):
    with pytest.raises(SystemExit, match="Out of memory"), command():
        allocate(2**55)


def test_a_fault_of_ours_keeps_its_traceback():
    with pytest.raises(ZeroDivisionError), command():
        divmod(1, 0)


@pytest.mark.parametrize("name", ["voc/big.xml", "yolo/data.yaml", "coco/x.json"])
def test_every_format_has_the_size_limit(name):
    Path(name).parent.mkdir()
    with open(name, "wb") as file:
        file.truncate(dataset.MAX_ANNOTATION_BYTES + 1)  # it takes no space
    assert f"{name} is over 2 GB" in dape(f"data check {Path(name).parent}").output


def test_settings_without_effect_are_named(caplog):
    config("SOLVER.NESTEROV", True, "TEST.AUG.ENABLED", True)
    assert "no effect on DAPE: SOLVER.NESTEROV, TEST.AUG.ENABLED." in caplog.text
    config("MODEL.DAPE.SQS", False, name="fewshot/class-maps_lite.yaml")
    assert "no effect on ClassMaps: MODEL.DAPE.SQS." in caplog.text


def test_a_saved_model_opens_with_settings_that_new_runs_are_refused():
    cfg = config()
    cfg.SOLVER.WARMUP_ITERS = -1
    save_model(random_model(cfg), cfg, Path("model"))
    assert fewshot.load("model").cfg.SOLVER.WARMUP_ITERS == -1
    with pytest.raises(DapeError, match="TILE_SIZE is -1"):
        fewshot.load("model", ["TEST.TILE_SIZE", "-1"])
    with pytest.raises(DapeError, match="CLUSTER_WEIGHT is -1"):
        fewshot.load(GENERAL_HEAD, ["CLASS_MAPS.CLUSTER_WEIGHT", "-1"])


def test_earlier_scores_are_kept_and_a_folder_may_be_called_2024():
    first = json.loads(dape(f"""{TRAIN} OUTPUT_DIR 2024 DATASETS.TEST "['a/x.json']" """).stdout)
    again = TRAIN.replace("train", "train --eval-only --resume", 1)
    for _ in range(2):
        second = json.loads(
            dape(f"""{again} OUTPUT_DIR 2024 DATASETS.TEST "['b/x.json']" """).stdout
        )
    kept = {file.name: json.loads(file.read_text()) for file in Path("2024").glob("scores*")}
    assert first["a/x.json"]["training_images"] == 2
    assert "training_images" not in second["b/x.json"]
    assert kept == {"scores.1.json": first, "scores.json": second}


def test_a_full_disk_leaves_no_half_model_in_the_way(monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    predictor = Predictor(cfg := config(), random_model(cfg))
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(model_folder, "write_json", fail)
        predictor.save("model")
    predictor.save("model")
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(Path, "write_bytes", fail)
        save_model(predictor.model, cfg, Path("model"))  # as resuming a finished run does
    assert fewshot.load("model").classes == ("a", "b", "c")


@pytest.mark.parametrize("stem", ["n" * 250, os.fsdecode(b"caf\xe9"), "$(a); =b"], ids=len)
def test_any_file_name_stays_as_it_is(stem):
    content = json.loads(Path("a/x.json").read_text())
    content["images"][0]["file_name"] = shutil.move("a/0.jpg", f"a/{stem}.jpg")[2:]
    Path("a/x.json").write_text(json.dumps(content))
    for _ in range(2):
        assert dape(f"shots bench.yaml split1 2shot --out '{stem}.json'").exit_code == 0
    images = json.loads(Path(f"{stem}.json").read_bytes())["images"]
    assert images[0]["file_name"] == f"a/{stem}.jpg"


def in_new_process(code, *arguments):
    words = [sys.executable, "-c", f"import sys, dape_tools.cli; {code}", *arguments]
    return subprocess.run(words, capture_output=True, text=True)


@pytest.mark.parametrize(
    "line",
    [
        "--help",
        "data check a",
        "shots bench.yaml split1 1shot --out shots.json",
        "eval a --predictions none.json",
        f"table {shlex.quote(str(RECORD))} --published",
    ],
    ids=lambda line: line.split()[0],
)
def test_commands_without_a_model_run_without_pytorch(line):
    Path("none.json").write_text("[]")
    code = "sys.modules['torch'] = None; dape_tools.cli.main()"
    result = in_new_process(code, *shlex.split(line))
    assert result.returncode == 0, result.stderr


def test_without_detectron2_a_command_says_how_to_get_it():
    code = "sys.modules['detectron2'] = None; dape_tools.cli.main()"
    result = in_new_process(code, "fsod", "demo")
    assert result.returncode == 1
    assert result.stderr.startswith("Error: Detectron2 is missing")
    assert "dape install-detectron2" in result.stderr


@pytest.mark.parametrize(
    ("ending", "status"), [("pass", 0), ("sys.exit()", 0), ("sys.exit(3)", 3), ("1 / 0", 1)]
)
def test_a_quick_exit_keeps_the_status_the_output_and_the_exit_handlers(ending, status):
    code = "import atexit\nwith dape_tools.console.quick_exit():\n"
    result = in_new_process(f"{code} atexit.register(print, 'b'); print('a', end=''); {ending}")
    assert (result.returncode, result.stdout) == (status, "ab\n")


def test_a_file_that_a_users_method_leaves_open_is_written():
    code = "dape_tools.cli.app = lambda: globals().update(f=open('log', 'w')) or f.write('a'); "
    in_new_process(f"{code}dape_tools.cli.main()", "fsod", "--method=mine.py")
    assert Path("log").read_text() == "a"
