import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from builders import BRIEF_ADAPT, config, random_model
from typer.testing import CliRunner

import fewshot
from dape_d2 import DapeError
from dape_d2.data.dataset import Dataset, make_annotation
from dape_d2.data.formats.coco import to_coco
from dape_d2.data.images import IMAGE_SUFFIXES
from dape_d2.data.loader import NEGATIVE
from dape_d2.engine.trainer import Trainer
from dape_d2.predict.pictures import JPEG_QUALITY
from dape_d2.utils.files import cache_root, hash_file, image_marks
from dape_d2.weights import read_weights, save_model
from dape_tools.cli import app
from fewshot.config import load_config
from fewshot.methods.class_maps.space import unit
from fewshot.own_data import adaptation
from fewshot.own_data.efforts import EFFORTS
from fewshot.own_data.examples import choose_examples
from fewshot.own_data.settings import (
    CROSS_DOMAIN,
    IN_DOMAIN,
    recipe_for,
    schedule_for,
    settings_for,
)
from fewshot.protocol import demo


def write(dataset, classes, file, ids):
    content = to_coco(dataset.select(classes), file.parent)
    for category, id_ in zip(content["categories"], ids):
        category["id"] = id_
    for annotation in content["annotations"]:
        annotation["category_id"] = ids[annotation["category_id"] - 1]
    file.write_text(json.dumps(content))
    return file


@pytest.fixture
def data(shapes, tmp_path):
    return write(shapes, shapes.classes[2:5], tmp_path / "data.json", [0, 7, 42])


def test_a_saved_model_predicts_the_same_without_its_data(shapes, data, options, tmp_path):
    model = fewshot.adapt(data, shots=2, overrides=[*options, "ADAPT.MOSAIC_MEGAPIXELS", "0.0"])
    image = shapes.records[0]["file_name"]
    assert (model.classes, model.class_ids) == (shapes.classes[2:5], (0, 7, 42))
    assert (model.model.bank.sources >= 0).sum(1).tolist() == [2, 2, 2]
    model.save(tmp_path / "model")
    data.unlink()
    before, after = (m.predict(image, 0) for m in (model, fewshot.load(tmp_path / "model")))
    assert len(before) > 0
    assert torch.equal(after.scores, before.scores)
    assert torch.equal(after.pred_boxes.tensor, before.pred_boxes.tensor)
    assert set(read_weights(tmp_path / "model").trained_on) == set(shapes.classes[:5])


def test_the_command_repeats_and_never_overwrites(data, options, tmp_path):
    def run(name, seed):
        words = ["adapt", str(data), "--out", str(tmp_path / name), "--shots", "2", "--seed", seed]
        code = CliRunner().invoke(app, [*words, *options]).exit_code
        return code, (tmp_path / name / "model.safetensors").read_bytes()

    (_, first), again, other, onto = run("a", "0"), run("b", "0"), run("c", "1"), run("a", "1")
    assert again == (0, first)
    assert other[1] != first
    assert onto == (1, first)


def test_added_classes_leave_the_old_ones_as_they_were(shapes, data, options, tmp_path):
    fewshot.adapt(data, shots=2, overrides=options).save(tmp_path / "old")
    more = write(shapes, shapes.classes[5:7], tmp_path / "more.json", [7, 8])
    grown = fewshot.adapt(more, shots=2, base=tmp_path / "old", overrides=BRIEF_ADAPT)
    assert (grown.classes, grown.class_ids) == (shapes.classes[2:7], (0, 7, 42, 43, 44))
    assert grown.cfg.MODEL.DAPE.NUM_QUERIES == 48
    old, new = read_weights(tmp_path / "old").tensors, grown.model.state_dict()
    assert new["encoder.filters"][3:].any()
    assert new.pop("learning").tolist() == [False] * 3 + [True] * 2
    for key, tensor in new.items():
        assert torch.equal(tensor.flatten()[: old[key].numel()], old[key].flatten()), key


def test_boxes_of_a_known_class_go_on_teaching_it(shapes, data, options, tmp_path):
    fewshot.adapt(data, shots=2, overrides=options).save(tmp_path / "old")
    more = write(shapes, shapes.classes[3:4], tmp_path / "more.json", [1])
    model = fewshot.adapt(more, shots=3, seed=1, base=tmp_path / "old", overrides=BRIEF_ADAPT)
    assert (model.classes, model.class_ids) == (shapes.classes[2:5], (0, 7, 42))
    assert model.model.bank.counts.tolist() == [2, 5, 2]
    old, new = read_weights(tmp_path / "old").tensors, model.model.state_dict()
    same = [torch.equal(a, b) for a, b in zip(old["encoder.filters"], new["encoder.filters"])]
    assert same == [True, False, True]


@pytest.mark.parametrize(("shots", "whole"), [(1, False), (2, True)])
def test_as_many_boxes_of_every_class_as_the_base_had_train_the_whole_head(
    data, options, tmp_path, monkeypatch, shots, whole
):
    monkeypatch.setattr(adaptation, "recipe_for", lambda *_: CROSS_DOMAIN)
    (old := fewshot.adapt(data, 2, overrides=options)).save(tmp_path / "old")
    new = fewshot.adapt(data, shots, seed=1, base=tmp_path / "old", overrides=BRIEF_ADAPT)
    pairs = zip(old.model.decoder.parameters(), new.model.decoder.parameters())
    assert any(not torch.equal(*pair) for pair in pairs) == whole


def test_a_stopped_run_resumes_and_leaves_no_piece_of_an_image(
    data, options, tmp_path, monkeypatch
):
    options = [*options, "ADAPT.MAX_ITER", "4", "SOLVER.CHECKPOINT_PERIOD", "1"]
    fewshot.adapt(data, 2, overrides=options, out=tmp_path / "whole")
    taken, run_step = [], Trainer.run_step

    def step(trainer):
        taken.append(trainer.iter)
        if len(taken) == 3:
            raise KeyboardInterrupt
        run_step(trainer)

    monkeypatch.setattr(Trainer, "run_step", step)
    with pytest.raises(KeyboardInterrupt):
        fewshot.adapt(data, 2, overrides=options, out=tmp_path / "resumed")
    assert not {file.suffix for file in cache_root().rglob("*")} & IMAGE_SUFFIXES
    fewshot.adapt(data, 2, overrides=options, out=tmp_path / "resumed")
    assert taken == [0, 1, 2, 2, 3]
    whole, resumed = (
        {f.name: f.read_bytes() for f in (tmp_path / n).iterdir()} for n in ("whole", "resumed")
    )
    assert resumed == whole
    assert not list(cache_root().glob("adapt/*/"))


def test_a_model_that_cannot_be_saved_is_kept(data, options, tmp_path, monkeypatch):
    run_step = Trainer.run_step
    monkeypatch.setattr(Trainer, "run_step", lambda t: (tmp_path / "out").touch() or run_step(t))
    with pytest.raises(DapeError, match=r"(?s)out exists.*is kept in"):
        fewshot.adapt(data, 2, overrides=options, out=tmp_path / "out")
    monkeypatch.delattr(Trainer, "run_step")
    fewshot.adapt(data, 2, overrides=options, out=tmp_path / "other")
    assert fewshot.load(tmp_path / "other").class_ids == (0, 7, 42)


def test_empty_images_are_learned_as_background(shapes, data, options, tmp_path):
    content = json.loads(data.read_text())
    shown = {box["image_id"] for box in content["annotations"]}
    empty = [image for image in content["images"] if image["id"] not in shown]
    content["images"] = [image for image in content["images"] if image["id"] in shown]
    (without := tmp_path / "without.json").write_text(json.dumps(content))
    models = [fewshot.adapt(file, 5, overrides=options) for file in (without, data)]
    assert not torch.equal(*(model.model.encoder.filters for model in models))
    marks = image_marks(hash_file(tmp_path / image["file_name"]) for image in empty)
    assert [{*marks} <= model.model.training_images for model in models] == [False, True]


def test_every_class_with_a_box_is_learned_from_at_most_k(shapes, caplog):
    box = [0, 0, 9, 9]
    boxes = [*[make_annotation(box, 0)] * 3, make_annotation(box, 1, difficult=1)]
    records = [
        {"image_id": index, "height": 9, "width": 9, "annotations": [], **more}
        for index, more in enumerate(
            [
                {"annotations": boxes},
                shapes.records[0] | {"image_id": 1, "annotations": []},
                {"unlabelled": True},
                {"file_name": "gone.jpg"},
            ]
        )
    ]
    chosen = choose_examples(Dataset(("a", "hard", "none"), records), "data", shots=2, seed=0)
    assert chosen.counts() == {"a": 2, "hard": 1}
    assert [(r["image_id"], "negative" in r) for r in chosen.records] == [(0, False), (1, True)]
    assert "gone.jpg" in caplog.text
    assert "for want of a usable box: none" in caplog.text


def test_limits_follow_the_labels():
    crowd = [make_annotation([10 * i, 0, 10 * i + 9, 90], 0) for i in range(400)]
    others = [make_annotation([0, 0, 9, 85], 1), make_annotation([0, 0, 9, 20], 2)]
    record = {"height": 500, "width": 4000, "annotations": [*crowd, *others]}
    cfg = load_config(IN_DOMAIN, settings_for(Dataset(("person", "seated", "helmet"), [record])))
    assert (cfg.MODEL.DAPE.NUM_QUERIES, cfg.TEST.DETECTIONS_PER_IMAGE) == (800, 804)
    assert cfg.TEST.COINCIDING_CLASSES == [["person", "seated"]]


def test_no_effort_takes_no_step_and_high_effort_more_mosaics(shapes, data, options, monkeypatch):
    steps, run_step = [], Trainer.run_step
    monkeypatch.setattr(Trainer, "run_step", lambda t: steps.append(t.iter) or run_step(t))
    pairs = zip(options[::2], options[1::2])
    plain = [word for pair in pairs if not pair[0].startswith("ADAPT") for word in pair]
    model = fewshot.adapt(data, 2, effort="none", overrides=plain)
    assert not steps
    assert len(model.predict(shapes.records[0]["file_name"], 0)) > 0
    usual, high = load_config(CROSS_DOMAIN), load_config(CROSS_DOMAIN)
    EFFORTS["high"].scale_work(high, [], tiled=False)
    assert high.ADAPT == usual.ADAPT | {"MOSAIC_MEGAPIXELS": 4 * usual.ADAPT.MOSAIC_MEGAPIXELS}
    with pytest.raises(DapeError, match="none, normal, high"):
        fewshot.adapt(data, effort="low")


def test_a_start_without_a_refiner_gets_no_untrained_one(data, options, tmp_path):
    parts = ["CLASS_MAPS.REFINER", "False"]
    fewshot.adapt(data, 2, overrides=[*options, *parts], out=tmp_path / "plain")
    pairs = zip(options[::2], options[1::2])
    rest = [word for pair in pairs if pair[0] not in parts for word in pair]
    assert fewshot.adapt(data, 2, overrides=rest).model.refiner
    model = fewshot.adapt(
        data, 2, overrides=[*rest, "MODEL.WEIGHTS", str(tmp_path / "plain")]
    ).model
    assert model.refiner is None


def test_mistakes_are_named_before_any_training(shapes, data, tmp_path):
    with pytest.raises(DapeError, match=r"empty\.json has no usable box"):
        fewshot.adapt(write(shapes, [], tmp_path / "empty.json", []))
    with pytest.raises(DapeError, match=r"Use ADAPT\.BASE_LR"):
        fewshot.adapt(data, overrides=["SOLVER.BASE_LR", "0.1"])
    save_model(random_model(config()), config(), tmp_path / "dape")
    with pytest.raises(DapeError, match="cannot take on classes"):
        fewshot.adapt(data, base=tmp_path / "dape")


def scene(side, box):
    """One object and two stray clicks."""
    record = {"file_name": "", "image_id": 1, "height": side, "width": side}
    return Dataset(
        ("a",),
        [record | {"annotations": [make_annotation(b, 0) for b in (box, *[[5, 5, 6, 5]] * 2)]}],
    )


@pytest.mark.parametrize(
    ("side", "size", "shown", "tile"),
    [(500, 200, 448, 500), (4000, 1600, 448, 4000), (1000, 62.5, 560, 1000), (8000, 35, 672, 672)],
)
def test_small_objects_get_larger_inputs_and_then_tiles(side, size, shown, tile):
    words = settings_for(scene(side, [0, 0, size, size]))
    settings = dict(zip(words[::2], words[1::2]))
    assert (settings["INPUT.MAX_SIZE_TEST"], settings["TEST.TILE_SIZE"]) == (str(shown), str(tile))
    assert settings["TEST.TILES.ALWAYS"] == str(tile < side)


@pytest.mark.parametrize(("empty", "rate"), [(0, 0.0025), (2, 0.007), (10, 0.025), (50, 0.025)])
def test_filters_learn_faster_the_more_empty_images_there_are(empty, rate):
    dataset = Dataset(("a",), [{}, *[{NEGATIVE: True}] * empty])
    cfg = load_config(IN_DOMAIN, schedule_for(IN_DOMAIN, dataset, EFFORTS["normal"]))
    assert rate == pytest.approx(cfg.ADAPT.BASE_LR)


def test_only_high_effort_takes_no_shortcut():
    for name, effort in EFFORTS.items():
        words = settings_for(small := scene(1000, [0, 0, 30, 30]), effort)
        cfg = load_config(CROSS_DOMAIN, [*schedule_for(CROSS_DOMAIN, small, effort), *words])
        found = cfg.MODEL.TIMM.INT8, cfg.MODEL.TIMM.WINDOW, cfg.ADAPT.MIN_ITER
        assert found == ((False, 0, 250) if name == "high" else (True, 8, 150))
    assert not load_config(IN_DOMAIN, settings_for(scene(1000, [0, 0, 300, 300]))).MODEL.TIMM.WINDOW


def test_only_a_few_boxes_of_in_domain_things_spare_the_shared_weights(shapes, options, tmp_path):
    cfg, few = load_config(IN_DOMAIN, options), Dataset(shapes.classes, shapes.records[:10])
    model = fewshot.load(cfg.MODEL.WEIGHTS)
    model.model.bank.clear()
    few = few.select(model.classes)
    model.model.before_training(cfg, few)
    supports = model.model.bank.supports[:, 0][model.model.bank.filled]
    many = Dataset(few.classes, few.records * 100)
    clusters = {
        "known": unit(supports @ model.model.space.whitener),
        "odd": unit(torch.randn(1, 64)),
    }
    for name, vectors in clusters.items():
        model.model.space.clusters.zero_()[: len(vectors)] = vectors
        model.save(tmp_path / name)
    assert recipe_for(cfg, tmp_path / "known", few) == IN_DOMAIN
    assert recipe_for(cfg, tmp_path / "known", many) == CROSS_DOMAIN
    assert recipe_for(cfg, tmp_path / "odd", few) == CROSS_DOMAIN


def test_a_new_process_without_data_or_compiler_draws_the_same(shapes, options, tmp_path):
    folder = tmp_path / "data"
    training = demo.generate(folder, count=12, seed=5)
    data = write(training, training.classes[:3], folder / "data.json", [0, 7, 42])
    model, photo = fewshot.adapt(data, overrides=options), shapes.records[20]["file_name"]
    model.save(tmp_path / "model")
    for gone in (folder, cache_root()):
        shutil.rmtree(gone)
    words = ["predict", "model", photo, "--out", "out", "--threshold", "0"]
    command = [sys.executable, "-c", "from dape_tools.cli import main; main()", *words]
    bare = os.environ | {"PATH": "", "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(command, cwd=tmp_path, env=bare, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    (entry,) = json.loads((tmp_path / "out/predictions.json").read_text())["images"]
    found, ids = model.predict(photo, 0), dict(zip(model.classes, (0, 7, 42)))
    assert len(found) > 0
    assert [d["category_id"] for d in entry["detections"]] == [ids[n] for n in found.pred_names]
    assert [d["score"] for d in entry["detections"]] == pytest.approx(found.scores, abs=1e-6)
    model.draw(photo, found).save(tmp_path / "own.jpg", quality=JPEG_QUALITY)
    assert (tmp_path / "own.jpg").read_bytes() == (tmp_path / "out/0020.jpg").read_bytes()
