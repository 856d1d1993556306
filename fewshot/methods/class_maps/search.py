"""From the decoder's queries to an image's detections, within limits that follow that image."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from detectron2.config import CfgNode
from torch import Tensor

from dape_d2.losses.overlap import iou_and_giou
from dape_d2.utils.structures import Predictions, cxcywh_to_xyxy, xyxy_to_cxcywh
from dape_d2.utils.tracing import is_exporting, smaller

from .encoder import clip_boxes, survivors
from .evidence import Evidence
from .geometry import log_sizes
from .refiner import CROP_SCALE, Refiner, cut_crops, edge_doubts

# Memory grows with the classes that are decoded together.
CLASSES_AT_ONCE = 16
# Each pass of the refiner sees its crops turned another way, so that their errors differ.
VIEWS = ((False, False, False), (True, False, False), (False, True, True), (True, True, True))


class Found(NamedTuple):
    """(B, D, 4) normalised xyxy boxes, and (B, D) scores and classes. Duplicates score zero."""

    boxes: Tensor
    scores: Tensor
    classes: Tensor

    def best(self, count: int) -> "Found":
        scores, order = self.scores.topk(smaller(count, self.scores.shape[1]))
        boxes = self.boxes.gather(1, order[..., None].expand(-1, -1, 4))
        return Found(boxes, scores, self.classes.gather(1, order))


def merge_queries(
    last: Predictions, classes: Tensor, wanted: Tensor, nms_thresh: float, options: CfgNode
) -> Found:
    """Box voting and NMS among each pair's N queries, for the `wanted` of the (B, W) classes."""
    scores, order = last.logits[..., 0].sigmoid().topk(last.logits.shape[1])
    boxes = clip_boxes(last.boxes.gather(1, order[..., None].expand(-1, -1, 4)))
    overlaps = iou_and_giou(boxes[:, :, None], boxes[:, None])[0]
    votes = (overlaps > options.VOTING_IOU) * scores[:, None].clamp(min=1e-4) ** 2
    boxes = cxcywh_to_xyxy(votes @ boxes / votes.sum(-1, keepdim=True)).clamp(0, 1)
    scores = (
        scores * survivors(overlaps, nms_thresh, options.NMS_ROUNDS) * wanted.flatten()[:, None]
    )
    labels = classes[..., None].expand(-1, -1, order.shape[1])
    images = len(classes)
    return Found(boxes.reshape(images, -1, 4), scores.reshape(images, -1), labels.flatten(1))


def search_crowds(
    search: Callable[[Tensor, int], Found],
    classes: Tensor,
    queries: int,
    most: int,
    options: CfgNode,
) -> Iterator[Found]:
    """One image's (W,) classes. A class that fills its queries is searched again with more.

    Args:
        search: from (1, W) classes and a number of queries for each.
        most: the image's tokens, each of which can seed one query.
    """
    for group in classes.split(CLASSES_AT_ONCE):
        parts = (x.chunk(len(group), dim=1) for x in search(group[None], queries))
        for label, found in zip(group, map(Found._make, zip(*parts))):
            count = queries
            while count < most and confident(found, options) > options.CROWDED_SHARE * count:
                count *= 2
                found = search(label.view(1, 1), count)
            yield found


def confident(found: Found, options: CfgNode) -> int:
    return int((found.scores >= options.CROWDED_SCORE).sum())


def refine(
    refiner: Refiner, evidence: Evidence, image: Tensor, found: Found, count: int, nms_thresh: float
) -> Found:
    """One (3, H, W) image's sorted detections, with at most `count` of them refined."""
    options, (corners, scores, classes) = evidence.options, (part[0] for part in found)
    worthy = scores[:count, None] > options.REFINED_SCORE
    if not is_exporting():
        worthy = worthy[: (count := max(1, int(worthy.sum())))]
    boxes, labels = clip_boxes(xyxy_to_cxcywh(corners[:count])), classes[:count]
    passes = []
    for turns in VIEWS[: options.REFINER_PASSES]:
        cues = evidence.cues(labels[None], boxes[None])
        refined = refiner(cut_crops(image, boxes), boxes, cues, labels, turns)
        sides = log_sizes(boxes, evidence.grid, options.DECODER_ERROR).exp().repeat(1, 2)
        doubts, boxes = CROP_SCALE * sides * edge_doubts(refined.edges), clip_boxes(refined.boxes)
        passes.append((cxcywh_to_xyxy(boxes), refined.logits.sigmoid(), doubts))
    moved, verdicts, doubts = (torch.stack(part).mean(0) for part in zip(*passes))
    # Each stage counts by its precision. On a large object, a crop is coarser than the tokens.
    trust = worthy / (1 + doubts**4)
    share = options.REFINER_SHARE * trust.mean(1)
    corners = torch.cat(
        [(corners[:count] + trust * (moved - corners[:count])).clamp(0, 1), corners[count:]]
    )
    scores = torch.cat([scores[:count] ** (1 - share) * verdicts**share, scores[count:]])
    found = Found(corners[None], scores[None], classes[None]).best(scores.shape[0])
    # Boxes that began apart may have found the same object.
    boxes = xyxy_to_cxcywh(found.boxes)
    overlaps = iou_and_giou(boxes[:, :, None], boxes[:, None])[0]
    overlaps = overlaps * (found.classes[:, :, None] == found.classes[:, None])
    kept = survivors(overlaps, nms_thresh, options.NMS_ROUNDS)
    return found._replace(scores=found.scores * kept).best(scores.shape[0])
