"""From a set of predictions to one image's detections."""

from dataclasses import dataclass

from detectron2.config import CfgNode
from detectron2.structures import Boxes, Instances
from torch import Tensor
from torchvision.ops import batched_nms

from ..utils.structures import Predictions, cxcywh_to_xyxy
from .detector import Batch, output_size


@dataclass(frozen=True)
class Selector:
    """Keeps the best query-class pairs, without a threshold.

    Attributes:
        nms_thresh: for per-class NMS; 1.0 turns it off, as in the papers.
    """

    max_detections: int
    nms_thresh: float = 1.0

    @classmethod
    def from_config(cls, cfg: CfgNode) -> "Selector":
        return cls(cfg.TEST.DETECTIONS_PER_IMAGE, cfg.TEST.NMS_THRESH)

    def __call__(self, predictions: Predictions, inputs: Batch) -> list[Instances]:
        return [
            self.select(logits, boxes, output_size(image))[0]
            for logits, boxes, image in zip(predictions.logits, predictions.boxes, inputs)
        ]

    def select(
        self, logits: Tensor, boxes: Tensor, size: tuple[int, int], labels: Tensor | None = None
    ) -> tuple[Instances, Tensor]:
        """The detections, best first, and the query that made each.

        Args:
            logits, boxes: (N, K) and (N, 4) normalised cxcywh.
            labels: (N, K) each logit's class, if that is not its column; negative to ignore it.
        """
        if labels is not None:
            logits = logits.masked_fill(labels < 0, -float("inf"))
        count = logits.numel() if labels is None else int((labels >= 0).sum())
        best, pairs = logits.flatten().topk(min(self.max_detections, count))
        queries = pairs // logits.shape[1]
        classes = pairs % logits.shape[1] if labels is None else labels.flatten()[pairs]
        corners = cxcywh_to_xyxy(boxes[queries]).clamp(0, 1)
        detections = Instances(
            size,
            pred_boxes=Boxes(corners * corners.new_tensor([size[1], size[0]] * 2)),
            # Equal logits can round apart in a sigmoid.
            scores=best.sigmoid().cummin(0).values,
            pred_classes=classes,
        )
        if self.nms_thresh < 1:
            kept = batched_nms(corners, best, classes, self.nms_thresh)
            return detections[kept], queries[kept]
        return detections, queries
