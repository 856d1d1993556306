"""The pyramid's geometry, proposal selection, the Shifted Query Sampler and denoising."""

import torch
from builders import config, image_input, random_boxes, random_model, randomise
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F
from torch.testing import assert_close

from dape_d2.modeling.decoder import SelfAttention
from dape_d2.modeling.denoising import Denoiser
from dape_d2.modeling.first_stage import FirstStage
from dape_d2.modeling.position_encoder import AttentionBias
from dape_d2.modeling.pyramid import Pyramid
from dape_d2.modeling.query_sampler import ShiftedQuerySampler
from dape_d2.utils.structures import BACKGROUND, Predictions, Targets, cxcywh_to_xyxy

DOUBLE = torch.zeros((), dtype=torch.float64)


@given(height=st.integers(1, 96), width=st.integers(1, 160))
def test_padding_is_the_nearest_resized_pixel_mask(height, width):
    shapes = [(12, 20), (3, 5), (2, 3)]
    pyramid = Pyramid.of(shapes, [(height, width), (1, 1)], (96, 160), DOUBLE)
    mask = torch.ones(1, 1, 96, 160)
    mask[..., :height, :width] = 0
    expected = torch.cat([F.interpolate(mask, shape).flatten() for shape in shapes])
    assert torch.equal(pyramid.padding[0], expected.bool())


def test_sqs_reads_every_level_at_the_refined_centre():
    """Each token holds its own position, so a bilinear sample must return the sampled point."""
    pyramid = Pyramid.of([(16, 24), (8, 12)], [(128, 192), (96, 64)], (128, 192), DOUBLE)
    sampler = randomise(ShiftedQuerySampler(dim=2, num_queries=7, num_levels=2)).double()
    memory = pyramid.centres * (1 + pyramid.levels[:, None])
    proposals = random_boxes(2, 7)

    centres, projection = proposals[..., :2], sampler.level_projection
    w_0, w_1 = projection.weight.chunk(2, dim=1)
    expected = centres @ w_0.T + 2 * centres @ w_1.T + projection.bias  # equation 4
    expected = expected + sampler.embedding_projection(sampler.embedding.weight)  # equation 5
    assert_close(sampler(memory, pyramid, proposals), expected)


def test_model_samples_at_shifted_centres_not_at_tokens():
    model, seen = random_model(config()), {}
    last = model.first_stage.box_head.layers[-1]
    last.weight.data.zero_()
    last.bias.data = torch.tensor([0.5, -0.25, 0, 0])
    model.first_stage.register_forward_hook(lambda _, args, out: seen.update(dense=out))
    model.query_sampler.register_forward_pre_hook(lambda _, args: seen.update(args=args))
    model.predict([image_input(96, 96)])

    _, pyramid, proposals = seen["args"]
    tokens = pyramid.centres[0, model.first_stage.select(seen["dense"])[0]]
    assert_close(proposals[0, :, :2], (tokens.logit() + torch.tensor([0.5, -0.25])).sigmoid())


def test_selection_puts_duplicates_after_distinct_boxes_and_invalid_tokens_last():
    a, b = [0.3, 0.3, 0.2, 0.2], [0.7, 0.7, 0.2, 0.2]
    dense = Predictions(
        logits=torch.tensor([9.0, 4, 5, 3, 2]).view(1, 5, 1),
        boxes=torch.tensor([[b, a, a, b, a]]),
        valid=torch.tensor([[False, True, True, True, True]]),
    )

    def select(count, nms_thresh):
        options = {"dim": 8, "num_classes": 1, "anchor_size": 0.1}
        stage = FirstStage(num_proposals=count, nms_thresh=nms_thresh, nms_candidates=4, **options)
        return stage.select(dense)[0].tolist()

    assert select(2, 0.8) == [2, 3]
    assert select(9, 0.8) == [2, 3, 1, 4, 0]
    assert select(2, 1.0) == [2, 1]


def test_denoising_groups():
    boxes = torch.tensor([0.5, 0.5, 0.2, 0.1]).expand(2, 2, 4)
    targets = Targets(torch.ones(2, 2).long(), boxes, torch.tensor([[True, True], [True, False]]))
    denoiser = Denoiser(dim=8, num_classes=50, num_positives=1001)
    noised = denoiser(targets)

    assert noised.num_groups == 500
    none = BACKGROUND
    assert noised.assignment.tolist() == [[0, 1, none, none] * 500, [0, none, none, none] * 500]
    moved = (cxcywh_to_xyxy(noised.boxes[0]) - cxcywh_to_xyxy(boxes[0, 0])).abs()
    moved = (moved / torch.tensor([0.1, 0.05] * 2)).view(500, 2, 8)
    assert moved[:, 0].max() <= 1.0001
    assert moved[:, 1].mean() > 1
    assert (noised.boxes[..., 2:] >= 0).all()
    relabelled = (noised.content[0] != denoiser.label_embedding.weight[1]).any(-1)
    assert 0.2 < relabelled.float().mean() < 0.3


def test_denoising_queries_are_hidden_from_all_but_their_group():
    targets = Targets(torch.zeros(1, 1).long(), random_boxes(1, 1), torch.ones(1, 1).bool())
    groups = Denoiser(dim=8, num_classes=2, num_positives=2)(targets).groups(num_queries=3)
    layer = SelfAttention(8, num_heads=2)
    jacobian = torch.autograd.functional.jacobian(
        lambda x: layer(x, 0 * x, AttentionBias(), groups)[0, :, 0], torch.randn(1, 7, 8)
    )
    assert jacobian[:, 0].any(-1).int().tolist() == [
        *[[1, 1, 0, 0, 1, 1, 1]] * 2,
        *[[0, 0, 1, 1, 1, 1, 1]] * 2,
        *[[0, 0, 0, 0, 1, 1, 1]] * 3,
    ]
