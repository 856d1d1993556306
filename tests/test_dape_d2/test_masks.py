import json
import math

import numpy as np
import pytest
import torch
from builders import SMALL_VIT, config, image_input, random_model
from detectron2.structures import Boxes, Instances
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pycocotools import mask as mask_util
from torch.nn import functional as F
from torch.testing import assert_close

from dape_d2 import DapeError
from dape_d2.data.catalog import load_dataset
from dape_d2.data.mapper import Mapper
from dape_d2.data.masks import check_masks, encode, to_rle
from dape_d2.evaluation import coco_average_precision
from dape_d2.evaluation.masks import MaskEvaluator
from dape_d2.losses import HungarianMatcher
from dape_d2.losses.masks import MaskCriterion
from dape_d2.modeling.mask_head import add_masks
from dape_d2.ops.mask_features import MaskFeatures
from dape_d2.utils.structures import BACKGROUND, Predictions, Targets

# An L: its box alone would not tell a flipped mask from a right one.
POLYGON = [8, 4, 24, 4, 24, 28, 48, 28, 48, 40, 8, 40]
SHAPE = np.zeros((48, 64), bool)
SHAPE[4:40, 8:24] = SHAPE[28:40, 8:48] = True
_edges = np.flatnonzero(np.diff(SHAPE.T.ravel())) + 1
SEGMENTATIONS = {
    "polygon": [POLYGON, [1, 1, 5, 5]],
    "runs": {"size": [48, 64], "counts": np.diff([0, *_edges, SHAPE.size]).tolist()},
    "string": {"size": [48, 64], "counts": encode(SHAPE)["counts"].decode()},
}


def write_data(folder, *objects):
    Image.fromarray(SHAPE.astype(np.uint8) * 255).convert("RGB").save(folder / "l.png")
    common = {"image_id": 1, "category_id": 1, "bbox": [8, 4, 40, 36]}
    content = {
        "images": [{"id": 1, "file_name": "l.png", "height": 48, "width": 64}],
        "categories": [{"id": 1, "name": "L"}],
        "annotations": [common | fields for fields in objects],
    }
    (folder / "data.json").write_text(json.dumps(content))
    return load_dataset(str(folder / "data.json"))


@pytest.mark.parametrize("kind", SEGMENTATIONS)
def test_masks_follow_pixels_through_augmentation(tmp_path, kind):
    crowd = {"segmentation": SEGMENTATIONS["runs"], "iscrowd": 1}
    (record,) = write_data(tmp_path, {"segmentation": SEGMENTATIONS[kind]}, crowd).records
    assert np.array_equal(mask_util.decode(to_rle(record["annotations"][0], record)), SHAPE)
    options = {"crop_sides": (70, 90), "sizes_before_crop": [96], "flip": True, "masks": True}
    mapper = Mapper(is_train=True, min_sizes=[96, 140], max_size=200, **options)
    for seed in range(12):
        mapped = mapper(record, seed)
        (mask,) = mapped["instances"].gt_masks.tensor
        assert (mask != (mapped["image"][0] > 127)).float().mean() < 0.02


@pytest.mark.parametrize(
    ("segmentation", "cause"),
    [
        (None, "missing"),
        ([[1, 1, 5, 5]], "three points"),
        ([POLYGON[1:]], "reshape"),
        ([[*POLYGON, "nan", 1]], "not finite"),
        ({"size": [64, 48], "counts": [3072]}, "size"),
        ({"size": [48, 64], "counts": [5000]}, "add up"),
        ({"size": [48, 64], "counts": [4000, -928]}, "add up"),
        ({"size": [48, 64], "counts": SEGMENTATIONS["string"]["counts"][:20]}, "add up"),
        ({"size": [48, 64], "counts": None}, "None"),
    ],
)
def test_unusable_masks_are_named(tmp_path, segmentation, cause):
    with pytest.raises(DapeError, match=rf"l\.png.*{cause}"):
        check_masks(write_data(tmp_path, {"segmentation": segmentation}))


@given(height=st.integers(1, 90), width=st.integers(1, 90), density=st.floats(0, 1))
def test_any_compressed_mask_is_read_back(height, width, density):
    code = encode(torch.rand(height, width).numpy() < density)
    assert to_rle({"segmentation": code}, {"height": height, "width": width}) == code


def test_evaluator_scores_masks_apart_from_boxes_and_ignores_crowds(tmp_path):
    corner = np.zeros_like(SHAPE)
    corner[:10, 54:] = True
    crowd = {"segmentation": encode(corner), "iscrowd": 1, "bbox": [54, 0, 10, 10]}
    crowd["segmentation"]["counts"] = crowd["segmentation"]["counts"].decode()
    dataset = write_data(tmp_path, {"segmentation": [POLYGON]}, crowd)
    # 576 of the L's 864 pixels: an IoU of 0.67, which passes 4 of the 10 thresholds.
    upright = SHAPE & (np.arange(64) < 24)
    found = Instances(
        (48, 64),
        pred_boxes=Boxes(torch.tensor([[54.0, 0, 64, 10], [8, 4, 48, 40]])),
        scores=torch.tensor([0.9, 0.8]),
        pred_classes=torch.zeros(2, dtype=torch.int64),
        pred_masks=torch.from_numpy(np.stack([corner, upright])),
    )
    evaluator = MaskEvaluator(dataset, coco_average_precision)
    assert evaluator.evaluate()["segm"]["AP"] == 0
    evaluator.process(dataset.records, [{"instances": found}])
    scores = evaluator.evaluate()
    assert (scores["bbox"]["AP"], scores["segm"]["AP"]) == pytest.approx((100, 40))


def dense_losses(logits, truth):
    p = logits.sigmoid()
    dice = 1 - 2 * (p * truth).sum() / (p + truth).sum()
    return 5 * F.binary_cross_entropy_with_logits(logits, truth.to(logits)), 5 * dice


@pytest.fixture
def scene():
    """Smooth features padded on the right, two objects and three queries, with their masks."""
    coarse = torch.randn(1, 4, 3, 5, dtype=torch.float64)
    values = F.interpolate(coarse, (12, 20), mode="bicubic")[0].permute(1, 2, 0)
    embeddings = 2 * torch.randn(1, 3, 4, dtype=torch.float64)
    dense = F.interpolate(
        (values @ embeddings[0].T).permute(2, 0, 1)[None], (48, 80), mode="bilinear"
    )
    truth = torch.from_numpy(np.stack([SHAPE, ~SHAPE]))
    boxes = torch.tensor([[[0.5, 0.5, 0.5, 0.5]] * 2], dtype=torch.float64)
    targets = Targets(
        torch.zeros(1, 2, dtype=torch.int64), boxes, torch.ones(1, 2, dtype=torch.bool)
    )
    features = MaskFeatures(values, torch.tensor([0.8, 1], dtype=torch.float64))
    return (embeddings, [features], [truth], targets), dense[0, :, :, :64]


@pytest.mark.parametrize("box_scale", [0, 1.5])
def test_sampled_losses_approach_the_dense_ones(scene, box_scale):
    inputs, dense = scene
    criterion = MaskCriterion(
        num_points=100_000, oversampling=1, uncertain_share=0, box_scale=box_scale
    )
    actual = criterion(*inputs, torch.tensor([[1, BACKGROUND, 0]]))
    window = np.s_[6:42, 8:56] if box_scale else np.s_[:]
    pairs = [dense_losses(dense[q][window], inputs[2][0][g][window]) for q, g in ((0, 1), (2, 0))]
    assert_close(list(actual.values()), [sum(x) for x in zip(*pairs)], rtol=0.02, atol=0)


def test_matching_cost_approaches_the_dense_one_and_decides_between_equal_boxes(scene):
    inputs, dense = scene
    cost = MaskCriterion(num_points=100_000).cost(*inputs)
    expected = [[sum(dense_losses(logits, truth)) for logits in dense] for truth in inputs[2][0]]
    assert_close(cost[0], torch.tensor(expected, dtype=torch.float64), rtol=0.02, atol=0)
    alike = Predictions(torch.zeros(1, 3, 1), torch.full((1, 3, 4), 0.5))
    worked = torch.tensor([[[9.0, 9, 1], [9, 1, 9]]])
    assert HungarianMatcher()(alike, inputs[3], worked).tolist() == [[BACKGROUND, 1, 0]]


@pytest.mark.parametrize("box_scale", [0, 1])
def test_most_points_lie_where_the_mask_is_uncertain(box_scale):
    ramp = MaskFeatures(torch.linspace(-1, 1, 200)[:, None].expand(4, -1, -1), torch.ones(2))
    first = torch.zeros(1, 1, dtype=torch.int64)
    targets = Targets(first, torch.tensor([[[0.5, 0.5, 1, 1]]]), first == 0)
    truth = [(ramp.values[None, :, :, 0] > 0)]
    criterion = MaskCriterion(num_points=20_000, box_scale=box_scale)
    loss = criterion(torch.ones(1, 1, 1), [ramp], truth, targets, first)["loss_mask"] / 5
    # Three quarters of the points lie in the most uncertain quarter of the image.
    near, anywhere = (F.softplus(-torch.linspace(0, end, 999)).mean() for end in (0.25, 1))
    assert_close(loss, 0.75 * near + 0.25 * anywhere, atol=2e-3, rtol=0)


@pytest.mark.parametrize("box_scale", [0, 2])
def test_predicted_masks_are_the_upsampled_and_unpadded_logits(scene, box_scale):
    (embeddings, (features,), *_), dense = scene
    boxes = Boxes(torch.tensor([[20.0, 10, 40, 30]] * 3))
    found = Instances((48, 64), pred_boxes=boxes, scores=torch.tensor([1, 1e-2, 1e-4]).double())
    found.pred_boxes.tensor = found.pred_boxes.tensor.double()
    found = add_masks(found, embeddings[0], features, box_scale)
    expected = dense > 0
    if box_scale:
        expected[:, 40:] = expected[:, :, :10] = expected[:, :, 50:] = False
    assert torch.equal(found.pred_masks, expected)
    assert found.scores[0] == pytest.approx(dense[0][expected[0]].sigmoid().mean())


@given(size=st.tuples(st.integers(1, 300), st.integers(1, 300)))
@torch.no_grad()
def test_masks_are_made_for_kept_queries_at_the_requested_size(size):
    model = random_model(config(*SMALL_VIT, "TEST.DETECTIONS_PER_IMAGE", 2, name="mask_lite.yaml"))
    image = image_input(50, 70) | {"height": size[0], "width": size[1]}
    found = model([image])[0]["instances"]
    assert found.pred_masks.shape == (len(found), *size)
    assert 0 < len(found) <= 2
    assert all(map(math.isfinite, found.scores))
