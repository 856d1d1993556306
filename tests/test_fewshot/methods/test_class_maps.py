from dataclasses import replace

import numpy as np
import pytest
import torch
from builders import SMALL_MAPS, config, image_input, random_boxes, random_model
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F
from torch.testing import assert_close
from torchvision.ops import box_iou, nms

from dape_d2.data.dataset import Dataset
from dape_d2.data.mapper import read_image
from dape_d2.utils.structures import Predictions, Targets, cxcywh_to_xyxy
from dape_d2.weights import load_weights, save_model
from fewshot.methods.class_maps import encoder
from fewshot.methods.class_maps.bank import (
    ExemplarBank,
    bank_records,
    pool_supports,
)
from fewshot.methods.class_maps.encoder import survivors
from fewshot.methods.class_maps.episodes import mirror_and_pad, targets_of_pairs
from fewshot.methods.class_maps.losses import IgnoreRegions, query_losses, vote_losses
from fewshot.methods.class_maps.search import Found
from fewshot.methods.class_maps.space import WHITENING, FeatureSpace, Means
from fewshot.methods.class_maps.windows import crop_axis, inside

GRID, BANK_SIZE = (8, 8), 64
LEFT, RIGHT = [0.25, 0.5, 0.25, 0.5], [0.75, 0.5, 0.25, 0.5]


def one_object(box):
    return Targets(torch.tensor([[0]]), torch.tensor([[box]]), torch.tensor([[True]]))


@given(seed=st.integers(0, 999), count=st.integers(1, 12))
def test_fixed_shape_nms_equals_torchvisions(seed, count):
    torch.manual_seed(seed)
    boxes = cxcywh_to_xyxy(random_boxes(count))
    kept = survivors(box_iou(boxes, boxes), 0.3, rounds=count).nonzero()[:, 0]
    assert kept.tolist() == nms(boxes, -torch.arange(count).double(), 0.3).tolist()


def test_a_crop_reads_the_map_at_its_cells_and_zero_beyond_the_image():
    ramp = (torch.arange(100) + 0.5) / 100
    weights, visible = crop_axis(torch.tensor([0.8, 0.5, 0.25, 0.1]), 0, 100, cells=10, scale=2)
    assert_close(visible, torch.tensor([1.0] * 9 + [0.0]), atol=1e-5, rtol=0)
    assert_close((weights @ ramp)[:8], 0.575 + 0.05 * torch.arange(8))
    assert (weights @ ramp)[9].abs() < 1e-5


def test_a_box_smaller_than_a_token_still_holds_one():
    assert inside(torch.tensor([0.26, 0.26, 0.01, 0.01]), GRID).sum() >= 1


def test_whitening_inverts_the_tokens_second_moment():
    # One token an image, repeated, so that every sample is known.
    tokens = torch.randn(200, 6) * torch.tensor([5, 1, 1, 1, 1, 0.2]) + 2
    space = FeatureSpace(6, config("CLASS_MAPS.CLUSTERS", 4).CLASS_MAPS)
    space.fit(lambda: (token.expand(3, 6) for token in tokens))
    plain = F.layer_norm(tokens.double(), (6,)).numpy()
    centred = plain - plain.mean(0)
    units = centred / np.linalg.norm(centred, axis=1, keepdims=True)
    expected = np.linalg.inv(WHITENING * 6 * units.T @ units / 200 + np.eye(6))
    assert np.allclose(space.whitener @ space.whitener, expected, atol=1e-5)


def test_a_domains_own_space_tells_apart_what_the_base_space_takes_as_one():
    space = FeatureSpace(16, config("CLASS_MAPS.CLUSTERS", 4).CLASS_MAPS)
    space.fit(lambda: torch.eye(16)[:, None].expand(16, 3, 16))
    domain, (cell, ground) = 10 * torch.randn(16), torch.randn(2, 16)
    tokens = domain + torch.stack([cell] + [ground] * 4)

    def on_ground():
        units = space(tokens)
        probes = space.prototypes(Means(units[:1], torch.tensor([99]), torch.zeros(1, 4))).probes
        return float(units[1] @ probes[0] / (units[0] @ probes[0]))

    assert on_ground() > 0.9
    space.move_to([tokens[:2], tokens[2:]])
    assert on_ground() < 0
    assert_close(space.centre, F.layer_norm(tokens, (16,)).mean(0))


def test_clusters_draw_a_single_support_more_than_a_mean_of_many():
    space = FeatureSpace(2, config("CLASS_MAPS.CLUSTERS", 1).CLASS_MAPS)
    space.clusters[0, 0] = 1
    means = torch.tensor([[0.0, 0.5]] * 2)
    directions = space.prototypes(Means(means, torch.tensor([1, 50]), torch.zeros(2, 4))).directions
    assert_close(directions, F.normalize(torch.tensor([[2.0, 1.0], [0.04, 1.0]]), dim=1))


def test_a_support_is_its_object_less_some_background_even_beside_its_twin():
    tokens = torch.tensor([0.0, 1.0]).repeat(8, 8, 1)
    for box in (LEFT, RIGHT):
        tokens[inside(torch.tensor(box), GRID).view(GRID)] = torch.tensor([1.0, 0.0])
    ((own, background),) = pool_supports(tokens, torch.tensor([LEFT]), 0.3)
    assert own > 0.99
    assert -0.3 < background < -0.2


def test_an_image_is_not_its_own_support_unless_it_is_the_only_one():
    bank = ExemplarBank(2, dim=1, size=BANK_SIZE)
    sizes = torch.tensor([[1.0, 0], [2, 4], [0, 0], [5, 6]])
    bank.add(torch.tensor([[1.0], [3.0], [7.0]]), sizes[:3], torch.tensor([0, 0, 1]), source=11)
    bank.add(torch.tensor([[8.0]]), sizes[3:], torch.tensor([0]), source=12)
    means, counts, shapes = bank.draw([[11], [12, 99], [13]], max_shots=0)
    assert means[..., 0].tolist() == [[8, 7], [2, 7], [4, 7]]
    assert counts.tolist() == [[1, 1], [2, 1], [3, 1]]
    assert shapes[1, 0].tolist() == [1.5, 2, 0.5, 2]


def test_base_training_draws_every_number_of_shots_and_all():
    bank = ExemplarBank(1, dim=1, size=BANK_SIZE)
    bank.add(torch.ones(20, 1), torch.zeros(20, 2), torch.zeros(20, dtype=torch.int64), source=1)
    means, counts, _ = bank.draw([[2]] * 500, max_shots=5)
    assert set(counts.flatten().tolist()) == {1, 2, 3, 4, 5, 20}
    assert_close(means, torch.ones_like(means))


def test_supports_come_from_as_many_images_as_possible():
    crowded = [{"annotations": [{"category_id": 0}] * 5}] * (BANK_SIZE - 2)
    records = bank_records(Dataset(("a",), crowded), {0: BANK_SIZE})
    assert [len(r["annotations"]) for r in records] == [2, 2] + [1] * (BANK_SIZE - 4)


@given(labels=st.lists(st.integers(0, 3), min_size=1, max_size=6))
def test_each_pair_has_the_objects_of_its_class(labels):
    classes = torch.tensor([labels])
    targets = Targets(classes, random_boxes(1, len(labels)), classes >= 0)
    pairs = targets_of_pairs(targets, torch.tensor([[2, 0]]))
    for boxes, valid, label in zip(pairs.boxes, pairs.valid, (2, 0)):
        assert torch.equal(boxes[valid], targets.boxes[classes == label])


def test_boxes_follow_their_tokens_through_mirroring_and_padding():
    marked = inside(torch.tensor(LEFT), GRID).view(8, 8, 1).float()
    maps = [marked] * 7 + [torch.zeros(10, 16, 1)]
    targets = Targets(*(x.expand(8, *x.shape[1:]) for x in one_object(LEFT)))
    tokens, moved, _ = mirror_and_pad(maps, targets)
    assert len(moved.boxes[:7, 0, 0].unique()) == 2
    assert torch.equal(inside(moved.boxes[:7, 0], (10, 16)), tokens[:7].flatten(1) > 0)


@pytest.mark.parametrize("ignoring", [False, True])
def test_an_unlabelled_look_alike_is_background_only_outside_ignore_regions(ignoring):
    targets, twin = one_object(LEFT), inside(torch.tensor(RIGHT), GRID)
    like = inside(torch.tensor([LEFT, RIGHT]), GRID).any(0)
    regions = IgnoreRegions(like[None].float() - 0.5, targets) if ignoring else None
    votes = torch.zeros(1, 64, 1, requires_grad=True)
    dense = Predictions(votes, torch.tensor(LEFT).expand(1, 64, 4))
    vote_losses(dense, targets, GRID, regions)["loss_class_first"].backward()
    assert (votes.grad[0, twin] == 0).all() == ignoring
    assert (votes.grad[0, ~like] > 0).all()

    boxes = torch.tensor([[LEFT, RIGHT, [0.5, 0.1, 0.2, 0.1], [0.25, 0.4, 0.25, 0.125]]])
    logits = torch.zeros(1, 1, 4, 1, requires_grad=True)
    losses = query_losses(Predictions(logits, boxes[None]), boxes, targets, GRID, regions)
    losses["loss_class"].backward()
    # The object, its twin, background, and a fragment of the object.
    assert logits.grad.flatten().sign().tolist() == [-1, 0 if ignoring else 1, 1, 1]


def test_detections_depend_neither_on_the_order_of_classes_nor_on_the_batch(shapes, tmp_path):
    cfg = config(*SMALL_MAPS, name="fewshot/class-maps_lite.yaml", classes=shapes.classes)
    model, image = random_model(cfg), image_input(64, 96)
    with torch.no_grad():
        model.before_training(cfg, shapes)
    save_model(model, cfg, tmp_path)
    cfg.MODEL.CLASS_NAMES = list(shapes.classes[::-1])
    backwards = random_model(cfg).double()
    load_weights(backwards, tmp_path)
    first = model.double()([image])[0]["instances"]
    assert len(first) > 4
    for other in (image_input(64, 96), image_input(96, 48)):
        second = backwards([other, image])[1]["instances"]
        assert_close(second.scores, first.scores)
        assert_close(second.pred_boxes.tensor, first.pred_boxes.tensor)
        assert torch.equal(len(shapes.classes) - 1 - second.pred_classes, first.pred_classes)


@pytest.fixture
def model(shapes):
    cfg = config(*SMALL_MAPS, name="fewshot/class-maps_lite.yaml", classes=shapes.classes)
    with torch.no_grad():
        (model := random_model(cfg)).before_training(cfg, shapes)
    return model


def test_every_class_that_shows_is_searched_for_beyond_the_likeliest(model, shapes):
    pixels = np.hstack([read_image(record) for record in shapes.records[:12]])
    image = {"image": torch.tensor(pixels).permute(2, 0, 1)}
    shown = {a["category_id"] for record in shapes.records[:12] for a in record["annotations"]}
    model.max_detections, found = 10**4, []
    for model.options.FIXED_LIMITS in (True, False):
        with torch.no_grad():
            found.append({*model([image])[0]["instances"].pred_classes.tolist()})
    assert len(found[0]) == model.test_ways < len(shown)
    assert found[1] >= shown


def test_a_crowd_gets_the_queries_and_detections_that_it_needs(model, monkeypatch):
    objects, counts = [400, *[3] * 8], []

    def search(evidence, classes, queries):
        counts.append(queries)
        scores = torch.arange(queries) < torch.tensor(objects)[classes[0], None]
        labels = classes.repeat_interleave(queries, 1)
        return Found(torch.zeros(*labels.shape, 4), 0.9 * scores.view(1, -1), labels)

    monkeypatch.setattr(model, "_search", search)
    model.test_ways = len(objects)
    found = model([image_input(640, 640)])[0]["instances"]
    assert found.pred_classes.bincount().tolist() == objects
    assert counts == [10 * 2**n for n in range(8)]


def test_a_negative_image_has_no_ignore_regions(model):
    image, losses = image_input(96, 96, num_objects=0), {}
    for level, negative in ((0, False), (1e-6, False), (1e-6, True)):
        model.episodes = replace(model.episodes, ignore_level=level)
        torch.manual_seed(0)
        losses[level, negative] = sum(model.losses([image | {"negative": negative}]).values())
    assert losses[1e-6, False] < losses[1e-6, True] == losses[0, False]


def test_many_queries_are_chosen_as_few_are(model, monkeypatch):
    dense = Predictions(torch.randn(2, 64, 1), random_boxes(2, 64, dtype=torch.float32))
    model.options.NMS_ROUNDS = 64
    expected = model.proposer.select(dense, GRID, 10)
    monkeypatch.setattr(encoder, "MAX_DENSE_NMS", 1)
    assert torch.equal(model.proposer.select(dense, GRID, 10), expected)


def test_a_full_bank_gives_up_its_oldest_supports():
    bank = ExemplarBank(1, dim=1, size=3)
    bank.add(
        torch.arange(5.0)[:, None], torch.zeros(5, 2), torch.zeros(5, dtype=torch.int64), source=1
    )
    assert bank.supports.flatten().tolist() == [2, 3, 4]
