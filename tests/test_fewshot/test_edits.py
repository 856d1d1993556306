"""An edit to code reruns the stages that can run it, and no others."""

import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from builders import BRIEF, SMALL_VIT, changed_stages, config

from dape_d2 import DapeError
from dape_d2.data.mapper import Mapper, _code_hash
from dape_d2.utils import code
from dape_d2.utils.files import cache_root
from fewshot.report.formats import to_markdown
from fewshot.report.layouts import build_table
from fewshot.report.record import read_outcomes
from fewshot.report.rows import aggregate

ROOT = Path(__file__).parents[2]
OWN = """
import own_helper
from fewshot.methods.finetune import Finetune
from own_helper import in_base

STEPS = 5

class Own(Finetune):
    def add_config(self, cfg):
        cfg.ADAPT.OWN = 1

    def train_base(self, cfg, base):
        in_base(cfg)

    def adapt(self, cfg, base_model, shots):
        own_helper.on_shots(STEPS)

METHOD = Own()
"""
HELPER = """
SCALES = {"a": 1}
SCALES["b"] = 2
def in_base(cfg): return 10 * SCALES["b"]
def on_shots(steps): return 20
"""


@pytest.fixture
def edit(monkeypatch):
    """Makes the planner see a file with one change."""
    read = Path.read_bytes

    def apply(file, old, new):
        assert old in file.read_text()
        text = file.read_text().replace(old, new).encode()
        monkeypatch.setattr(Path, "read_bytes", lambda path: text if path == file else read(path))
        code._statements.cache_clear()

    yield apply
    code._statements.cache_clear()


@pytest.fixture
def own(sweep, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "own_helper.py").write_text(HELPER)
    (tmp_path / "own.py").write_text(OWN)
    yield replace(sweep, methods=[tmp_path / "own.py"])
    del sys.modules["own"], sys.modules["own_helper"]


def after(sweep, edit, *change):
    assert sweep.stages
    edit(*change)
    return changed_stages(sweep, replace(sweep))


@pytest.mark.parametrize(
    ("method", "file", "old", "new", "expected"),
    [
        ("lora", "fewshot/methods/lora.py", "alpha / rank", "alpha", "at"),
        ("lora", "fewshot/methods/lora.py", "# Beside a", "\n# Next to a", ""),
        ("lora", "fewshot/methods/lora.py", "B starts at zero", "B begins at zero", ""),
        ("finetune", "fewshot/methods/lora.py", "alpha / rank", "alpha", ""),
        ("finetune", "fewshot/methods/method.py", "adapt.EPOCHS *", "2 * adapt.EPOCHS *", "at"),
        ("finetune", "dape_d2/losses/matchers.py", "2.0, 0.25", "3.0, 0.25", "bat"),
        ("finetune", "dape_d2/engine/solver.py", "MAX_ITER // 10", "MAX_ITER // 5", "bat"),
        ("finetune", "dape_d2/ops/simd.py", "[16]", "[15]", "bat"),
        ("finetune", "dape_d2/ops/deform_attn_triton.py", "size - 0.5", "size", "bat"),
        ("finetune", "dape_d2/modeling/backbones.py", "0, 3, 1, 2", "0, 3, 2, 1", "bat"),
        (
            "finetune",
            "dape_d2/evaluation/voc.py",
            "import numpy as np",
            "import numpy as np\n1",
            "t",
        ),
        ("finetune", "fewshot/report/rows.py", "1.96 *", "2 *", ""),
        ("coco-rcnn", "fewshot/methods/coco_rcnn/selection.py", "= 0.3", "= 0.4", "at"),
        ("class-maps", "fewshot/methods/class_maps/mosaics.py", "140, 1.3", "140, 2", "at"),
        ("class-maps", "fewshot/methods/class_maps/losses.py", "1 / 30", "1 / 20", "bat"),
        ("tfa", "fewshot/methods/tfa/sampling.py", "seeded_by_image(", "list(", "bat"),
    ],
)
def test_an_edit_to_our_code(sweep, edit, method, file, old, new, expected):
    assert after(replace(sweep, methods=[method]), edit, ROOT / file, old, new) == expected


@pytest.mark.parametrize(
    ("file", "old", "new", "expected"),
    [
        ("own.py", "STEPS = 5", "STEPS = 6", "at"),
        ("own.py", "on_shots(STEPS)", "on_shots(1)", "at"),
        ("own.py", "in_base(cfg)", "in_base(None)", "bat"),
        ("own.py", "import in_base", "import on_shots as in_base", "bat"),
        ("own_helper.py", "return 20", "return 21", "at"),
        ("own_helper.py", "return 10", "return 11", "bat"),
        ("own_helper.py", '["b"] = 2', '["b"] = 3', "bat"),
    ],
)
def test_an_edit_to_a_researchers_code(own, edit, tmp_path, file, old, new, expected):
    assert after(own, edit, tmp_path / file, old, new) == expected


@pytest.mark.parametrize(
    ("text", "old", "new"),
    [
        (
            "@LOSS_REGISTRY.register()\ndef focal(): return 1\ndef f(): LOSS_REGISTRY.get('focal')",
            "1",
            "2",
        ),
        ("from torch.optim import SGD as Opt\ndef f(): Opt()", "SGD", "AdamW"),
        ("class Net:\n    def adapt(self): return 1\ndef f(): Net().adapt()", "1", "2"),
        ("def g(): return 1\ndef f(): globals()['g']()", "1", "2"),
        ("class A:\n    def __init_subclass__(c): ...\nclass B(A): x = 1\ndef f(): A", "1", "2"),
    ],
)
def test_code_that_is_reached_by_a_detour_counts(
    tmp_path, monkeypatch, edit, request, text, old, new
):
    name = f"detour{request.node.callspec.indices['text']}"
    (file := tmp_path / f"{name}.py").write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    reached = code.Code(frozenset({code.Symbol(name, "f")}), without=frozenset({"Own.adapt"}))
    before = reached.digest()
    edit(file, old, new)
    assert reached.digest() != before


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [("modeling/frozen_vit.py", "/ 255", "/ 256"), ("data/images.py", '"white"', '"black"')],
)
def test_cached_features_do_not_outlive_the_code_that_made_them(
    shapes, edit, request, file, old, new
):
    request.addfinalizer(_code_hash.cache_clear)
    for count in (1, 2):
        _code_hash.cache_clear()
        Mapper.from_config(config(*SMALL_VIT, name="lite.yaml"), False)(shapes.records[0])
        assert len(list(cache_root().glob("features/*"))) == count
        edit(ROOT / "dape_d2" / file, old, new)


def test_a_researchers_training_may_read_the_settings_of_testing(own):
    assert (
        changed_stages(own, replace(own, overrides=[*BRIEF, "TEST.SCORE_THRESH", "0.9"])) == "bat"
    )


def test_a_methods_own_base_training_follows_its_settings(own):
    assert changed_stages(own, replace(own, overrides=[*BRIEF, "ADAPT.OWN", "2"])) == "bat"


def test_a_job_refuses_code_that_was_edited_while_it_waited(sweep, edit):
    assert sweep.stages
    edit(ROOT / "dape_d2/engine/solver.py", "// 10", "// 5")
    assert "edited while it waited" in sweep.run()[0].error


def test_runs_of_other_code_stay_apart_and_a_kept_base_is_named(sweep, edit):
    sweep = replace(sweep, seeds=[0])
    (first,), base = sweep.run(), sweep.runs[0].base.folder
    edit(ROOT / "dape_d2/engine/solver.py", "// 10", "// 5")
    (edited,) = replace(sweep, seeds=[1]).run()
    (kept,) = replace(sweep, base=base).run()
    assert [run.conditions.base for run in (first, edited, kept)] == ["trained", "trained", "kept"]
    assert kept.base_checkpoint == first.base_checkpoint
    rows = aggregate(read_outcomes([sweep.out]))
    assert [row["runs"] for row in rows] == [1, 1, 1]
    text = to_markdown([build_table(rows, "grid")])
    assert first.conditions.code[:8] in text and edited.conditions.code[:8] in text
    assert f"kept, not trained by this code: {first.base_checkpoint[:8]}" in text

    with pytest.raises(DapeError, match="is a DAPE, but tfa starts from a FasterRCNN"):
        replace(sweep, base=base, methods=["tfa"]).run()
    adapted = shutil.copytree(sweep.stages[0].parents[1].folder / "model", sweep.out / "adapted")
    with pytest.raises(DapeError, match="trained on the novel classes"):
        replace(sweep, base=adapted).run()
