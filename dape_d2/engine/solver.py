"""AdamW or SGD with DETR's parameter groups, and its learning-rate schedule."""

import math
from collections import defaultdict

import torch
from detectron2.config import CfgNode
from torch import nn

from ..utils.errors import DapeError


def build_optimizer(cfg: CfgNode, model: nn.Module) -> torch.optim.Optimizer:
    """Group parameters by `SOLVER.LR_FACTORS`, and freeze those whose factor is 0.

    Biases and norms, the one-dimensional parameters, have no weight decay.
    """
    solver, parameters = cfg.SOLVER, dict(model.named_parameters())
    for text, _ in solver.LR_FACTORS:
        if not any(text in name for name in parameters):
            raise DapeError(f"LR_FACTORS names {text!r}, which is in no parameter's name.")
    groups = defaultdict(list)
    for name, parameter in parameters.items():
        factor = next((factor for text, factor in solver.LR_FACTORS if text in name), 1.0)
        if factor == 0:
            parameter.requires_grad_(False)
        if parameter.requires_grad:
            decay = solver.WEIGHT_DECAY if parameter.ndim > 1 else 0.0
            groups[factor, decay].append(parameter)
    if not groups:
        raise DapeError(f"LR_FACTORS {solver.LR_FACTORS} leaves no parameter to train.")
    options = [
        {"params": members, "lr_factor": factor, "weight_decay": decay}
        for (factor, decay), members in groups.items()
    ]
    if solver.OPTIMIZER == "sgd":
        # Not fused: that leaves its momentum uninitialised if fp16 overflows in the first step.
        return torch.optim.SGD(options, momentum=solver.MOMENTUM)
    return torch.optim.AdamW(options, fused=True)


def learning_rate(cfg: CfgNode, iteration: int) -> float:
    """The rate of a group whose factor is 1. It has no state, so a resumed run follows its config.

    Warm-up takes at most a tenth of the run. Detectron2's would keep a short run's rate near zero.
    """
    solver = cfg.SOLVER
    if solver.LR_SCHEDULER_NAME == "WarmupCosineLR":
        decay = (1 + math.cos(math.pi * iteration / solver.MAX_ITER)) / 2
    else:
        decay = solver.GAMMA ** sum(iteration >= step for step in solver.STEPS)
    warmup = min(solver.WARMUP_ITERS, solver.MAX_ITER // 10)
    if iteration < warmup:
        decay *= solver.WARMUP_FACTOR + (1 - solver.WARMUP_FACTOR) * iteration / warmup
    return solver.BASE_LR * decay


class OptimizerState:
    """An optimiser's moments by parameter name. Its settings come from the config."""

    def __init__(self, optimizer: torch.optim.Optimizer, model: nn.Module) -> None:
        self.optimizer = optimizer
        names = {parameter: name for name, parameter in model.named_parameters()}
        self.names = [names[p] for group in optimizer.param_groups for p in group["params"]]

    def state_dict(self) -> dict[str, dict]:
        return {self.names[i]: state for i, state in self.optimizer.state_dict()["state"].items()}

    def load_state_dict(self, saved: dict[str, dict]) -> None:
        state = {index: saved[name] for index, name in enumerate(self.names) if name in saved}
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state})
