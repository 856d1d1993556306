import pytest
import torch
from builders import SMALL_VIT, config, image_input, random_boxes, random_model
from detectron2.engine.hooks import EvalHook
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from dape_d2.data.dataset import Dataset
from dape_d2.engine.trainer import Trainer
from dape_d2.utils.structures import Targets
from dape_d2.weights import load_weights, read_weights, save_model
from fewshot.methods.meta_dape.episodes import (
    BANK_SIZE,
    SupportBank,
    draw_classes,
    group_classes,
    limit_targets,
)

CLASSES = tuple("abcdefg")
PRESETS = pytest.mark.parametrize("preset", ["tiny", "lite"])


def meta_config(preset, classes=CLASSES):
    overrides = ["MODEL.META_ARCHITECTURE", "MetaDAPE", "META.WAYS", 3]
    if preset == "lite":  # with the pooled classifier
        return config(*overrides, *SMALL_VIT, name="fewshot/finetune_lite.yaml", classes=classes)
    return config(*overrides, name="fewshot/meta-dape_tiny.yaml", classes=classes)


def meta_model(preset):
    model = random_model(meta_config(preset)).double()
    model.bank.prototypes.normal_()
    return model


@PRESETS
def test_output_depends_on_the_supports_but_not_on_their_order(preset):
    model = meta_model(preset)
    encoded = model.encode([image_input(64, 96)])

    def predict(classes, supports):
        episode = model.ask(encoded, model._tokens(encoded), classes[None], supports[None])
        return model.decode(episode).layers.layer(-1)

    classes, order = torch.tensor([4, 0, 2]), [2, 0, 1]
    supports = model.bank.prototypes[classes]
    plain, shuffled = predict(classes, supports), predict(classes[order], supports[order])
    assert_close(shuffled.logits, plain.logits[..., order])
    assert_close(shuffled.boxes, plain.boxes)

    # The same proposals, so that only equation 24 can move the boxes.
    proposals = model.first_stage.select(encoded.dense)
    model.first_stage.select = lambda dense: proposals
    plain, other = predict(classes, supports), predict(classes, supports.flip(1))
    assert not torch.allclose(other.logits, plain.logits)
    assert not torch.allclose(other.boxes, plain.boxes)


@PRESETS
def test_detections_do_not_depend_on_the_order_of_the_classes(preset, tmp_path):
    model, image = meta_model(preset), image_input(64, 96)
    save_model(model, meta_config(preset), tmp_path)
    backwards = random_model(meta_config(preset, CLASSES[::-1])).double()
    load_weights(backwards, tmp_path)
    first, second = (m([image])[0]["instances"] for m in (model, backwards))
    assert_close(second.scores, first.scores)
    assert torch.equal(6 - second.pred_classes, first.pred_classes)


def test_encoder_runs_once_and_each_class_is_reported_by_one_pass():
    model, calls = meta_model("tiny"), []
    for name in ("encoder", "decoder"):
        getattr(model, name).register_forward_hook(lambda *_, name=name: calls.append(name))
    model.selector = type(model.selector)(max_detections=10_000)
    found = model([image_input(64, 96)])[0]["instances"]
    assert calls == ["encoder", "decoder", "decoder", "decoder"]
    assert found.pred_classes.bincount().tolist() == [20] * 7


@given(count=st.integers(1, 12), ways=st.integers(1, 6))
def test_groups_are_full_and_cover_each_class_once(count, ways):
    groups = group_classes(list(range(count)), ways)
    assert {len(set(members)) for members, _ in groups} == {min(count, ways)}
    assert [label for members, new in groups for label in members[:new]] == list(range(count))


@given(labels=st.lists(st.integers(0, 5), min_size=1, max_size=6), padding=st.integers(0, 2))
def test_targets_are_limited_to_the_episodes_classes(labels, padding):
    valid = torch.arange(len(labels) + padding)[None] < len(labels)
    targets = Targets(torch.tensor([labels + [0] * padding]), random_boxes(*valid.shape), valid)
    classes = draw_classes(targets, 6, ways=3)
    asked, limited = classes[0].tolist(), limit_targets(targets, classes)
    kept = [index for index, label in enumerate(labels) if label in asked]
    assert len(set(asked)) == 3
    assert limited.valid[0].tolist() == [slot < len(kept) for slot in range(valid.shape[1])]
    assert [asked[place] for place in limited.classes[limited.valid]] == [labels[i] for i in kept]
    assert torch.equal(limited.boxes[limited.valid], targets.boxes[0, kept])


def test_episodes_usually_ask_for_a_class_that_is_present():
    classes = torch.full((500, 1), 42)
    targets = Targets(classes, torch.zeros(500, 1, 4), classes > 0)
    assert 0.75 < (draw_classes(targets, 80, ways=5) == 42).any(1).float().mean() < 0.87


def test_bank_keeps_the_latest_supports_of_each_class():
    bank = SupportBank(2, dim=1)
    bank.fill(0, torch.tensor([[-1.0]]))
    classes = torch.ones(4, 5, dtype=torch.int64)
    bank.push(torch.arange(20.0).view(4, 5, 1), Targets(classes, None, classes > 0))
    assert bank.latest[1, :, 0].tolist() == list(range(19, 19 - BANK_SIZE, -1))
    drawn = bank.draw(torch.tensor([[0, 1]] * 300), max_shots=1)[..., 0]
    assert set(drawn[:, 0].tolist()) == {-1}
    assert set(drawn[:, 1].tolist()) == set(range(4, 20))


@PRESETS
@torch.no_grad()
def test_a_prototype_is_the_mean_of_its_shots(preset, shapes):
    cfg = meta_config(preset, shapes.classes)
    model, singles = random_model(cfg), []
    records = [
        r | {"annotations": [r["annotations"][0] | {"category_id": 3}]} for r in shapes.records[:3]
    ]
    for part in ([records[0]], [records[1]], [records[2]], records):
        model.after_training(cfg, Dataset(shapes.classes, part))
        singles.append(model.bank.prototypes[3].clone())
    assert not torch.allclose(singles[0], singles[1])
    assert_close(singles[3], sum(singles[:3]) / 3)


def test_the_last_evaluation_sees_the_prototypes_that_are_saved(shapes, tmp_path):
    cfg, seen = meta_config("tiny"), []
    cfg.SOLVER.MAX_ITER, cfg.OUTPUT_DIR = 2, str(tmp_path)
    trainer = Trainer(cfg, shapes)
    bank = trainer.model.bank
    trainer.register_hooks([EvalHook(2, lambda: seen.append(bank.prototypes.clone()))])
    trainer.train()
    saved = read_weights(tmp_path / "model").tensors
    assert torch.equal(seen[-1], saved["bank.prototypes"])
    assert not torch.allclose(seen[-1], saved["bank.latest"].mean(1))
