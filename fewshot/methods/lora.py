"""Fine-tuning with low-rank adapters (Hu et al.), which are merged into the saved model."""

from typing import Any

import torch
from detectron2.config import CfgNode
from torch import Tensor, nn
from torch.nn import functional as F

from dape_d2.config.checks import NAMES, require_lists, require_not_negative, require_positive
from dape_d2.engine.trainer import Trainer
from dape_d2.utils.errors import DapeError

from .finetune import Finetune


class LoraLinear(nn.Module):
    """W x + b + (alpha / rank) B A x. B starts at zero; W and b keep their keys."""

    def __init__(self, layer: nn.Linear, rank: int, alpha: float) -> None:
        super().__init__()
        self.weight, self.bias = layer.weight, layer.bias
        self.scale = alpha / rank
        bound = layer.in_features**-0.5
        down = torch.empty(rank, layer.in_features).uniform_(-bound, bound)
        self.lora_down = nn.Parameter(down.to(layer.weight))
        self.lora_up = nn.Parameter(layer.weight.new_zeros(layer.out_features, rank))

    def forward(self, x: Tensor) -> Tensor:
        update = F.linear(F.linear(x, self.lora_down), self.scale * self.lora_up)
        return F.linear(x, self.weight, self.bias) + update

    @torch.no_grad()
    def merged(self) -> nn.Linear:
        layer = nn.Linear(self.weight.shape[1], self.weight.shape[0])
        layer.weight = nn.Parameter(self.weight + self.scale * self.lora_up @ self.lora_down)
        layer.bias = self.bias
        return layer


def add_adapters(model: Any, targets: list[str], rank: int, alpha: float) -> None:
    """Adapt each linear layer whose name holds a target. Only adapters and classifiers train."""
    layers = {name: m for name, m in model.named_modules() if type(m) is nn.Linear}
    if unknown := [text for text in targets if not any(text in name for name in layers)]:
        raise DapeError(f"LORA.TARGETS names {unknown[0]!r}, which is in no linear layer's name.")
    by_class = model.class_tensors()
    for name, parameter in model.named_parameters():
        # Beside a pooled classifier the heads have no class rows, but must still learn that novel
        # objects are not background.
        parameter.requires_grad_(name in by_class or "class_head." in name)
    for name, layer in layers.items():
        if any(text in name for text in targets):
            model.set_submodule(name, LoraLinear(layer, rank, alpha))
    model.optional_parts = (*model.optional_parts, ".lora_")


def merge_adapters(model: nn.Module) -> None:
    for name, module in list(model.named_modules()):
        if isinstance(module, LoraLinear):
            model.set_submodule(name, module.merged())


class LoraTrainer(Trainer):
    def build_model(self, cfg: CfgNode) -> Any:
        model = super().build_model(cfg)
        add_adapters(model, cfg.LORA.TARGETS, cfg.LORA.RANK, cfg.LORA.ALPHA)
        return model

    def finish_model(self) -> None:
        merge_adapters(self.model)
        super().finish_model()


class Lora(Finetune):
    presets = "lora"

    def add_config(self, cfg: CfgNode) -> None:
        lora = cfg.LORA = CfgNode()
        lora.RANK = 16
        lora.ALPHA = 32.0
        # Linear layers whose name holds one of these get an adapter.
        lora.TARGETS = ["value_proj", "output_proj", "self_attention.", "ffn."]

    def check_config(self, cfg: CfgNode) -> None:
        require_positive(cfg, "LORA.RANK")
        require_not_negative(cfg, "LORA")
        require_lists(cfg, {"LORA.TARGETS": NAMES})


METHOD = Lora(LoraTrainer)
