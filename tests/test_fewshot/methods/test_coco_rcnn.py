import math

import pytest
import torch
from builders import check_trains_and_predicts, config, image_input, random_boxes, random_model
from detectron2.modeling import build_model
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from dape_d2.data.dataset import Dataset
from dape_d2.utils.structures import BACKGROUND, Predictions, Targets
from fewshot.methods.coco_rcnn import model as coco_model
from fewshot.methods.coco_rcnn.losses import distillation, supervised_contrastive
from fewshot.methods.coco_rcnn.selection import background, first_positives, later_positives
from fewshot.report.heads import count_degraded

_ = BACKGROUND


def coco_config(*overrides, **options):
    architecture = ("MODEL.META_ARCHITECTURE", "CoCoRCNN")
    return config(*architecture, *overrides, name="fewshot/coco-rcnn_tiny.yaml", **options)


def targets_of(classes, boxes=None):
    classes = torch.tensor([classes])
    boxes = random_boxes(*classes.shape) if boxes is None else torch.tensor([boxes])
    return Targets(classes, boxes, torch.ones_like(classes, dtype=torch.bool))


@given(labels=st.lists(st.integers(-1, 2), max_size=8), weighted=st.booleans())
def test_contrastive_loss_against_equation_1_in_plain_loops(labels, weighted):
    raw = torch.randn(len(labels), 5, dtype=torch.float64)
    weights = torch.rand(len(labels), dtype=torch.float64)
    z, terms = [v / v.norm() for v in raw], []
    for i, label in enumerate(labels):
        others = [a for a in range(len(labels)) if a != i]
        if positives := [j for j in others if labels[j] == label != BACKGROUND]:
            total = sum(math.exp(z[i] @ z[a] / 0.2) for a in others)
            logs = [math.log(math.exp(z[i] @ z[j] / 0.2) / total) for j in positives]
            terms.append(-sum(logs) / len(logs) * (float(weights[i]) if weighted else 1))
    actual = supervised_contrastive(raw, torch.tensor(labels), 0.2, weights if weighted else None)
    assert float(actual) == pytest.approx(sum(terms) / max(len(terms), 1))


# Three heads, one image, four proposals, two objects.
ASSIGNMENT = torch.tensor([[[0, 1, _, _]], [[0, _, 1, _]], [[1, _, _, 0]]])
COST = torch.tensor(
    [
        [[[5.0, 9, 9, 9], [9, 5, 9, 9]]],
        [[[6.0, 9, 9, 9], [9, 4, 3, 9]]],
        [[[2.0, 9, 9, 1], [1, 9, 4, 9]]],
    ]
)


def test_equation_2_keeps_only_matches_that_two_heads_share():
    assert later_positives(ASSIGNMENT)[:, 0].tolist() == [[0, _, _, _], [_, _, _, _]]


def test_equation_3_adds_predictions_that_got_closer_and_took_no_other_object():
    # Proposal 1 got closer; proposal 2 got further; proposal 0 got closer, but changed object.
    assert later_positives(ASSIGNMENT, COST)[:, 0].tolist() == [[0, 1, _, _], [_, _, _, _]]


def test_first_head_needs_the_encoding_of_its_objects_class():
    positives = first_positives(ASSIGNMENT, targets_of([7, 3]), torch.tensor([3, 3, 7, 7]))
    assert positives.tolist() == [[_, 1, _, _]]


def test_degraded_predictions_are_counted_by_head_and_class():
    degraded, matched = count_degraded(ASSIGNMENT, COST, targets_of([2, 0]), 3).tolist()
    assert degraded == [[0, 0, 1], [1, 0, 0]]
    assert matched == [[1, 0, 1], [1, 0, 1]]


@pytest.mark.parametrize(("count", "expected"), [(0, []), (1, [3]), (9, [2, 3])])
def test_negatives_are_unmatched_far_from_objects_and_low_scoring(count, expected):
    near, far = [0.2, 0.2, 0.2, 0.2], [0.8, 0.8, 0.2, 0.2]
    last = Predictions(
        torch.tensor([[[-9.0], [-9], [-1], [-2]]]), torch.tensor([[near, far, far, far]])
    )
    chosen = background(last, torch.tensor([[[_, 0, _, _]]]), targets_of([0], [near]), count)
    assert chosen[0].nonzero()[:, 0].tolist() == expected


def test_distillation_is_the_divergence_from_the_next_head():
    logits, boxes = torch.randn(2, 1, 4, 3, dtype=torch.float64), random_boxes(2, 1, 4)
    student, teacher = (torch.distributions.Bernoulli(logits=x) for x in logits)
    expected = (
        torch.distributions.kl_divergence(teacher, student).sum() + boxes.diff(dim=0).abs().sum()
    )
    loss = distillation(Predictions(logits.requires_grad_(), boxes))
    assert_close(loss, expected / 4)
    assert not torch.autograd.grad(loss, logits)[0][1].any()


SWITCHES = [
    *(("COCO_RCNN.REGULARISER", name) for name in coco_model.REGULARISERS[1:]),
    ("COCO_RCNN.SHARED_PROJECTOR", True),
    ("COCO_RCNN.LATER_HEADS", False),
    ("COCO_RCNN.CLASS_ENCODINGS", False),
    ("COCO_RCNN.NEGATIVES", 0),
    ("COCO_RCNN.FALLING_COST", True),
    ("SPARSE_RCNN.DEEP_SUPERVISION", False),
    ("SPARSE_RCNN.NUM_HEADS", 1),
]


@pytest.mark.parametrize("switch", SWITCHES, ids=str)
def test_each_switch_trains_and_changes_the_loss(switch):
    full, batch = random_model(coco_config()), [image_input(64, 96, 6), image_input(80, 64, 5)]
    switched = build_model(coco_config(*switch))
    switched.load_state_dict(full.state_dict(), strict=False)
    totals = []
    for model in (full, switched):
        torch.manual_seed(1)
        totals.append(sum(model.train()(batch).values()))
    assert not torch.isclose(*totals)
    check_trains_and_predicts(switched, batch)


def test_the_loss_sees_truth_positives_and_background_with_their_classes(monkeypatch):
    model, batch = random_model(coco_config()).train(), [image_input(64, 64, n) for n in (1, 2)]
    batch[0]["instances"].gt_classes[:] = 2
    batch[1]["instances"].gt_classes[:] = torch.tensor([0, 1])
    assignment, seen = torch.full((3, 2, 18), _), []
    assignment[1:, 0, 4], assignment[1:, 1, 7], assignment[2, 1, 8] = 0, 1, 0
    monkeypatch.setattr(model, "matcher", lambda *args: assignment)
    chosen = torch.zeros(2, 18, dtype=torch.bool).index_fill(1, torch.tensor(0), True)
    monkeypatch.setattr(coco_model, "background", lambda *args: chosen)
    monkeypatch.setattr(coco_model, "supervised_contrastive", lambda *args: seen.extend(args) or 0)
    model(batch)
    assert seen[1].tolist() == [2, 0, 1, _, 2, _, 1]
    assert seen[0].shape == (7, 32)


def test_class_encodings_are_means_of_crops_and_are_shared_out_evenly(shapes):
    cfg, records = coco_config(classes=shapes.classes), shapes.records[:2]
    model, means = random_model(cfg), []
    for part in (records[:1], records[1:], records):
        torch.manual_seed(0)
        with torch.no_grad():
            model.before_training(cfg, Dataset(shapes.classes, part))
        labels = torch.tensor([a["category_id"] for r in part for a in r["annotations"]])
        means.append(model.class_encodings.means * labels.bincount(minlength=9)[:, None])
    assert means[2].any()
    assert_close(means[0] + means[1], means[2])
    assert model._draw_proposals()[1].bincount().tolist() == [2] * 9
    first = model.test_proposals()
    assert torch.equal(model.test_proposals(), first)
    cfg.COCO_RCNN.ASSIGNMENT_SEED = 1
    assert not torch.equal(model.test_proposals(), first)
