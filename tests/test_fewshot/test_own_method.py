"""A researcher's module outside the package."""

import glob
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from builders import BRIEF

from dape_d2 import DapeError
from fewshot.config import method_config
from fewshot.methods import load_method, method_name

PAGE = (Path(__file__).parents[2] / "docs/own_method.md").read_text()
PLAIN = "from fewshot.methods.finetune import METHOD"


@pytest.fixture(autouse=True)
def own_imports(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "path_importer_cache", {})
    yield
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__") if module else "").startswith(str(tmp_path)):
            del sys.modules[name]


def dape(*words):
    command = [sys.executable, "-c", "from dape_tools.cli import main; main()", *words]
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    return subprocess.run(command, capture_output=True, text=True, env=offline)


def test_the_example_of_the_docs(shapes):
    (code,), (commands,) = (
        re.findall(f"```{kind}\n(.*?)```", PAGE, re.S) for kind in ("python", "sh")
    )
    Path("dropout.py").write_text(code + "open('imported', 'w')\n")
    shutil.copy(shapes.records[0]["file_name"], "photo.jpg")
    sweep, table, predict = (shlex.split(line)[1:] for line in commands.splitlines())

    result = dape(*sweep, *BRIEF, "--seeds", "0", "--num-gpus", "2", "--json")
    assert result.returncode == 0, result.stderr
    ours, theirs = json.loads(result.stdout)
    assert (theirs["method"], theirs["base_checkpoint"]) == ("dropout", ours["base_checkpoint"])
    assert "| dropout " in dape(*table).stdout

    (predict[1],) = glob.glob(predict[1])
    assert "RATE: 0.2" in Path(predict[1], "config.yaml").read_text()
    Path("imported").unlink()
    assert "name that module with --method" in dape(*predict[:-2]).stderr
    assert not Path("imported").exists()
    assert dape(*predict).returncode == 0
    assert Path("found/photo.jpg").exists()


def test_a_path_and_an_import_name_give_one_method():
    Path("my_lab").mkdir()
    Path("my_lab/__init__.py").touch()
    Path("my_lab/parts.py").write_text(PLAIN)
    Path("my_lab/my_way.py").write_text("from .parts import METHOD")
    assert method_name("my_lab/my_way.py") == method_name("my_lab.my_way") == "my-way"


def test_own_presets_come_before_inherited_ones():
    Path("my_way.py").write_text("from fewshot.methods.lora import METHOD")
    Path("my_way_lite.yaml").write_text("_BASE_: fewshot/lora_lite.yaml\nLORA: {RANK: 3}")
    configs = [method_config("my_way.py", preset) for preset in ("lite", "tiny")]
    assert [(cfg.LORA.RANK, cfg.LORA.ALPHA) for cfg in configs] == [(3, 16), (8, 16)]


@pytest.mark.parametrize(
    ("file", "text", "cause"),
    [
        ("empty.py", "", "must define METHOD"),
        ("meta_dape.py", PLAIN, "would pass for DAPE's own meta-dape"),
        ("random.py", PLAIN, "that names another module"),
        ("my.way.py", PLAIN, "Rename it"),
        ("missing.py", None, "no such Python file"),
        ("my_lab.missing", None, "There is no method 'my_lab.missing'"),
    ],
)
def test_mistakes_are_named(file, text, cause):
    if text is not None:
        Path(file).write_text(text)
    with pytest.raises(DapeError, match=cause):
        load_method(file)


def test_a_stage_cannot_read_a_setting_that_is_not_in_its_key(sweep):
    Path("nosy.py").write_text(
        "from fewshot.methods import Method\n"
        "class Nosy(Method):\n"
        "    def adapt(self, cfg, base_model, shots): print(cfg.LORA.RANK)\n"
        "METHOD = Nosy()"
    )
    (failure,) = replace(sweep, methods=["nosy.py"], seeds=[0]).run()
    assert failure.error == "AttributeError: LORA"
