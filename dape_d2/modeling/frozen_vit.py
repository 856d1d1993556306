"""A frozen vision transformer, such as DINOv2, whose features can be cached."""

import functools
import hashlib
import json
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, Backbone
from timm.models import VisionTransformer, is_model_in_modules
from torch import Tensor, nn
from torch.nn import functional as F

from ..utils.errors import DapeError
from ..utils.files import hash_values
from ..utils.precision import DTYPES, autocast, resolve_precision
from ..utils.tracing import larger
from .backbones import create_timm_model
from .int8 import has_int8, quantise
from .layers import attention
from .window_attention import Windows

QUERIES_PER_BLOCK = 1024
MAX_WINDOW = 32


def _blockwise_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """On (batch, heads, tokens, channels) tensors, in blocks that stay in the processor's cache.

    In bf16 on a CPU, this takes less than half the time of the fused kernel.
    """
    scaled = query * query.shape[-1] ** -0.5
    blocks = [
        (block @ keys).softmax(-1) @ values
        for queries, keys, values in zip(*(x.flatten(0, 1) for x in (scaled, key.mT, value)))
        for block in queries.split(QUERIES_PER_BLOCK)
    ]
    return torch.cat(blocks).view(query.shape)


class _SelfAttention(nn.Module):
    """A timm attention layer's weights on the fastest kernel."""

    def __init__(self, source: Any, block: int) -> None:
        super().__init__()
        self.source, self.block = source, block

    def forward(self, x: Tensor, attn_mask: Windows | None = None, **_: Any) -> Tensor:
        layer = self.source
        query, key, value = layer.qkv(x).unflatten(2, (3, layer.num_heads, -1)).unbind(2)
        query, key = layer.q_norm(query), layer.k_norm(key)
        if attn_mask:
            return layer.proj(attn_mask.attend(query, key, value, self.block).flatten(2))
        attend = _blockwise_attention if x.is_cpu and value.dtype == torch.bfloat16 else attention
        x = attend(*(part.transpose(1, 2) for part in (query, key, value)))
        return layer.proj(x.transpose(1, 2).flatten(2))


@functools.cache
def _load_trunk(
    name: str, pretrained: bool, file: str, kwargs: str, precision: str, device: str
) -> tuple[Any, str]:
    """The network, shared by all models in the process, and a hash of its weights."""
    options = {"num_classes": 0, "dynamic_img_size": True} | json.loads(kwargs)
    if (pretrained or file) and is_model_in_modules(name, ["vision_transformer"]):
        options["weight_init"] = "skip"
    # Random weights are stored nowhere, so they must come out the same every time.
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        trunk = create_timm_model(name, pretrained, file, **options)
    if not isinstance(trunk, VisionTransformer):
        raise DapeError(f"{name} is not a plain vision transformer; use TimmBackbone for it.")
    digest = hashlib.sha256()
    for tensor in trunk.state_dict().values():
        digest.update(tensor.contiguous().numpy())
    for index, block in enumerate(trunk.blocks):
        block.attn = _SelfAttention(block.attn, index)
    if precision == "int8":
        quantise(trunk)
    else:
        for module in trunk.modules():
            if isinstance(module, nn.Linear):
                module.to(DTYPES[precision])
    return trunk.requires_grad_(False).eval().to(device), digest.hexdigest()


@BACKBONE_REGISTRY.register()
class FrozenViT(Backbone):
    """Maps RGB images in [0, 255] to one feature map, with its own pixel normalisation.

    The trunk is not a submodule: checkpoints and model folders name it instead of copying it.

    Attributes:
        weights_hash: identifies the trunk's weights.
        fingerprint: changes with the settings and weights that its features depend on.
    """

    def __init__(self, cfg: CfgNode, input_shape: ShapeSpec | None = None) -> None:
        super().__init__()
        options, device = cfg.MODEL.TIMM, cfg.MODEL.DEVICE
        self.precision = resolve_precision(cfg.MODEL.PRECISION, device)
        if options.INT8 and has_int8(device):
            self.precision = "int8"
        self.blocks, self.window = list(options.OUT_INDICES), options.WINDOW
        if not 0 <= self.window <= MAX_WINDOW:
            raise DapeError(f"MODEL.TIMM.WINDOW counts tokens, from 0 to {MAX_WINDOW}.")
        kwargs = json.dumps(options.KWARGS, sort_keys=True)
        trunk, self.weights_hash = _load_trunk(
            options.NAME, options.PRETRAINED, options.FILE, kwargs, self.precision, device
        )
        depth = len(trunk.blocks)
        if not all(-depth <= index < depth for index in self.blocks):
            raise DapeError(f"MODEL.TIMM.OUT_INDICES is {self.blocks}; there are {depth} blocks.")
        self._trunk = (trunk,)
        self.patch_size = trunk.patch_embed.patch_size[0]
        network = (options.NAME, kwargs, self.weights_hash, self.blocks, self.window)
        # Another PyTorch rounds differently.
        self.fingerprint = hash_values(network, self.precision, device, torch.__version__)
        self._out_features = ["tokens"]
        self._out_feature_channels = {"tokens": trunk.embed_dim * len(self.blocks)}
        self._out_feature_strides = {"tokens": self.patch_size}

    @property
    def trunk(self) -> Any:
        return self._trunk[0]

    def use_trunk(self, trunk: Any) -> None:
        self._trunk = (trunk,)

    @torch.no_grad()
    def forward(self, images: Tensor) -> dict[str, Tensor]:
        """(B, 3, H, W) unpadded images -> {"tokens": (B, C, h, w)} in float16, as cached.

        Images are stretched to a whole number of patches, so the map covers them exactly.
        """
        trunk, patch = self.trunk, self.patch_size
        images = images.to(trunk.pos_embed) / 255
        mean, std = (images.new_tensor(trunk.pretrained_cfg[key]) for key in ("mean", "std"))
        images = (images - mean[:, None, None]) / std[:, None, None]
        # `round(side / patch)`, in whole numbers, which are tensors in an export.
        counts = [(2 * n + patch - 1 + n // patch % 2) // (2 * patch) for n in images.shape[2:]]
        size = [patch * larger(1, count) for count in counts]
        # Int8 magnifies rounding, and three channels take another kernel on a single thread.
        planes = images.flatten(0, 1)[:, None] if self.precision == "int8" else images
        images = F.interpolate(planes, size, mode="bilinear").reshape(-1, 3, *size)
        grid = size[0] // patch, size[1] // patch
        windows = Windows(*grid, self.window, trunk.num_prefix_tokens) if self.window else None
        with autocast("fp32" if self.precision == "int8" else self.precision, images.device):
            maps = trunk.forward_intermediates(
                images,
                self.blocks,
                norm=True,
                stop_early=True,
                intermediates_only=True,
                attn_mask=windows,
            )
        return {"tokens": torch.cat(maps, dim=1).half()}

    def extract(self, image: Tensor) -> Tensor:
        """One (3, H, W) image -> its (h, w, C) features."""
        return self(image[None])["tokens"][0].permute(1, 2, 0).contiguous()

    def features_of(self, image: dict[str, Tensor]) -> Tensor:
        """A model input's cached "features", or else those of its "image"."""
        return image["features"] if "features" in image else self.extract(image["image"])
