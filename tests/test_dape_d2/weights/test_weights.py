import json
import os

import numpy as np
import pytest
import torch
from builders import CPU_FP32, SMALL_VIT, config, random_model
from detectron2.engine import DefaultPredictor
from detectron2.modeling import build_model
from detectron2.utils.visualizer import Visualizer

from dape_d2 import DapeError, load_config, load_model_config
from dape_d2.data.mapper import Mapper, read_image
from dape_d2.weights import load_weights, read_weights, relation_detr, save_model


def saved(folder, *overrides, **options):
    cfg = config(*overrides, **options)
    save_model(model := random_model(cfg), cfg, folder)
    return model


@pytest.mark.parametrize(("name", "overrides"), [("tiny.yaml", []), ("lite.yaml", SMALL_VIT)])
def test_default_predictor_reproduces_a_saved_model(shapes, tmp_path, name, overrides):
    model = saved(tmp_path / "model", *overrides, name=name, classes=("1", "None", "猫: [x]"))
    cfg = load_model_config(tmp_path / "model", CPU_FP32)
    expected = model([Mapper.from_config(cfg, False)(shapes.records[0])])[0]["instances"]

    predictor = DefaultPredictor(cfg)
    image = read_image(shapes.records[0])[..., ::-1]
    actual = predictor(image)["instances"]
    assert predictor.model.class_names == ("1", "None", "猫: [x]")
    assert torch.equal(actual.pred_boxes.tensor, expected.pred_boxes.tensor)
    assert torch.equal(actual.scores, expected.scores)
    picture = Visualizer(image).draw_instance_predictions(actual).get_image()
    assert not np.array_equal(picture, image)


@pytest.mark.parametrize(("pooled", "num_grown"), [(False, 7), (True, 3)])
def test_head_grows_by_class_name(tmp_path, pooled, num_grown):
    options = ("MODEL.DAPE.POOLED_CLASSIFIER", pooled)
    source = saved(tmp_path, *options, classes=("cat", "dog", "car")).state_dict()
    model = build_model(config(*options, classes=("bird", "car", "cow", "cat")))
    initial = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    load_weights(model, tmp_path, for_training=True)
    grown = [key for key in source if source[key].shape != initial[key].shape]
    assert len(grown) == num_grown  # each head's weight and bias, and the label embedding
    for key, tensor in model.state_dict().items():
        if key in grown:
            assert torch.equal(tensor[[1, 3]], source[key][[2, 0]])
            assert torch.equal(tensor[[0, 2]], initial[key][[0, 2]])
        else:
            assert torch.equal(tensor, source[key])


@pytest.mark.parametrize(
    ("overrides", "classes", "cause"),
    [
        ([], "abz", r"not trained on the classes \['z'\]"),
        (["MODEL.DAPE.FFN_DIM", 8], "abc", "wrong shape: encoder.layers.0.ffn"),
        (["MODEL.DAPE.DECODER_LAYERS", 3], "abc", "missing: decoder.layers.2"),
        (["MODEL.DAPE.SQS", False], "abc", "unexpected: query_sampler"),
    ],
)
def test_weights_that_do_not_fit_are_refused(tmp_path, overrides, classes, cause):
    saved(tmp_path)
    with pytest.raises(DapeError, match=cause):
        load_weights(build_model(config(*overrides, classes=classes)), tmp_path)


def test_training_may_switch_parts_on_but_not_load_nothing(tmp_path):
    source = saved(tmp_path, "MODEL.DAPE.SQS", False, "MODEL.DAPE.POSITION_ENCODER", "relation")
    load_weights(model := build_model(config()), tmp_path, for_training=True)
    assert torch.equal(model.query_sampler.embedding.weight, source.query_sampler.embedding.weight)
    torch.save({"other": torch.zeros(1)}, tmp_path / "other.pth")
    with pytest.raises(DapeError, match="unexpected: other"):
        load_weights(model, tmp_path / "other.pth", for_training=True)


@pytest.mark.parametrize(
    ("change", "cause"), [({"format_version": 99}, "Upgrade"), ({"backbone_hash": "0"}, "backbone")]
)
def test_newer_formats_and_other_backbones_are_refused(tmp_path, change, cause):
    model = saved(tmp_path, *SMALL_VIT, name="lite.yaml")
    manifest = tmp_path / "model.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | change))
    with pytest.raises(DapeError, match=cause):
        load_weights(model, tmp_path)


@pytest.mark.parametrize("content", [b"", b"<html>Not found</html>", b"hello", [1, 2], None])
def test_files_that_are_no_checkpoints_are_named(tmp_path, content):
    file = tmp_path / "model.pth"
    if isinstance(content, bytes):
        file.write_bytes(content)
    elif content:
        torch.save(content, file)
    with pytest.raises(DapeError, match=r"model\.pth"):
        read_weights(file)


def test_checkpoints_and_configs_cannot_run_code(tmp_path):
    marker = tmp_path / "ran"

    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(marker),)

    torch.save({"model": Payload()}, tmp_path / "bad.pth")
    (tmp_path / "bad.yaml").write_text(f"SEED: !!python/object/apply:os.mkdir ['{marker}']")
    with pytest.raises(DapeError, match=r"bad\.pth"):
        load_weights(build_model(config()), tmp_path / "bad.pth")
    with pytest.raises(DapeError, match=r"bad\.yaml"):
        load_config(tmp_path / "bad.yaml")
    assert not marker.exists()


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("encoder.layers.1.norm1.bias", "encoder.layers.1.attention_norm.bias"),
        ("encoder.layers.1.norm2.bias", "encoder.layers.1.ffn_norm.bias"),
        ("decoder.layers.1.norm1.bias", "decoder.layers.1.cross.attention_norm.bias"),
        ("decoder.layers.1.norm2.bias", "decoder.layers.1.self_attention.norm.bias"),
        ("decoder.layers.1.norm3.bias", "decoder.layers.1.cross.ffn_norm.bias"),
        ("decoder.bbox_head.1.layers.2.bias", "decoder.layers.1.box_head.layers.2.bias"),
        ("encoder.memory_fusion.2.bias", "encoder.fusion.layers.1.bias"),
        ("encoder_class_head.bias", "first_stage.class_head.bias"),
        ("tgt_embed.weight", "query_sampler.embedding.weight"),
    ],
)
def test_relation_detr_keys(theirs, ours):
    tensors = {f"transformer.{key}": torch.zeros(1) for key in (theirs, "hybrid_tgt_embed.weight")}
    assert list(relation_detr.convert(tensors)) == [ours]
    assert ours in build_model(config("MODEL.DAPE.ENCODER_LAYERS", 2)).state_dict()


def test_relation_detr_packed_attention_and_class_rows():
    packed = {"transformer.decoder.layers.0.self_attn.in_proj_bias": torch.arange(6)}
    assert {key: value.tolist() for key, value in relation_detr.convert(packed).items()} == {
        "decoder.layers.0.self_attention.query_key.bias": [0, 1, 2, 3],
        "decoder.layers.0.self_attention.value.bias": [4, 5],
    }
    names = relation_detr.class_names({"transformer.encoder_class_head.bias": torch.zeros(91)})
    assert (names[1], names[13], names[90]) == ("person", "stop sign", "toothbrush")
    assert relation_detr.class_names({"_classes_": torch.tensor([97, -1, 98, 99, -1])}) == [
        "a",
        "bc",
    ]
