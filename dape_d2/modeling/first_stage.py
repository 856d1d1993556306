"""The first stage: a prediction from every memory token, and the choice of proposals."""

import torch
from torch import Tensor, nn
from torchvision.ops import nms

from ..utils.structures import Predictions, cxcywh_to_xyxy
from ..utils.tracing import best_first
from .layers import BoxHead, ClassHead, LayerNorm, xavier_linear
from .pyramid import Pyramid


class FirstStage(nn.Module):
    def __init__(
        self,
        *,
        dim: int,
        num_classes: int,
        num_proposals: int,
        anchor_size: float,
        nms_thresh: float,
        nms_candidates: int,
    ) -> None:
        super().__init__()
        self.num_proposals = num_proposals
        self.anchor_size = anchor_size
        self.nms_thresh = nms_thresh
        self.nms_candidates = nms_candidates
        self.projection = xavier_linear(dim, dim)
        self.norm = LayerNorm(dim)
        self.class_head = ClassHead(dim, num_classes)
        self.box_head = BoxHead(dim)

    def forward(self, memory: Tensor, pyramid: Pyramid) -> Predictions:
        """Refine one square anchor for each of (B, S, C) tokens (equation 1).

        Tokens in the padding or at the very edge of the image are not `valid`.
        """
        sides = self.anchor_size * 2 ** pyramid.levels.to(pyramid.centres)
        anchors = torch.cat([pyramid.centres, sides[:, None].expand_as(pyramid.centres)], dim=-1)
        valid = ((anchors > 0.01) & (anchors < 0.99)).all(-1)
        features = self.norm(self.projection(memory))
        boxes = (self.box_head(features) + torch.logit(anchors, eps=0.01)).sigmoid()
        return Predictions(self.class_head(features), boxes, valid, features)

    @torch.no_grad()
    def select(self, dense: Predictions) -> Tensor:
        """(B, N) indices of the best tokens by their highest class logit, duplicates last."""
        assert dense.valid is not None
        scores = dense.logits.amax(-1).masked_fill(~dense.valid, -torch.inf)
        if self.nms_thresh >= 1:
            return best_first(scores, self.num_proposals)
        candidates = best_first(scores, self.nms_candidates * self.num_proposals)
        kept = [
            torch.zeros_like(own[indices]).index_fill(
                0, nms(cxcywh_to_xyxy(boxes[indices]), own[indices], self.nms_thresh), 1
            )
            for indices, boxes, own in zip(candidates, dense.boxes, scores)
        ]
        # 2: kept by NMS, 1: suppressed but fit to fill up with, 0: not valid.
        tiers = dense.valid.gather(1, candidates) * (1 + torch.stack(kept))
        return candidates.gather(1, best_first(tiers, self.num_proposals))
