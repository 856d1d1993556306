"""What an exported file computes for one image."""

from typing import Any

import torch
from detectron2.config import CfgNode
from torch import Tensor, nn
from torchvision.ops import box_iou

from dape_d2.modeling import DAPE, FrozenViT
from dape_d2.predict.duplicates import rival_classes
from dape_d2.utils.structures import cxcywh_to_xyxy
from dape_d2.utils.tracing import larger, smaller

from ..methods.class_maps import ClassMaps
from ..methods.class_maps.encoder import survivors
from ..methods.class_maps.search import Found
from .operators import PlainOperators, resize

# How long a chain of overlapping boxes the graph resolves.
NMS_ROUNDS = 8


class Graph(nn.Module):
    def __init__(self, model: ClassMaps | DAPE, cfg: CfgNode) -> None:
        super().__init__()
        self.model, self.cfg = model, cfg
        self.rivals = rival_classes(cfg, model.class_names).float()
        # The tracer takes weights only from submodules.
        self.trunk = model.backbone.trunk if isinstance(model.backbone, FrozenViT) else None

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """(H, W, 3) uint8 RGB -> (D, 4) xyxy boxes in its pixels, and (D,) scores and classes."""
        test = self.cfg.TEST
        with PlainOperators():
            found = self._find(self._shown(image))
            rivals = self.rivals[found.classes[0]][:, found.classes[0]]
            found = _suppress(found, rivals, test.CROSS_CLASS_NMS_THRESH)
            boxes, scores, classes = (x[0] for x in found.best(test.DETECTIONS_PER_IMAGE))
        sides = [boxes[:, i] * image.shape[1 - i % 2] for i in range(4)]
        return torch.stack(sides, dim=1), scores, classes

    def _shown(self, image: Tensor) -> Tensor:
        """(3, h, w), as `View.resize` gives it."""
        options, sides = self.cfg.INPUT, image.shape[:2]
        bounds = (options.MIN_SIZE_TEST, smaller(*sides)), (options.MAX_SIZE_TEST, larger(*sides))
        size = [
            larger(1, smaller(*((2 * side * new + old) // (2 * old) for new, old in bounds)))
            for side in sides
        ]
        # TensorRT moves no uint8 about.
        return (resize(image.float(), size, 0) + 0.5).floor().permute(2, 0, 1)

    def _find(self, pixels: Tensor) -> Found:
        model: Any = self.model
        test = self.cfg.TEST
        if isinstance(model, ClassMaps):
            return model.find([model.backbone.extract(pixels)], pixels)
        last = model.predict([{"image": pixels}])
        logits, count = last.logits.flatten(1), last.logits.shape[2]
        logits, pairs = logits.topk(smaller(test.DETECTIONS_PER_IMAGE, logits.shape[1]))
        boxes = cxcywh_to_xyxy(last.boxes[0][pairs // count]).clamp(0, 1)
        found = Found(boxes, logits.sigmoid(), classes := pairs - pairs // count * count)
        return _suppress(found, classes == classes.T, test.NMS_THRESH).best(
            test.DETECTIONS_PER_IMAGE
        )


def _suppress(found: Found, rivals: Tensor, threshold: float) -> Found:
    """NMS among one image's sorted detections, between the (D, D) `rivals`."""
    overlaps = box_iou(found.boxes[0], found.boxes[0]) * rivals
    # What is already removed comes last, so it removes nothing that counts.
    return found._replace(scores=found.scores * survivors(overlaps, threshold, NMS_ROUNDS))
