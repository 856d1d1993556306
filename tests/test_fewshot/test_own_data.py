import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from builders import CPU_FP32, SMALL_MAPS, config, random_model
from PIL import Image
from torch.testing import assert_close
from typer.testing import CliRunner

import fewshot
from dape_d2 import DapeError
from dape_d2.data.dataset import Dataset, make_annotation
from dape_d2.data.formats.coco import to_coco
from dape_d2.engine.trainer import Trainer
from dape_d2.predict.pictures import JPEG_QUALITY
from dape_d2.utils.files import cache_root
from dape_d2.weights import read_weights, save_model
from dape_tools.cli import app
from fewshot.config import load_config
from fewshot.methods.class_maps.space import unit
from fewshot.own_data.export import export_onnx
from fewshot.own_data.settings import CROSS_DOMAIN, IN_DOMAIN, recipe_for, settings_for
from fewshot.protocol import demo

BRIEF = [*CPU_FP32, "ADAPT.MAX_ITER", "2", "ADAPT.MOSAIC_MEGAPIXELS", "0.03"]
TRAINING = [*BRIEF, "INPUT.MAX_SIZE_TRAIN", "128", "INPUT.MAX_SIZE_TEST", "128"]


def write(dataset, classes, file, ids):
    content = to_coco(dataset.select(classes), file.parent)
    for category, id_ in zip(content["categories"], ids):
        category["id"] = id_
    for annotation in content["annotations"]:
        annotation["category_id"] = ids[annotation["category_id"] - 1]
    file.write_text(json.dumps(content))
    return file


@pytest.fixture(scope="module")
def options(shapes, tmp_path_factory):
    """Overrides that put a small, briefly trained head in the place of the packaged one."""
    folder = tmp_path_factory.mktemp("head")
    cfg = config(*SMALL_MAPS, *TRAINING, "OUTPUT_DIR", folder, name="fewshot/class-maps_lite.yaml")
    cfg.SOLVER.MAX_ITER = 3
    cfg.DATALOADER.FEATURE_CACHE_GB = cfg.DATALOADER.NUM_WORKERS = 0
    Trainer(cfg, shapes.select(shapes.classes[:3])).train()
    return [*SMALL_MAPS, *TRAINING, "MODEL.WEIGHTS", str(folder / "model")]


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
    more = write(shapes, shapes.classes[4:7], tmp_path / "more.json", [1, 7, 8])
    grown = fewshot.adapt(more, shots=2, base=tmp_path / "old", overrides=BRIEF)
    assert (grown.classes, grown.class_ids) == (shapes.classes[2:7], (0, 7, 42, 43, 44))
    assert grown.cfg.MODEL.DAPE.NUM_QUERIES == 48
    old, new = read_weights(tmp_path / "old").tensors, grown.model.state_dict()
    assert new["encoder.filters"][3:].any()
    assert new.pop("learning").tolist() == [False] * 3 + [True] * 2
    for key, tensor in new.items():
        assert torch.equal(tensor[: len(old[key])], old[key]), key
    with pytest.raises(DapeError, match="no class that the base model lacks"):
        fewshot.adapt(data, base=tmp_path / "old")


def test_mistakes_are_named_before_any_training(shapes, data, tmp_path):
    with pytest.raises(DapeError, match=rf"999 shots: '{shapes.classes[2]}' has \d+ usable"):
        fewshot.adapt(data, shots=999)
    with pytest.raises(DapeError, match=r"empty\.json has no usable box"):
        fewshot.adapt(write(shapes, [], tmp_path / "empty.json", []))
    with pytest.raises(DapeError, match=r"Use ADAPT\.BASE_LR"):
        fewshot.adapt(data, overrides=["SOLVER.BASE_LR", "0.1"])
    save_model(random_model(config()), config(), tmp_path / "dape")
    with pytest.raises(DapeError, match="cannot take on classes"):
        fewshot.adapt(data, base=tmp_path / "dape")
    with pytest.raises(DapeError, match="is a DAPE"):
        export_onnx(tmp_path / "dape", tmp_path / "dape.onnx")


def scene(side, box):
    """One object and two stray clicks."""
    record = {"file_name": "", "image_id": 1, "height": side, "width": side}
    return Dataset(
        ("a",),
        [record | {"annotations": [make_annotation(b, 0) for b in (box, *[[5, 5, 6, 5]] * 2)]}],
    )


@pytest.mark.parametrize(
    ("side", "size", "shown", "tile"),
    [(500, 200, 448, 500), (4000, 1600, 448, 4000), (1000, 75, 560, 1000), (8000, 42, 896, 896)],
)
def test_small_objects_get_larger_inputs_and_then_tiles(side, size, shown, tile):
    words = settings_for(scene(side, [0, 0, size, size]))
    settings = dict(zip(words[::2], words[1::2]))
    assert (settings["INPUT.MAX_SIZE_TEST"], settings["TEST.TILE_SIZE"]) == (str(shown), str(tile))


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


def test_onnx_runtime_matches_pytorch_at_any_size(shapes, data, options, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    model = fewshot.adapt(data, shots=2, overrides=options)
    model.save(tmp_path / "model")
    export_onnx(tmp_path / "model", tmp_path / "model.onnx")
    assert str(Path(fewshot.__file__).parent).encode() not in (tmp_path / "model.onnx").read_bytes()
    session = runtime.InferenceSession(tmp_path / "model.onnx")
    assert (
        tuple(json.loads(session.get_modelmeta().custom_metadata_map["classes"])) == model.classes
    )
    for size in [(128, 128), (200, 117), (75, 260), (160, 160), (40, 30)]:
        image = np.array(Image.open(shapes.records[0]["file_name"]).resize(size))
        boxes, scores, classes = map(torch.tensor, session.run(None, {"image": image}))
        with torch.no_grad():
            expected = model.model([{"image": torch.tensor(image).permute(2, 0, 1)}])[0][
                "instances"
            ]
        assert len(expected) == (scores > 0).sum() > 0
        assert_close(scores[:3], expected.scores[:3], atol=1e-3, rtol=0)
        assert_close(boxes[:3], expected.pred_boxes.tensor[:3], atol=0.5, rtol=0)
        assert torch.equal(classes[:3], expected.pred_classes[:3])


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
