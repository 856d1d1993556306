from .backbones import TimmBackbone
from .dape import DAPE
from .frozen_vit import FrozenViT
from .mask_dape import MaskDAPE

__all__ = ["DAPE", "FrozenViT", "MaskDAPE", "TimmBackbone"]
