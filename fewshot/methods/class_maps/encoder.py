"""From one class's evidence to a memory, and to proposals of that class."""

import torch
from detectron2.config import CfgNode
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import nms

from dape_d2.losses.overlap import iou_and_giou
from dape_d2.modeling.layers import MLP, LayerNorm
from dape_d2.utils.precision import widen
from dape_d2.utils.structures import Predictions, cxcywh_to_xyxy, xyxy_to_cxcywh
from dape_d2.utils.tracing import is_exporting, smaller

from .evidence import MAP_CHANNELS

# With more queries, the overlaps of all their candidates would take gigabytes.
MAX_DENSE_NMS = 300


def _conv(in_channels: int, out_channels: int, stride: int = 1) -> nn.Conv2d:
    conv = nn.Conv2d(in_channels, out_channels, 3, stride, padding=1)
    nn.init.kaiming_normal_(conv.weight, nonlinearity="linear")
    return conv


def move_boxes(boxes: Tensor, deltas: Tensor) -> Tensor:
    """Scale cxcywh boxes, then shift them by a share of their new size."""
    deltas = widen(deltas)
    sides = boxes[..., 2:] * deltas[..., 2:].clamp(-4, 4).exp()
    return torch.cat([boxes[..., :2] + deltas[..., :2] * sides, sides], dim=-1)


def clip_boxes(boxes: Tensor) -> Tensor:
    """The part of normalised cxcywh boxes that is in the image, never without area."""
    boxes = xyxy_to_cxcywh(cxcywh_to_xyxy(boxes).clamp(0, 1))
    return torch.cat([boxes[..., :2], boxes[..., 2:].clamp(min=0.002)], dim=-1)


class MapEncoder(nn.Module):
    """A small U-Net that runs once for each pair of an image and a class.

    Attributes:
        filters: (K, F, C), each class's own reading of the tokens. All else is shared by classes.
    """

    def __init__(self, *, num_classes: int, token_dim: int, stem_dim: int, dim: int) -> None:
        super().__init__()
        self.filters = nn.Parameter(torch.zeros(num_classes, token_dim, stem_dim))
        self.appearance = nn.Linear(token_dim, stem_dim)
        self.stem = _conv(MAP_CHANNELS, stem_dim)
        self.fine = _conv(stem_dim, stem_dim)
        self.down = nn.ModuleList(_conv(channels, dim, 2) for channels in (stem_dim, dim, dim))
        self.residual = nn.ModuleList(_conv(dim, dim) for _ in range(3))
        self.up = nn.ModuleList(_conv(dim, dim) for _ in range(2))
        self.lateral = nn.Conv2d(dim, stem_dim, 1)
        self.output = _conv(stem_dim, dim)

    def read_tokens(self, tokens: Tensor, classes: Tensor, gates: Tensor | None) -> Tensor:
        """(B, S, F) unit tokens -> (B, W, S, C) for the (B, W) classes.

        Args:
            gates: (B, W), false for pairs that must do without the tokens.
        """
        gain, seen = tokens.shape[-1] ** 0.5, self.appearance.weight.T + self.filters[classes]
        gates = torch.ones_like(classes) if gates is None else gates
        weights = (gain * seen * gates[..., None, None]).transpose(1, 2).flatten(2)
        read = (tokens @ weights).unflatten(2, (classes.shape[1], -1)).transpose(1, 2)
        return read + (self.appearance.bias * gates[..., None, None]).to(read)

    def forward(self, channels: Tensor, read: Tensor, grid: tuple[int, int]) -> list[Tensor]:
        """(B, W, S, ...) channels and readings -> (P, C, h, w), and the same at half the size."""

        def as_map(x: Tensor) -> Tensor:
            return x.flatten(0, 1).unflatten(1, grid).permute(0, 3, 1, 2)

        x = self.stem(as_map(channels)) + as_map(read)
        levels = [self.fine(x.relu_()).relu_()]
        for down, residual in zip(self.down, self.residual):
            x = down(levels[-1]).relu_()
            levels.append(x + residual(x).relu_())
        x = levels[3]
        for up, skip in zip(self.up, (levels[2], levels[1])):
            x = up(skip + _doubled(x, skip)).relu_()
        return [self.output(levels[0] + _doubled(self.lateral(x), levels[0])).relu_(), x]


def _doubled(x: Tensor, like: Tensor) -> Tensor:
    return F.interpolate(x, scale_factor=2.0)[..., : like.shape[2], : like.shape[3]]


class Proposer(nn.Module):
    """The first stage: each token votes for the box of the object that it belongs to."""

    def __init__(self, dim: int, options: CfgNode) -> None:
        """`options` is the config's `CLASS_MAPS` node."""
        super().__init__()
        self.options = options
        self.head = MLP(dim, dim, 5)
        self.norm = LayerNorm(dim)
        with torch.no_grad():
            self.head.get_parameter("layers.1.weight").mul_(0.01)
            self.head.get_parameter("layers.1.bias")[4] = -3

    def forward(self, features: Tensor, centres: Tensor, token_size: Tensor) -> Predictions:
        """(P, S, C) features at (S, 2) normalised centres -> a box and one logit for each.

        Args:
            token_size: (2,), or (P, 1, 2) if each pair's anchors are scaled.
        """
        sides = self.options.ANCHOR_SIDE * token_size
        anchors = torch.cat(torch.broadcast_tensors(centres, sides), dim=-1)
        output = widen(self.head(features))
        return Predictions(output[..., 4:], move_boxes(anchors, output[..., :4]), None, features)

    @torch.no_grad()
    def select(self, dense: Predictions, grid: tuple[int, int], count: int) -> Tensor:
        """(P, N) indices of the best tokens, with duplicates last."""
        heat = dense.logits[..., 0].unflatten(1, (1, *grid))
        # Peaks get a bonus, or a large object's many tokens would crowd out the small objects.
        scores = (heat + (F.max_pool2d(heat, 3, 1, 1) == heat)).flatten(1)
        limit = smaller(self.options.NMS_CANDIDATES * count, scores.shape[1])
        scores, candidates = scores.topk(limit)
        boxes = clip_boxes(dense.boxes.gather(1, candidates[..., None].expand(-1, -1, 4)))
        threshold = self.options.PROPOSAL_NMS_THRESH
        if count > MAX_DENSE_NMS and not is_exporting():
            kept = torch.zeros_like(scores, dtype=torch.bool)
            for row, corners, own in zip(kept, cxcywh_to_xyxy(boxes), scores):
                row[nms(corners, own, threshold)] = True
        else:
            overlaps = iou_and_giou(boxes[:, :, None], boxes[:, None])[0]
            kept = survivors(overlaps, threshold, self.options.NMS_ROUNDS)
        return candidates.gather(1, (scores + 100 * kept).topk(smaller(count, limit)).indices)


def survivors(overlaps: Tensor, threshold: float, rounds: int) -> Tensor:
    """NMS in tensors of fixed shape, from (..., N, N) overlaps of boxes in order of their score.

    Each round settles one more link of a chain of overlaps (Zheng et al.'s Cluster-NMS).
    """
    covers = (overlaps > threshold).to(overlaps).triu(1)
    kept = torch.ones_like(overlaps[..., :1, :])
    for _ in range(rounds):
        with torch.autocast(overlaps.device.type, enabled=False):
            kept = (kept @ covers == 0).to(overlaps)
    return kept[..., 0, :] > 0
