from .deform_attn import deform_attn, deform_attn_reference

__all__ = ["deform_attn", "deform_attn_reference"]
