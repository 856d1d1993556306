import itertools
import math

import pytest
import torch
from builders import random_boxes
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from torchvision.ops import box_convert, box_iou, generalized_box_iou

from dape_d2.losses import HungarianMatcher, OneToManyMatcher, SetCriterion
from dape_d2.losses.overlap import iou_and_giou
from dape_d2.utils.structures import BACKGROUND, Predictions, Targets

seeds = st.integers(0, 10_000)
object_counts = st.lists(st.integers(0, 3), min_size=1, max_size=3)


def make_problem(seed, counts, queries, layers=()):
    torch.manual_seed(seed)
    shape = (len(counts), max(1, *counts))
    valid = torch.arange(shape[1]) < torch.tensor(counts)[:, None]
    targets = Targets(torch.randint(3, shape), random_boxes(*shape) * valid[..., None], valid)
    logits = 2 * torch.randn(*layers, len(counts), queries, 3, dtype=torch.float64)
    return Predictions(logits, random_boxes(*layers, len(counts), queries)), targets


def overlap(function, first, second):
    corners = [box_convert(boxes.view(-1, 4), "cxcywh", "xyxy") for boxes in (first, second)]
    return function(*corners).squeeze()


@given(seeds)
def test_overlaps_match_torchvision(seed):
    torch.manual_seed(seed)
    first, second = random_boxes(9), random_boxes(8)
    expected = tuple(overlap(f, first, second) for f in (box_iou, generalized_box_iou))
    assert_close(iou_and_giou(first[:, None], second), expected)


def pair_cost(logit, box, gt_box):
    p = 1 / (1 + math.exp(-logit))
    focal = 0.25 * (1 - p) ** 2 * -math.log(p) - 0.75 * p**2 * -math.log(1 - p)
    return (
        2 * focal + 5 * (box - gt_box).abs().sum() - 2 * overlap(generalized_box_iou, box, gt_box)
    )


@given(seeds, object_counts)
def test_hungarian_matcher_against_every_permutation(seed, counts):
    predictions, targets = make_problem(seed, counts, queries=5, layers=(2,))
    assignment = HungarianMatcher()(predictions, targets)
    for layer, (image, count) in itertools.product(range(2), enumerate(counts)):
        logits, boxes = predictions.logits[layer, image], predictions.boxes[layer, image]
        costs = [
            [
                pair_cost(logits[q, targets.classes[image, g]], boxes[q], targets.boxes[image, g])
                for q in range(5)
            ]
            for g in range(count)
        ]
        totals = {
            choice: sum(costs[g][q] for g, q in enumerate(choice))
            for choice in itertools.permutations(range(5), count)
        }
        best = min(totals, key=totals.get)
        expected = [best.index(q) if q in best else BACKGROUND for q in range(5)]
        assert assignment[layer, image].tolist() == expected


@given(seeds, object_counts, st.integers(1, 6))
def test_one_to_many_matcher_against_plain_loops(seed, counts, top_k):
    predictions, targets = make_problem(seed, counts, queries=25)
    valid = torch.rand(len(counts), 25) > 0.2
    assignment = OneToManyMatcher(top_k=top_k)(predictions._replace(valid=valid), targets)
    for image, count in enumerate(counts):
        queries, objects = valid[image].nonzero().flatten().tolist(), range(count)
        score = {
            (g, q): 0.3 * predictions.logits[image, q, targets.classes[image, g]].sigmoid()
            + 0.7 * overlap(box_iou, predictions.boxes[image, q], targets.boxes[image, g])
            for g, q in itertools.product(objects, queries)
        }
        favourites = {max((score[g, q], q) for q in queries)[1] for g in objects}
        expected = [BACKGROUND] * 25
        for g in objects:
            joined = [
                (score[g, q], q)
                for q in queries
                if score[g, q] == max(score[other, q] for other in objects)
                and (score[g, q] > 0.4 or q in favourites)
            ]
            for _, q in sorted(joined)[-top_k:]:
                expected[q] = g
        assert assignment[image].tolist() == expected


@given(seeds, object_counts)
def test_criterion_against_plain_loops(seed, counts):
    predictions, targets = make_problem(seed, counts, queries=4, layers=(2,))
    logits, boxes = predictions.logits.requires_grad_(), predictions.boxes.requires_grad_()
    assignment = HungarianMatcher()(predictions, targets)
    expected = 0 * boxes.sum()
    for index in itertools.product(range(2), range(len(counts)), range(4)):
        label = None
        if (slot := assignment[index]) != BACKGROUND:
            label, gt_box = targets.classes[index[1], slot], targets.boxes[index[1], slot]
            iou = overlap(box_iou, boxes[index], gt_box).item()
            giou = overlap(generalized_box_iou, boxes[index], gt_box)
            expected = expected + 5 * (boxes[index] - gt_box).abs().sum() + 2 * (1 - giou)
        for k, p in enumerate(logits[index].sigmoid()):
            if k == label:
                expected = expected - iou * (iou * p.log() + (1 - iou) * (1 - p).log())
            else:
                expected = expected - 0.75 * p.item() ** 2 * (1 - p).log()

    actual = sum(SetCriterion()(predictions, targets, assignment).values())
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad(loss, [logits, boxes]) for loss in (actual, expected)))


def test_invalid_predictions_add_no_loss():
    predictions, targets = make_problem(0, [0], queries=4)
    background = torch.full((1, 4), BACKGROUND)
    valid = torch.tensor([[True, True, False, False]])
    masked = SetCriterion()(predictions._replace(valid=valid), targets, background)
    dropped = SetCriterion()(predictions.split(2)[0], targets, background[:, :2])
    assert masked["loss_class"].item() == pytest.approx(dropped["loss_class"].item())
