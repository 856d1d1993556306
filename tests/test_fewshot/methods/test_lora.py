import pytest
import torch
from builders import SMALL_VIT, config, image_input, random_model, randomise
from torch.testing import assert_close

from dape_d2 import DapeError
from dape_d2.weights import read_weights, save_model
from fewshot.methods.lora import LoraTrainer, add_adapters, merge_adapters


def test_adapters_start_as_nothing_and_merge_exactly():
    model, batch = random_model(config()).double(), [image_input(64, 96)]
    keys, before = list(model.state_dict()), model.predict(batch)
    add_adapters(model, ["ffn.", "value_proj"], rank=2, alpha=3)
    assert_close(model.predict(batch), before)
    adapted = randomise(model).predict(batch)
    merge_adapters(model)
    assert list(model.state_dict()) == keys
    assert_close(model.predict(batch), adapted)


def test_training_changes_only_class_rows_and_low_rank_updates(shapes, tmp_path):
    options = {"name": "fewshot/lora_tiny.yaml", "classes": shapes.classes}
    cfg = config("LORA.RANK", 2, "SOLVER.MAX_ITER", 3, "OUTPUT_DIR", tmp_path / "run", **options)
    save_model(base := random_model(cfg), cfg, tmp_path / "base")
    cfg.MODEL.WEIGHTS = str(tmp_path / "base")
    LoraTrainer(cfg, shapes).train()
    before, after = base.state_dict(), read_weights(tmp_path / "run/model").tensors
    changed = {key for key in before if not torch.equal(before[key], after[key])}
    assert before.keys() == after.keys()
    assert set(base.class_tensors()) < changed
    for key in changed - set(base.class_tensors()):
        assert any(text in key for text in cfg.LORA.TARGETS)
        assert torch.linalg.matrix_rank(after[key] - before[key], atol=1e-6) == 2


def test_class_agnostic_logits_train_beside_a_pooled_classifier():
    model = random_model(config(*SMALL_VIT, name="fewshot/lora_lite.yaml"))
    add_adapters(model, ["ffn."], rank=2, alpha=2)
    assert model.first_stage.class_head.weight.requires_grad
    assert model.pooled_classifier.weight.requires_grad
    assert not model.decoder.norm.weight.requires_grad


def test_a_misspelt_target_is_refused():
    with pytest.raises(DapeError, match="fnn"):
        add_adapters(random_model(config()), ["fnn"], rank=2, alpha=2)
