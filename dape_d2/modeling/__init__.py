from .backbones import TimmBackbone
from .dape import DAPE
from .frozen_vit import FrozenViT

__all__ = ["DAPE", "FrozenViT", "TimmBackbone"]
