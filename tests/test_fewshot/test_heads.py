import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from builders import benchmark_of, config, random_model

import fewshot
from dape_d2 import DapeError
from dape_d2.data.dataset import Dataset
from dape_d2.data.formats import read_data
from dape_d2.data.formats.voc import VOC_CLASSES
from dape_d2.engine.inference import evaluate
from dape_d2.evaluation import voc07_average_precision
from dape_d2.weights import load_weights, read_weights, save_model
from fewshot.config import load_config, load_model_config, method_config
from fewshot.heads import FOLDER, GENERAL_HEAD, shipped_head
from fewshot.pipeline.keys import same_base_recipe
from fewshot.pipeline.leaks import refuse_leaked_classes
from fewshot.pipeline.sweep import Sweep
from fewshot.protocol.demo import NOVEL
from fewshot.protocol.voc import SPLITS

HEADS = {FOLDER / f"voc07_split{number}": split.base for number, split in SPLITS.items()}


@pytest.mark.parametrize("head", HEADS, ids=lambda head: head.name)
def test_a_head_is_small_knows_only_its_classes_and_follows_the_recipe(head):
    weights = read_weights(head)
    assert (head / "model.safetensors").stat().st_size <= 8e6
    assert {x.dtype for x in weights.tensors.values() if x.is_floating_point()} == {torch.float16}
    assert set(weights.trained_on) == set(weights.classes) == set(HEADS[head])
    assert 4000 < len(weights.training_images) <= 5011
    stored, recipe = load_model_config(head), method_config("class-maps", "lite")
    assert same_base_recipe(recipe, stored)
    assert "/" not in (head / "config.yaml").read_text()


def test_the_general_head_is_small_detects_vocs_classes_and_names_all_that_it_saw():
    weights = read_weights(GENERAL_HEAD)
    assert (GENERAL_HEAD / "model.safetensors").stat().st_size <= 8e6
    assert set(weights.classes) == set(VOC_CLASSES) < set(weights.trained_on)
    assert "zebra" in weights.trained_on
    assert len(weights.training_images) > 10_000
    assert same_base_recipe(load_config("adapt/general.yaml"), load_model_config(GENERAL_HEAD))
    assert "/" not in (GENERAL_HEAD / "config.yaml").read_text()


@pytest.mark.parametrize(
    ("change", "shipped"),
    [
        ({}, True),
        ({"overrides": ["ADAPT.MIN_ITER", "5", "META.TEST_WAYS", "2"]}, True),
        ({"overrides": ["MODEL.PRECISION", "fp32"]}, True),
        ({"overrides": ["SOLVER.MAX_ITER", "5"]}, False),
        ({"retrain": True}, False),
        ({"methods": ["finetune"]}, False),
        ({"methods": ["meta-dape"]}, False),
    ],
)
def test_voc07_takes_the_given_base_unless_asked_for_another(sweep, change, shipped):
    voc = replace(sweep.benchmark, name="voc07", family="voc")
    plain = replace(sweep, benchmark=voc, preset="lite", methods=["class-maps"], overrides=[])
    changed = replace(plain, **change)
    ((method, cfg),) = changed._configs.items()
    assert changed._given_base(method, cfg, 2) == (shipped_head("voc07", 2) if shipped else None)
    assert replace(changed, benchmark=sweep.benchmark)._given_base(method, cfg, 2) is None


def test_changed_pixels_rerun_what_builds_on_a_given_base(sweep, shapes, tmp_path, monkeypatch):
    monkeypatch.setattr(Sweep, "_given_base", lambda *_: GENERAL_HEAD)
    records = [r | {"file_name": shutil.copy(r["file_name"], tmp_path)} for r in shapes.records[2:]]

    def keys():
        benchmark = benchmark_of(
            Dataset(shapes.classes, records), sweep.benchmark.test, NOVEL, tmp_path
        )
        run = replace(sweep, benchmark=benchmark).runs[0]
        return run.base.key, run.test.key

    base, test = keys()
    for record in records:
        shutil.copy(shapes.records[2]["file_name"], record["file_name"])
    assert keys()[0] == base
    assert keys()[1] != test


def test_heads_are_refused_wherever_their_classes_are_novel():
    refuse_leaked_classes(shipped_head("voc07", 1), SPLITS[1].novel, 3)
    with pytest.raises(DapeError, match=r"\['aeroplane', 'bottle', 'horse'\]"):
        refuse_leaked_classes(shipped_head("voc07", 1), SPLITS[2].novel, 1)
    with pytest.raises(DapeError, match=r"\['airplane', 'dining table'\]"):
        refuse_leaked_classes(GENERAL_HEAD, ["airplane", "okapi", "dining table"], 1)


def test_a_class_that_a_model_has_dropped_still_counts_as_seen(tmp_path):
    save_model(random_model(config()), config(), tmp_path / "first")
    second = random_model(config(classes=["x"]))
    load_weights(second, tmp_path / "first", for_training=True)
    save_model(second, config(classes=["x"]), tmp_path / "second")
    with pytest.raises(DapeError, match=r"\['b'\]"):
        refuse_leaked_classes(tmp_path / "second", ["b"], 1)


def test_the_general_head_finds_objects_in_real_photos(real_data):
    """It downloads DINOv2. The head was trained on some of these images, so this is no score."""
    folder, model = Path(real_data, "voc100"), fewshot.load(GENERAL_HEAD)
    whole = read_data(folder / "pascalvoc_format", folder / "images").including(model.classes)
    photos = Dataset(whole.classes, whole.records[:20])
    scores = evaluate(model.cfg, model.model, photos, voc07_average_precision).evaluate()
    assert scores["bbox"]["AP50"] > 60
