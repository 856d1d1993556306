"""The mask branch: features at a quarter of the image's size, and masks from queries.

Shapes: B images, N queries, C the decoder's channels, D the mask features'.
"""

from collections.abc import Sequence

import torch
from detectron2.structures import Instances
from torch import Tensor, nn
from torch.nn import functional as F

from ..ops.mask_features import MaskFeatures, sample_points
from ..utils.structures import cxcywh_to_xyxy, enlarge, xyxy_to_cxcywh
from .layers import MLP
from .neck import conv_norm
from .pyramid import pad_maps

STRIDE = 4


class MaskStem(nn.Sequential):
    """Stride-4 features for a frozen ViT, whose patches are too coarse for outlines."""

    def __init__(self, dim: int, patch_size: int) -> None:
        super().__init__(
            nn.Conv2d(3, dim // 2, 3, 2, 1),
            nn.ReLU(inplace=True),
            nn.Conv2d(dim // 2, dim, 3, 2, 1),
            nn.ReLU(inplace=True),
        )
        self.patch_size = patch_size

    def extract(self, images: Sequence[Tensor], sizes: Sequence[Sequence[int]]) -> Tensor:
        """Normalised (3, H, W) images, and their sizes in whole patches' pixels -> (B, D, h, w)."""
        # Each patch gets a whole number of cells, so that both maps are padded alike.
        pixels = STRIDE * round(self.patch_size / STRIDE)
        resized = [
            F.interpolate(
                image[None], [s // self.patch_size * pixels for s in size], mode="bilinear"
            )
            for image, size in zip(images, sizes)
        ]
        return self(pad_maps([image[0].permute(1, 2, 0) for image in resized], self.training))


class MaskHead(nn.Module):
    """F_mask and W_M of equation 23."""

    def __init__(self, fine_channels: int, dim: int, mask_dim: int) -> None:
        super().__init__()
        self.lateral = conv_norm(fine_channels, mask_dim, kernel=1, stride=1)
        self.from_memory = nn.Identity() if dim == mask_dim else nn.Conv2d(dim, mask_dim, 1)
        self.fuse = conv_norm(mask_dim, mask_dim, kernel=3, stride=1)
        self.output = nn.Conv2d(mask_dim, mask_dim, 1)
        self.embed = MLP(dim, dim, dim, mask_dim)

    def forward(self, fine: Tensor, memory: Tensor) -> Tensor:
        """A stride-4 map and the memory's finest (B, C, H, W) level -> (B, D, h, w)."""
        memory = self.from_memory(memory.contiguous(memory_format=torch.channels_last))
        fused = self.lateral(fine) + F.interpolate(memory, fine.shape[2:], mode="bilinear")
        return self.output(self.fuse(fused).relu_())


def add_masks(
    detections: Instances, embeddings: Tensor, features: MaskFeatures, box_scale: float
) -> Instances:
    """Give one image's detections `pred_masks`, and scale each score by its mask's confidence.

    Args:
        embeddings: (n, D), one for each detection.
        box_scale: if positive, a mask lies within its box enlarged by this factor.
    """
    height, width = detections.image_size
    boxes = detections.pred_boxes.tensor
    limits = boxes.new_tensor([width, height] * 2)
    windows = limits.expand_as(boxes) * boxes.new_tensor([0, 0, 1, 1])
    if box_scale:
        windows = cxcywh_to_xyxy(enlarge(xyxy_to_cxcywh(boxes), box_scale)).clamp(0).minimum(limits)
    xs, ys = ((torch.arange(n, device=boxes.device) + 0.5).to(boxes) / n for n in (width, height))
    masks = boxes.new_zeros(len(boxes), height, width, dtype=torch.bool)
    confidence = torch.zeros_like(detections.scores)
    logits = features.logits(embeddings)
    # One at a time: at the image's full size, only the boolean masks are ever held together.
    for index, (x0, y0, x1, y1) in enumerate(windows.round().long().tolist()):
        points = torch.stack(torch.meshgrid(xs[x0:x1], ys[y0:y1], indexing="xy"), dim=-1)
        window = sample_points(logits[index, None], points.view(1, -1, 2) * features.extent)
        inside = window.view(points.shape[:2]) > 0
        masks[index, y0:y1, x0:x1] = inside
        confidence[index] = (window.sigmoid().flatten() * inside.flatten()).sum()
        confidence[index] /= inside.sum().clamp(min=1)
    detections.scores = detections.scores * confidence
    detections.pred_masks = masks
    return detections[detections.scores.argsort(descending=True, stable=True)]
