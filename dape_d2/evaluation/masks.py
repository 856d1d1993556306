"""Scores masks beside boxes."""

from collections.abc import Sequence

import numpy as np

from ..data.dataset import Record
from ..data.masks import Rle, encode
from .coco import coco_average_precision
from .evaluator import BoxEvaluator, in_order
from .metrics import Detections


class MaskEvaluator(BoxEvaluator):
    """Adds COCO's mask metrics under "segm". Masks are kept as run-length codes."""

    def reset(self) -> None:
        super().reset()
        self._masks: dict[int, list[Rle]] = {}

    def process(self, inputs: Sequence[Record], outputs: Sequence[Record]) -> None:
        super().process(inputs, outputs)
        for image, output in zip(inputs, outputs):
            masks = output["instances"].pred_masks.cpu().numpy()
            self._masks[self._indices[image["image_id"]]] = [encode(mask) for mask in masks]

    def precision_by_task(self, detections: Detections) -> dict[str, np.ndarray]:
        masks = [mask for image in in_order(self._masks) for mask in image]
        segm = coco_average_precision(self.dataset, detections, masks)
        return super().precision_by_task(detections) | {"segm": segm}
