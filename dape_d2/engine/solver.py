"""AdamW with DETR's parameter groups."""

from collections import defaultdict

import torch
from detectron2.config import CfgNode
from torch import nn

from ..errors import DapeError


def build_optimizer(cfg: CfgNode, model: nn.Module) -> torch.optim.AdamW:
    """Group parameters by `SOLVER.LR_FACTORS`, and freeze those whose factor is 0.

    Biases and norms, the one-dimensional parameters, have no weight decay.
    """
    solver = cfg.SOLVER
    groups = defaultdict(list)
    for name, parameter in model.named_parameters():
        factor = next((factor for text, factor in solver.LR_FACTORS if text in name), 1.0)
        if factor == 0:
            parameter.requires_grad_(False)
        if parameter.requires_grad:
            decay = solver.WEIGHT_DECAY if parameter.ndim > 1 else 0.0
            groups[solver.BASE_LR * factor, decay].append(parameter)
    if not groups:
        raise DapeError(f"LR_FACTORS {solver.LR_FACTORS} leaves no parameter to train.")
    return torch.optim.AdamW(
        [
            {"params": params, "lr": lr, "weight_decay": decay}
            for (lr, decay), params in groups.items()
        ],
        fused=True,
    )


def max_gradient_norm(cfg: CfgNode) -> float:
    """The limit on the norm of all gradients together."""
    clip = cfg.SOLVER.CLIP_GRADIENTS
    if clip.ENABLED and clip.CLIP_TYPE != "full_model":
        raise DapeError("SOLVER.CLIP_GRADIENTS.CLIP_TYPE must be full_model.")
    return clip.CLIP_VALUE if clip.ENABLED else float("inf")
