"""The last stage: it reads the pixels around a box, finds the object's edges and scores it again.

A token is 14 pixels wide, which is a third of a small object. A crop shows every object at one
size. Boxes are normalised cxcywh, and N counts them.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dape_d2.utils.precision import widen
from dape_d2.utils.structures import xyxy_to_cxcywh

# A crop has this many pixels a side, and reaches this many times as far as its box.
CROP_SIDE, CROP_SCALE = 48, 1.7
# An edge is placed among this many columns or rows, and the tokens' cues come in this many cells.
BINS, CUE_CELLS = CROP_SIDE // 2, CROP_SIDE // 4
WIDTHS, CODE_DIM = (48, 96), 128


class Refined(NamedTuple):
    """
    Attributes:
        boxes: (N, 4).
        logits: (N,) of their scores.
        edges: (N, 4, BINS) log-probabilities of where x0, y0, x1 and y1 lie in the crop.
        by_class: (N, K), each class's own term of the logit.
    """

    boxes: Tensor
    logits: Tensor
    edges: Tensor
    by_class: Tensor


def cut_crops(image: Tensor, boxes: Tensor) -> Tensor:
    """A (3, H, W) image in [0, 255] -> (N, 4, CROP_SIDE, CROP_SIDE): RGB, and where it ends."""
    steps = CROP_SCALE * ((torch.arange(2 * CROP_SIDE).to(boxes) + 0.5) / CROP_SIDE - 1)
    steps = steps.view(CROP_SIDE, 2).T[:, None]
    x, y = (2 * boxes[:, axis, None] - 1 + boxes[:, axis + 2, None] * steps for axis in (0, 1))
    # A pixel is the mean of 2 x 2 samples, which lie along the first two axes.
    grid = torch.stack(torch.broadcast_tensors(x[:, None, :, None], y[..., None]), dim=-1)
    samples = F.grid_sample(
        image.to(boxes)[None], grid.flatten(0, 3)[None], padding_mode="border", align_corners=False
    )
    colours = samples.view(3, 4, -1, CROP_SIDE, CROP_SIDE).sum(1).transpose(0, 1) / 256 - 2
    across, down = ((t.abs() > 1).to(t).mean(0)[:, None] for t in (x, y))
    return torch.cat([colours, torch.maximum(across[:, :, None], down[..., None])], dim=1)


def edge_doubts(edges: Tensor) -> Tensor:
    """(N, 4) mean absolute deviations of `Refined.edges`, as shares of the crop's side."""
    positions, chances = (torch.arange(BINS).to(edges) + 0.5) / BINS, edges.detach().exp()
    return (chances * (positions - (chances * positions).sum(-1, keepdim=True)).abs()).sum(-1)


def in_crops(corners: Tensor, boxes: Tensor) -> Tensor:
    """(N, 4) xyxy corners, from the image's coordinates to those of the crops of `boxes`."""
    return (corners - boxes[:, :2].repeat(1, 2)) / (CROP_SCALE * boxes[:, 2:].repeat(1, 2)) + 0.5


def _layer(inputs: int, outputs: int, stride: int = 1, size: int = 3) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, size, stride, padding=(size - stride + 1) // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


class Refiner(nn.Module):
    """A U-Net that ends in a map for each edge, which is pooled along that edge.

    Attributes:
        filters: (K, CODE_DIM), each class's own part of the score.
    """

    def __init__(self, num_classes: int) -> None:
        super().__init__()
        fine, coarse = WIDTHS
        self.stem = _layer(7, fine, 4, 6)
        self.down = _layer(fine, coarse, 2)
        self.residual = nn.ModuleList(_layer(width, width) for width in WIDTHS)
        self.position = nn.Parameter(0.1 * torch.randn(fine, CUE_CELLS, CUE_CELLS))
        self.cues = nn.Conv2d(2, fine, 3, padding=1, bias=False)
        self.summary = nn.Sequential(
            _layer(coarse, coarse, 2), nn.Flatten(), nn.Linear(9 * coarse, CODE_DIM), nn.ReLU()
        )
        self.lateral = nn.Conv2d(coarse, fine, 1)
        self.gate = nn.Linear(CODE_DIM, fine)
        self.up = nn.Sequential(_layer(fine, fine), _layer(fine, fine // 2, size=1))
        self.edge_maps = nn.Conv2d(fine // 2, 4 * BINS // CUE_CELLS, 1)
        self.edge_prior = nn.Linear(CODE_DIM, 4 * BINS)
        self.verdict = nn.Sequential(nn.Linear(CODE_DIM + 4, CODE_DIM), nn.ReLU())
        self.score = nn.Linear(CODE_DIM, 1)
        self.filters = nn.Parameter(torch.zeros(num_classes, CODE_DIM))
        nn.init.zeros_(self.cues.weight)

    def forward(
        self,
        crops: Tensor,
        boxes: Tensor,
        cues: Tensor | None = None,
        classes: Tensor | None = None,
        turns: tuple[bool, ...] = (False, False, False),
    ) -> Refined:
        """
        Args:
            crops: from `cut_crops`.
            cues: (N, 2, CUE_CELLS, CUE_CELLS), what the tokens say of the same area.
            classes: (N,). Without them, the score is that of being any object.
            turns: whether to look at the crops mirrored, upside down and transposed.
        """
        flipped = [axis for axis, turn in zip((3, 2), turns) if turn]

        def turned(x: Tensor) -> Tensor:
            x = x.flip(flipped) if flipped else x
            return x.mT if turns[2] else x

        edges, code = self._read(turned(crops), None if cues is None else turned(cues))
        verdict = self.verdict(torch.cat([code, 40 * edge_doubts(edges) - 1], dim=1))
        logits, by_class = self.score(verdict)[:, 0], widen(verdict @ self.filters.T)
        if classes is not None:
            logits = logits + by_class.gather(1, classes[:, None])[:, 0]

        x0, y0, x1, y1 = (edges[:, [1, 0, 3, 2]] if turns[2] else edges).unbind(1)
        x0, x1 = (x1.flip(1), x0.flip(1)) if turns[0] else (x0, x1)
        y0, y1 = (y1.flip(1), y0.flip(1)) if turns[1] else (y0, y1)
        edges = torch.stack([x0, y0, x1, y1], dim=1)
        positions = (torch.arange(BINS).to(boxes) + 0.5) / BINS
        found = xyxy_to_cxcywh((edges.exp() * positions).sum(-1))
        centres = boxes[:, :2] + CROP_SCALE * boxes[:, 2:] * (found[:, :2] - 0.5)
        sides = CROP_SCALE * boxes[:, 2:] * found[:, 2:].clamp(min=2 / BINS)
        return Refined(torch.cat([centres, sides], dim=1), widen(logits), edges, by_class)

    def _read(self, crops: Tensor, cues: Tensor | None) -> tuple[Tensor, Tensor]:
        """The (N, 4, BINS) log-probabilities, and a (N, CODE_DIM) summary of each crop."""
        # Faint objects get as much contrast as any.
        centred = crops[:, :3] - crops[:, :3].mean((2, 3), keepdim=True)
        scaled = centred * (centred.square().mean((1, 2, 3), keepdim=True) + 0.003).rsqrt()
        x = torch.cat([crops, scaled], dim=1).contiguous(memory_format=torch.channels_last)
        fine = self.stem(x) + self.position
        fine = fine if cues is None else fine + self.cues(cues)
        fine = fine + self.residual[0](fine)
        coarse = self.down(fine)
        coarse = coarse + self.residual[1](coarse)
        code = self.summary(coarse)
        # What the object looks like decides which details count.
        fine = fine * (1 + self.gate(code))[..., None, None]
        x = self.up(fine + F.interpolate(self.lateral(coarse), scale_factor=2.0))
        maps = widen(self.edge_maps(x)).chunk(4, dim=1)  # a cell has a channel for each of its bins
        pooled = [own.amax(2 + edge % 2).mT.flatten(1) for edge, own in enumerate(maps)]
        logits = torch.stack(pooled, dim=1) + self.edge_prior(code).unflatten(1, (4, BINS))
        return logits.log_softmax(-1), code
