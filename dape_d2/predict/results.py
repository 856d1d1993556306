"""What `Predictor.predict` returns."""

import io
from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
import torch
from detectron2.structures import Boxes, Instances
from PIL import Image

from .fields import Column, patches_of
from .pictures import JPEG_QUALITY, draw_instances

# A result keeps its image only as a JPEG of this long side, so that thousands fit in memory.
PREVIEW_SIDE = 640


class Result(Instances):
    """`Instances` that show as a picture in a notebook.

    `result["instances"]` is the result itself, for code that expects a Detectron2 model's output.
    """

    _preview: bytes
    _classes: Sequence[str]

    @classmethod
    def of(cls, found: Instances, pixels: np.ndarray, classes: Sequence[str]) -> "Result":
        """From the detections in an (H, W, 3) RGB image, with `pred_masks` for `pred_patches`."""
        scale = min(1, PREVIEW_SIDE / max(found.image_size))
        size = [max(1, round(side * scale)) for side in found.image_size[::-1]]
        preview = Image.fromarray(cv2.resize(pixels, size, interpolation=cv2.INTER_AREA))
        result = cls(found.image_size, **found.get_fields())
        result._preview, result._classes = _to_jpeg(preview, quality=80), classes
        if result.has("pred_patches"):
            masks = np.zeros((len(found), *found.image_size), bool)
            for mask, patch in zip(masks, found.pred_patches):
                mask[patch.rows, patch.columns] = patch.pixels()
            result.pred_masks = torch.from_numpy(masks)
            result.remove("pred_patches")
        return result

    def __getitem__(self, item: Any) -> "Result":
        if isinstance(item, str):
            return {"instances": self}[item]
        return self._holding(super().__getitem__(item))

    def to(self, *args: Any, **kwargs: Any) -> "Result":
        return self._holding(super().to(*args, **kwargs))

    def _holding(self, instances: Instances) -> "Result":
        result = type(self)(self.image_size, **instances.get_fields())
        result._preview, result._classes = self._preview, self._classes
        return result

    def _repr_jpeg_(self) -> bytes:
        preview, found = np.asarray(Image.open(io.BytesIO(self._preview))), self.to("cpu")
        sy, sx = np.divide(preview.shape[:2], self.image_size).tolist()
        shown = Instances(
            preview.shape[:2],
            pred_boxes=Boxes(found.pred_boxes.tensor * torch.tensor([sx, sy] * 2)),
            scores=found.scores,
            pred_classes=found.pred_classes,
        )
        if patches := patches_of(found):
            shown.pred_patches = Column(patch.scaled(sx, sy) for patch in patches)
        return _to_jpeg(draw_instances(preview, shown, self._classes), JPEG_QUALITY)


def _to_jpeg(image: Image.Image, quality: int) -> bytes:
    image.save(content := io.BytesIO(), "JPEG", quality=quality)
    return content.getvalue()
