"""Masks for boxes, from SAM 2."""

import functools
import math
from collections import defaultdict
from typing import Any

import cv2
import numpy as np
import torch
from PIL import Image
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor
from torchvision.transforms.functional import normalize, to_tensor

from ..utils.errors import DapeError
from .fields import NO_PATCH, Column, Patch
from .tiling import Window

SAM = "facebook/sam2.1-hiera-tiny"
REVISION = "de431c4043854a71d8101e17995dfe596bf101a5"
# SAM's masks have 256 cells a side, so a box should span this share of its window: 16 cells.
MIN_SHARE = 1 / 16
# A window has at least the pixels of SAM's input, since each one costs a pass.
MIN_WINDOW = 1024
# Detected boxes may be too tight, so a mask may pass its box by this share of each side.
MARGIN = 0.1
# A mask is kept at no more than twice SAM's own resolution.
MAX_PATCH_SIDE = 512


@functools.cache
def load_sam(device: str) -> Any:
    """One copy serves all predictors."""
    try:
        from transformers import Sam2Config, Sam2Model
    except ImportError as error:
        raise DapeError(
            'Masks need the extra "masks". Run `pip install "transformers>=5"`.'
        ) from error
    try:
        # The checkpoint is that of the video model, whose name would draw a warning.
        options, _ = Sam2Config.get_config_dict(SAM, revision=REVISION)
        config = Sam2Config.from_dict(options | {"model_type": Sam2Config.model_type})
        model = Sam2Model.from_pretrained(SAM, revision=REVISION, config=config)
    except Exception as error:  # transformers passes on the errors of several libraries
        raise DapeError(f"Cannot load {SAM} from the hub: {error}") from error
    return model.to(device).eval()


@torch.no_grad()
def segment(sam: Any, pixels: np.ndarray, boxes: Tensor, chosen: Tensor) -> Column:
    """A `Patch` for each box, which depends on no other box.

    Args:
        pixels: (H, W, 3) uint8 RGB.
        boxes: (n, 4), as (x0, y0, x1, y1) in pixels.
        chosen: (n,) bool. The other boxes get empty patches.
    """
    patches, by_window = Column([NO_PATCH] * len(boxes)), defaultdict(list)
    for index in chosen.nonzero()[:, 0].tolist():
        by_window[window_for(boxes[index].numpy(), *pixels.shape[:2])].append(index)
    side = sam.config.prompt_encoder_config.image_size
    for window, indices in by_window.items():
        x0, y0, x1, y1 = window
        view = Image.fromarray(pixels[y0:y1, x0:x1]).resize((side, side), Image.Resampling.BILINEAR)
        inputs = normalize(to_tensor(view), IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD)
        features = sam.get_image_embeddings(inputs[None].to(sam.device))
        origin, size = torch.tensor([x0, y0] * 2), torch.tensor([x1 - x0, y1 - y0] * 2)
        # One at a time: the decoder takes tens of megabytes for each box of a batch.
        for index in indices:
            prompt = ((boxes[index] - origin) * side / size).view(1, 1, 4).to(sam.device)
            output = sam(image_embeddings=features, input_boxes=prompt, multimask_output=False)
            logits = output.pred_masks[0, 0, 0].float().cpu().numpy()
            patches[index] = _cut_out(logits, window, boxes[index].numpy())
    return patches


def window_for(box: np.ndarray, height: int, width: int) -> Window:
    """The part of an image in which SAM sees a box: the whole, unless the box would be too small.

    Windows lie on fixed grids, one for each power of two, so that neighbours share a pass.
    """
    widest = max(MIN_WINDOW, (box[2:] - box[:2]).max() / MIN_SHARE)
    if max(height, width) <= max(widest, 1.5 * MIN_WINDOW):
        return 0, 0, width, height
    size = MIN_WINDOW * 2 ** int(math.log2(widest / MIN_WINDOW))

    def span(centre: float, side: int) -> tuple[int, int]:
        # Neighbours overlap by twice the largest box that they serve.
        slack = max(0, side - size)
        starts = np.linspace(0, slack, 1 + math.ceil(slack / (size * (1 - 4 * MIN_SHARE))))
        start = round(starts[np.abs(starts + size / 2 - centre).argmin()])
        return start, min(side, start + size)

    (x0, x1), (y0, y1) = map(span, (box[:2] + box[2:]) / 2, (width, height))
    return x0, y0, x1, y1


def _cut_out(logits: np.ndarray, window: Window, box: np.ndarray) -> Patch:
    """The mask around a box, from (h, w) logits of its window. If it is empty, the box itself."""
    origin, end = np.reshape(window, (2, 2))

    def bounds(margin: float) -> tuple[np.ndarray, np.ndarray]:
        extra = margin * (box[2:] - box[:2])
        low = np.floor(box[:2] - extra).astype(int).clip(origin, end - 1)
        return low, np.ceil(box[2:] + extra).astype(int).clip(low + 1, end)

    low, high = bounds(MARGIN)
    size, cells = np.minimum(high - low, MAX_PATCH_SIDE), logits.shape[::-1] / (end - origin)
    # From the centres of the patch's pixels to those of the logits' cells.
    step = (high - low) / size * cells
    transform = np.column_stack([np.diag(step), (low - origin) * cells + (step - 1) / 2])
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    mask = cv2.warpAffine(logits, transform, size, None, flags, cv2.BORDER_REPLICATE) > 0
    if not mask.any():
        mask, (low, high) = np.ones((1, 1), bool), bounds(0)
    x0, y0, x1, y1 = map(int, (*low, *high))
    return Patch.of(mask, (x0, y0, x1, y1))
