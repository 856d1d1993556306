"""The supervised contrastive loss, and the distillation loss that the paper compares it with."""

import torch
from torch import Tensor
from torch.nn import functional as F

from dape_d2.utils.structures import BACKGROUND, Predictions


def supervised_contrastive(
    encodings: Tensor, labels: Tensor, temperature: float, weights: Tensor | None = None
) -> Tensor:
    """Equation 1, averaged over the anchors that have a positive.

    Args:
        encodings: (n, D), before normalisation.
        labels: (n,). `BACKGROUND` encodings are only ever negatives.
        weights: (n,), of each anchor's term.
    """
    unit = F.normalize(encodings, dim=-1)
    itself = torch.eye(len(unit), dtype=torch.bool, device=unit.device)
    positive = (labels[:, None] == labels) & (labels != BACKGROUND) & ~itself
    anchors = positive.any(1)
    logits = unit[anchors] @ unit.T / temperature
    log_p = logits - logits.masked_fill(itself[anchors], -torch.inf).logsumexp(1, keepdim=True)
    terms = -(log_p * positive[anchors]).sum(1) / positive[anchors].sum(1)
    return (terms if weights is None else terms * weights[anchors]).sum() / max(len(terms), 1)


def distillation(heads: Predictions) -> Tensor:
    """Each head teaches the one before: KL divergence of the class probabilities plus box L1.

    Summed over classes and heads, and averaged over predictions.
    """
    student, teacher = heads.logits[:-1], heads.logits[1:].detach()
    cross_entropy, entropy = (
        F.binary_cross_entropy_with_logits(logits, teacher.sigmoid(), reduction="sum")
        for logits in (student, teacher)
    )
    l1 = (heads.boxes[:-1] - heads.boxes[1:].detach()).abs().sum()
    return (cross_entropy - entropy + l1) / heads.logits.shape[1:3].numel()
