"""The frozen feature space: its statistics, and the direction in which to look for a class."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from detectron2.config import CfgNode
from torch import Tensor, nn
from torch.nn import functional as F

from dape_d2.utils.precision import narrow

# How much the directions in which all tokens vary count against the identity in whitening.
WHITENING = 0.25
SAMPLES_PER_IMAGE = 24
# A sample is averaged with the tokens like it, at this inverse temperature.
SMOOTHING = 8.0
KMEANS_ROUNDS = 5
MAX_OWN_SAMPLES = 16_000


class Means(NamedTuple):
    """
    Attributes:
        supports: (..., K, F), each class's mean.
        counts: (..., K) of how many.
        shapes: (..., K, 4), the mean and then the standard deviation of their `log_sizes`.
    """

    supports: Tensor
    counts: Tensor
    shapes: Tensor


class Prototypes(NamedTuple):
    """
    Attributes:
        probes: (..., K, F). A unit token's product with one is its value in that class's map.
        directions: (..., K, F) unit vectors in the whitened space.
        noise: (..., K), one over the root of the number of supports.
        shapes: as in `Means`.
    """

    probes: Tensor
    directions: Tensor
    noise: Tensor
    shapes: Tensor

    def take(self, classes: Tensor) -> "Prototypes":
        """(B, K, ...) -> those of the (B, W) classes."""
        images = torch.arange(len(classes), device=classes.device)[:, None]
        return Prototypes(*(part[images, classes] for part in self))


def unit(x: Tensor) -> Tensor:
    """Rows of length 1, in the type of `x`."""
    return x * (x * x).sum(-1, keepdim=True).clamp(min=1e-7).rsqrt().to(x)


class FeatureSpace(nn.Module):
    """Statistics of the training images' tokens. They use no label.

    Attributes:
        centre: (F,) the mean token.
        whitener: (F, F), symmetric.
        clusters: (V, F) whitened unit vectors: the centres of the tokens' k-means.
    """

    centre: Tensor
    whitener: Tensor
    clusters: Tensor

    def __init__(self, dim: int, options: CfgNode) -> None:
        """`options` is the config's `CLASS_MAPS` node."""
        super().__init__()
        self.options = options
        self.register_buffer("centre", torch.zeros(dim))
        self.register_buffer("whitener", torch.eye(dim))
        self.register_buffer("clusters", torch.zeros(options.CLUSTERS, dim))

    def forward(self, features: Tensor) -> Tensor:
        """The backbone's (..., F) tokens, centred and of length 1."""
        centre = narrow(self.centre)
        return unit(_standardised(features.to(centre)) - centre)

    def prototypes(self, of: Means) -> Prototypes:
        """Where to look for each class.

        A mean of few supports holds much that is particular to them, so it is drawn towards the
        clusters nearest to it.
        """
        options, counts = self.options, of.counts.clamp(min=1)[..., None].to(of.supports)
        pull, neighbours = (
            options.CLUSTER_WEIGHT / counts,
            min(options.NEIGHBOURS, options.CLUSTERS),
        )
        means = of.supports @ self.whitener
        directions = start = unit(means)
        for _ in range(options.NEIGHBOUR_ROUNDS):
            nearest = (directions @ self.clusters.T).topk(neighbours).indices
            directions = unit(start + pull * unit(self.clusters[nearest].sum(-2)))
        # Other objects answer more weakly than the supports do, the more so the fewer those are.
        level = (directions * means).sum(-1, keepdim=True).clamp(min=1e-2)
        level = level / (1 + options.SUPPORT_BIAS / counts)
        probes = options.OBJECT_LEVEL / level * directions @ self.whitener
        return Prototypes(probes, directions, counts[..., 0].rsqrt(), of.shapes)

    def domain_similarity(self, supports: Tensor) -> float:
        """The mean cosine of (n, F) supports with their nearest clusters."""
        return float((unit(supports @ self.whitener) @ self.clusters.T).amax(1).mean())

    def fit(self, images: Callable[[], Iterable[Tensor]]) -> None:
        """Take the statistics of the (S, F) tokens of `images`."""
        total, num_images = torch.zeros_like(self.centre), 0
        for features in images():
            total += _standardised(features.to(total)).mean(0)
            num_images += 1
        self.centre.copy_(total / num_images)
        count = max(SAMPLES_PER_IMAGE, 8 * len(self.clusters) // num_images)
        # Filled in place: small tensors kept between large ones would fragment the heap.
        plain, smooth = self.centre.new_empty(2, count * num_images, len(self.centre))
        generator = torch.Generator().manual_seed(0)
        for features, own, averaged in zip(images(), plain.split(count), smooth.split(count)):
            tokens = self(features)
            own[:] = tokens[torch.randint(len(tokens), (count,), generator=generator)]
            averaged[:] = (SMOOTHING * own @ tokens.T).softmax(-1) @ tokens
        self._whiten(plain.double())
        whitened = unit(smooth @ self.whitener)
        self.clusters.copy_(_cluster(whitened, len(self.clusters), generator))

    def move_to(self, images: Sequence[Tensor]) -> None:
        """Centre and whiten by the (S, F) tokens of a few images. The clusters are dropped.

        Images of one domain share much that sets them apart from others, and that would otherwise
        make every token resemble every class.
        """
        step = math.ceil(sum(map(len, images)) / MAX_OWN_SAMPLES)
        samples = torch.cat([features[::step] for features in images]).to(self.centre)
        self.centre.copy_(_standardised(samples).mean(0))
        self._whiten(self(samples))
        self.clusters.zero_()

    def _whiten(self, samples: Tensor) -> None:
        identity = torch.eye(len(self.centre)).to(self.centre)
        moments = WHITENING * len(identity) * samples.T @ samples / len(samples) + identity
        values, vectors = torch.linalg.eigh(moments.double())
        self.whitener.copy_(vectors * values.rsqrt() @ vectors.T)


def _standardised(features: Tensor) -> Tensor:
    return F.layer_norm(features, features.shape[-1:])


def _cluster(points: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """Spherical k-means. A centre that loses all its points becomes zero."""
    order = torch.randperm(len(points), generator=generator)
    centres = points[order[torch.arange(count) % len(order)]]
    for _ in range(KMEANS_ROUNDS):
        nearest = torch.cat([(part @ centres.T).argmax(1) for part in points.split(4096)])
        centres = unit(torch.zeros_like(centres).index_add_(0, nearest, points))
    return centres
