import itertools

import torch
from builders import random_boxes, randomise
from torch.nn import functional as F
from torch.testing import assert_close

from dape_d2.modeling.pooled_classifier import PooledClassifier, add_pooled_logits
from dape_d2.modeling.pyramid import Pyramid
from dape_d2.utils.structures import Predictions


def test_equals_a_probe_on_features_pooled_box_by_box_without_padding():
    sizes, classifier = [(12, 16), (9, 7)], randomise(PooledClassifier(6, 3)).double()
    features = torch.randn(2, 6, 12, 16, dtype=torch.float64)
    pyramid = Pyramid.of([(12, 16)], sizes, (12, 16), features)
    agnostic = Predictions(torch.randn(2, 2, 5, 1, dtype=torch.float64), random_boxes(2, 2, 5))
    actual = add_pooled_logits(agnostic, classifier(features), pyramid, 0.25).logits

    for index in itertools.product(range(2), range(2), range(5)):
        (height, width), (x, y, w, h) = sizes[index[1]], agnostic.boxes[index]
        dy = (torch.arange(height)[:, None] + 0.5 - y * height) / max(h * height, 1)
        dx = (torch.arange(width) + 0.5 - x * width) / max(w * width, 1)
        window = torch.exp(-8 * (dx**2 + dy**2))[..., None]
        tokens = F.layer_norm(features[index[1], :, :height, :width].permute(1, 2, 0), [6])
        pooled = (tokens * window).sum((0, 1)) / window.sum()
        expected = agnostic.logits[index] + F.linear(pooled, classifier.weight, classifier.bias)
        assert_close(actual[index], expected, atol=1e-5, rtol=0)
