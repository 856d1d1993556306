import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from blobs import blob_predictor, paint
from hypothesis import given
from hypothesis import strategies as st

from dape_d2 import DapeError
from dape_d2.predict import sam

OBJECTS = [("blue", 250, (100, 10, 150, 40)), ("red", 130, (5, 50, 45, 90))]


class FakeSam:
    """Marks what is not black near the box, at SAM's resolution."""

    config = SimpleNamespace(prompt_encoder_config=SimpleNamespace(image_size=512))
    device, passes = "cpu", 0

    def get_image_embeddings(self, inputs):
        self.passes += 1
        return F.avg_pool2d(inputs.amax(1), 2)[0] + 1

    def __call__(self, image_embeddings, input_boxes, multimask_output):
        x0, y0, x1, y1 = (input_boxes[0, 0] / 2).int().tolist()
        near = slice(max(0, y0 - 2), y1 + 3), slice(max(0, x0 - 2), x1 + 3)
        logits = torch.full((256, 256), -1.0)
        logits[near] = image_embeddings[near].sign()
        return SimpleNamespace(pred_masks=logits[None, None, None])


@pytest.fixture
def fake(monkeypatch):
    model = FakeSam()
    monkeypatch.setattr(sam, "load_sam", lambda device: model)
    return model


def iou(first, second):
    return (first & second).sum() / (first | second).sum()


def test_each_reported_box_gets_its_mask_and_weaker_ones_none(fake):
    predictor, image = blob_predictor(), paint(OBJECTS)
    strict = predictor.with_masks(0.6)
    strong, weak = strict.detect(image).pred_patches
    assert strong.pixels().any() and not weak.mask((100, 160)).any()
    for found in (strict.predict(image), predictor.predict(image, masks=True)):
        assert len(found) == 2
        for mask, item in zip(found.pred_masks.numpy(), OBJECTS):
            assert iou(mask, paint([item]).any(2)) > 0.95
    assert not predictor.predict(image).has("pred_masks")
    assert fake.passes == 3


def test_sam_does_not_run_without_need(fake):
    predictor, image = blob_predictor().with_masks(), paint(OBJECTS)
    assert predictor.predict(paint([])).pred_masks.shape == (0, 100, 160)
    assert len(predictor.predict(image, threshold=1)) == 0
    assert len(predictor.only(["green"]).detect(image)) == 0
    assert blob_predictor(masks=True).predict(image, masks=True).pred_masks.any()
    assert fake.passes == 0


def test_small_and_large_objects_of_a_large_image_get_their_shapes(fake):
    boxes = [(3, 5, 33, 35), (200, 90, 230, 120), (3965, 2960, 4000, 3000), (900, 900, 2900, 2400)]
    image, shapes = np.zeros((3000, 4000, 3), np.uint8), []
    for x0, y0, x1, y1 in boxes:
        shapes.append(np.tri(y1 - y0, x1 - x0, dtype=bool))
        image[y0:y1, x0:x1, 0] = shapes[-1] * np.uint8(140)
    patches = sam.segment(fake, image, torch.tensor(boxes).float(), torch.ones(4, dtype=torch.bool))
    for (x0, y0, x1, y1), shape, patch in zip(boxes, shapes, patches):
        assert iou(patch.mask((3000, 4000))[y0:y1, x0:x1], shape) > 0.8
        assert max(patch.values.shape) <= sam.MAX_PATCH_SIDE
    assert fake.passes == 3


def test_a_box_in_which_sam_finds_nothing_is_its_own_mask(fake):
    boxes = torch.tensor([[10.0, 20, 50, 40], [160, 100, 160, 100]])
    patches = sam.segment(fake, paint([]), boxes, torch.ones(2, dtype=torch.bool))
    assert np.array_equal(patches[0].mask((100, 160)), paint([("red", 1, (10, 20, 50, 40))]).any(2))
    assert patches[1].mask((100, 160)).sum() == 1


@given(st.integers(0, 9999))
def test_a_box_is_whole_and_large_enough_in_its_window(seed):
    rng = np.random.default_rng(seed)
    size = rng.integers(1, 12_000, 2)
    sides = size ** rng.random(2)
    corner = rng.random(2) * (size - sides)
    low, high = np.reshape(sam.window_for(np.r_[corner, corner + sides], *size[::-1]), (2, 2))
    assert (low >= 0).all() and (high <= size).all()
    assert (low <= corner).all() and (corner + sides <= high).all()
    assert (high - low).max() <= max(1536, 16 * sides.max())


def test_without_transformers_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(DapeError, match='extra "masks"'):
        blob_predictor().with_masks()
