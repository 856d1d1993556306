import itertools
from types import SimpleNamespace

import pytest
import torch
from builders import SMALL_MAPS, config, image_input, random_boxes, random_model
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from torchvision.ops import roi_align

from dape_d2.losses.overlap import iou_and_giou
from dape_d2.utils.structures import Predictions, Targets, cxcywh_to_xyxy
from dape_d2.weights import load_weights, save_model
from fewshot.methods.class_maps.episodes import boxes_to_refine, loosen, mirror_and_pad
from fewshot.methods.class_maps.losses import refiner_losses, rivalry_loss
from fewshot.methods.class_maps.refiner import (
    BINS,
    CROP_SCALE,
    CROP_SIDE,
    Refined,
    Refiner,
    cut_crops,
)
from fewshot.methods.class_maps.search import Found, refine

# Off the middle and not square, so that every turn shows.
OBJECT = torch.tensor([[0.4, 0.6, 0.3, 0.15]])


def picture(box, size=(200, 160)):
    x0, y0, x1, y1 = (cxcywh_to_xyxy(box)[0] * torch.tensor(size[::-1] * 2)).round().int()
    image = torch.zeros(3, *size)
    image[:, y0:y1, x0:x1] = 255
    return image


@given(seed=st.integers(0, 999))
def test_crops_equal_roi_align(seed):
    torch.manual_seed(seed)
    image, boxes = 255 * torch.rand(3, 40, 60).double(), 0.3 * torch.rand(3, 4).double() + 0.1
    boxes[:, :2] += 0.25
    regions = cxcywh_to_xyxy(boxes * boxes.new_tensor([1, 1, CROP_SCALE, CROP_SCALE]))
    regions = regions * boxes.new_tensor([60, 40, 60, 40])
    expected = roi_align(image[None], [regions], CROP_SIDE, sampling_ratio=2, aligned=True)
    assert_close(cut_crops(image, boxes)[:, :3], expected / 64 - 2)


def test_a_crop_shows_where_the_image_ends():
    (beyond,) = cut_crops(torch.zeros(3, 9, 9), torch.tensor([[0.0, 0.5, 0.2, 0.2]]))[:, 3]
    assert beyond.mean(0).tolist() == [1] * (CROP_SIDE // 2) + [0] * (CROP_SIDE // 2)


@pytest.mark.parametrize("turns", list(itertools.product([False, True], repeat=3)))
def test_edges_come_back_from_any_turn_in_the_images_coordinates(turns, monkeypatch):
    def read(crops, _):
        """An ideal network: each edge is where the brightness steps up or down."""
        bright = torch.nn.functional.avg_pool2d(crops[:, 0] + 2, CROP_SIDE // BINS)
        steps = [torch.gradient(bright.sum(axis), dim=1)[0] for axis in (1, 2)]
        edges = torch.stack([*steps, *(-step for step in steps)], dim=1).clamp(min=1e-9)
        return (edges / edges.sum(-1, keepdim=True)).log(), torch.zeros(1, 128)

    refiner, start = Refiner(1).eval(), torch.tensor([[0.43, 0.58, 0.36, 0.2]])
    monkeypatch.setattr(refiner, "_read", read)
    refined = refiner(cut_crops(picture(OBJECT), start), start, turns=turns)
    assert_close(refined.boxes, OBJECT, atol=0.002, rtol=0)


def test_it_learns_the_edges_of_an_object():
    refiner, image = Refiner(1), picture(OBJECT)
    truth = Targets(torch.tensor([[0]]), OBJECT[None], torch.tensor([[True]]))
    optimizer, overlaps = torch.optim.Adam(refiner.parameters(), 0.002), []
    for _ in range(40):
        starts = loosen(OBJECT.expand(8, 4), torch.rand(8, 5))
        refined = refiner(cut_crops(image, starts), starts)
        optimizer.zero_grad()
        sum(refiner_losses(refined, starts[None], truth).values()).backward()
        optimizer.step()
        overlaps.append([iou_and_giou(b, OBJECT)[0].mean().item() for b in (starts, refined.boxes)])
    before, after = torch.tensor(overlaps[-10:]).mean(0)
    assert after > before + 0.1


def test_training_crops_follow_mirroring_and_padding():
    maps = [torch.zeros(10, 8, 1)] * 7 + [torch.zeros(12, 16, 1)]
    targets = Targets(torch.zeros(8, 1), OBJECT.expand(8, 1, 4), torch.ones(8, 1).bool())
    _, moved, layout = mirror_and_pad(maps, targets)
    assert len(layout.mirrored[:7].unique()) == 2
    expected = cut_crops(picture(OBJECT), OBJECT).expand(8, -1, -1, -1)
    assert_close(layout.cut([picture(OBJECT)] * 8, moved.boxes), expected, atol=1e-3, rtol=0)


def test_an_image_is_refined_around_its_own_objects_and_best_boxes():
    valid = torch.tensor([[False], [False], [False], [True]])  # two images, with two classes each
    pairs = Targets(torch.zeros(4, 1), OBJECT.expand(4, 1, 4), valid)
    logits = torch.tensor([-9.0, 9, 9, -9]).view(4, 1, 1).expand(4, 5, 1).contiguous()
    last = Predictions(logits, random_boxes(4, 5, dtype=torch.float32))
    starts, owners = boxes_to_refine(last, pairs, images=2, count=4)
    assert owners.tolist() == [[1, 1, 1, 1], [2, 2, 3, 3]]
    assert (iou_and_giou(starts[1, 2:], OBJECT)[0] > 0.2).all()


def test_a_model_without_geometry_is_unchanged_by_gaining_it(shapes, tmp_path):
    found, image = [], image_input(64, 96)
    for geometry in (False, True):
        name, key = "fewshot/class-maps_lite.yaml", "CLASS_MAPS.GEOMETRY"
        model = random_model(
            cfg := config(*SMALL_MAPS, key, geometry, name=name, classes=shapes.classes)
        )
        if geometry:
            model.geometry = type(model.geometry)(
                cfg.CLASS_MAPS.STEM_DIM, cfg.MODEL.DAPE.HIDDEN_DIM
            )
            model.optional_parts = ("geometry", "bank.sizes")
            load_weights(model, tmp_path, for_training=True)
        with torch.no_grad():
            model.before_training(cfg, shapes)
            found.append(model([image])[0]["instances"])
        save_model(model, cfg, tmp_path)
    assert model.bank.sizes.any()
    assert_close(found[1].pred_boxes.tensor, found[0].pred_boxes.tensor)
    assert_close(found[1].scores, found[0].scores)


@pytest.mark.parametrize(("side", "sharp", "moves"), [(0.9, 0, 0), (0.9, 1, 1), (0.01, 0, 1)])
def test_a_box_moves_only_where_the_crop_tells_more_than_the_tokens(side, sharp, moves):
    def refiner(crops, boxes, *_):
        edges = (50.0 * sharp * (torch.arange(BINS) == 5)).log_softmax(0).expand(1, 4, BINS)
        return Refined(boxes * torch.tensor([1, 1, 0.5, 0.5]), torch.tensor([-9.0]), edges, None)

    options = config("CLASS_MAPS.REFINER_PASSES", 1).CLASS_MAPS
    evidence = SimpleNamespace(options=options, grid=(32, 32), cues=lambda *_: None)
    corners = cxcywh_to_xyxy(torch.tensor([[[0.5, 0.5, side, side]]]))
    found = Found(corners, torch.tensor([[0.8]]), torch.tensor([[0]]))
    boxes, scores, _ = refine(refiner, evidence, torch.zeros(3, 9, 9), found, 1, 0.5)
    assert float(boxes[0, 0, 2] - boxes[0, 0, 0]) == pytest.approx(side / (1 + moves), rel=0.03)
    assert float(scores) == pytest.approx(0 if moves else 0.8, abs=0.01)


def test_rivalry_teaches_only_the_classes_that_are_learned():
    by_class = torch.zeros(2, 3, requires_grad=True)
    refined = Refined(None, None, None, by_class)
    starts = torch.stack([OBJECT, torch.tensor([[0.9, 0.1, 0.1, 0.1]])])
    truth = Targets(torch.zeros(2, 1), OBJECT.expand(2, 1, 4), torch.ones(2, 1).bool())
    learning = torch.tensor([False, True, True])
    rivalry_loss(refined, starts, truth, torch.tensor([1, 1]), learning).backward()
    assert by_class.grad.tolist() == [[0, -0.25, 0.25], [0, 0, 0]]
