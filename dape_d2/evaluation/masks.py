"""Scores masks beside boxes."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

from detectron2.utils import comm

from ..data.dataset import Record
from ..data.masks import Rle, encode
from .coco import coco_average_precision
from .evaluator import BoxEvaluator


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

    def evaluate(self) -> OrderedDict[str, Any]:
        merged = {k: v for part in comm.all_gather(self._masks) for k, v in part.items()}
        masks = [mask for index in sorted(merged) for mask in merged[index]]
        results = super().evaluate()
        results["segm"] = self.report(
            coco_average_precision(self.dataset, self.detections(), masks)
        )
        return results
