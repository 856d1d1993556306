"""Trainable backbones from timm: ResNet, Swin and other hierarchical networks."""

from pathlib import Path
from typing import Any

import timm
import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, FPN, Backbone
from detectron2.modeling.backbone.fpn import LastLevelMaxPool
from huggingface_hub import try_to_load_from_cache
from timm.layers import freeze_batch_norm_2d
from timm.models.resnet import Bottleneck
from torch import Tensor, nn

from ..utils.errors import DapeError
from ..weights import read_checkpoint, resnets, weights_file
from .folded_norm import fold_frozen_norms

OVERLAY = "pretrained_cfg_overlay"
# Saved models name these and refuse other weights, so a change on the hub must not reach us.
REVISIONS = {
    "timm/vit_small_patch14_dinov2.lvd142m": "4610ca143709d58a633b6397a74412c2c3842454",
    "timm/vit_base_patch14_dinov2.lvd142m": "4685c99dabffe5affac90bd99dbffd25801ae58d",
}


def create_timm_model(
    name: str,
    pretrained: bool,
    file: str,
    keys: tuple[str, str] = ("MODEL.TIMM.NAME", "MODEL.TIMM.FILE"),
    stride_in_1x1: bool = False,
    **kwargs: Any,
) -> Any:
    """Build a timm network with weights from `file`, else from the hub if `pretrained`.

    `keys` are the settings that `name` and `file` came from, for errors to cite.
    `stride_in_1x1` is whether the caller will move the strides, as MSRA's weights need.
    """
    if file:
        if not (path := weights_file(Path(file))).is_file():
            raise DapeError(f"{path}: no such file ({keys[1]}).")
        kwargs[OVERLAY] = _local_weights(path)
        if path.suffix == ".pkl":
            tensors = read_checkpoint(path)
            if resnets.is_msra(tensors) and not stride_in_1x1:
                raise DapeError(
                    f"{path} is one of MSRA's ResNets: set MODEL.TIMM.STRIDE_IN_1X1 True."
                )
            kwargs[OVERLAY] = {"state_dict": resnets.convert(tensors)}
    try:
        # A caller's own overlay may name other weights.
        if pretrained and OVERLAY not in kwargs:
            kwargs[OVERLAY] = _hub_weights(name)
        return timm.create_model(name, pretrained=pretrained or bool(file), **kwargs)
    except Exception as error:  # timm passes on the errors of several hub and file libraries
        raise DapeError(
            f"Cannot load the backbone {name} from {file or 'the hub'}: {error}\n"
            f"{keys[0]} names a timm model and {keys[1]} a local copy of its weights."
        ) from error


def _local_weights(path: Path) -> dict[str, Any]:
    return {"file": str(path), "custom_load": path.suffix == ".npz"}


def _hub_weights(name: str) -> dict[str, Any]:
    """Those that are here already, or else where to get them. timm would ask on every start."""
    recipe = timm.get_pretrained_cfg(name) if timm.is_model(name) else None
    if not (recipe and recipe.hf_hub_id) or recipe.hf_hub_filename:
        return {}
    revision = REVISIONS.get(recipe.hf_hub_id)
    file = try_to_load_from_cache(recipe.hf_hub_id, "model.safetensors", revision=revision)
    if isinstance(file, str):
        return _local_weights(Path(file))
    return {"hf_hub_id": f"{recipe.hf_hub_id}@{revision}"} if revision else {}


@BACKBONE_REGISTRY.register()
class TimmBackbone(Backbone):
    """Maps normalised (B, 3, H, W) images to channels-first feature maps, finest first."""

    @configurable
    def __init__(
        self,
        *,
        trunk: Any,
        freeze_norm: bool = True,
        freeze_at: int = 0,
        stride_in_1x1: bool = False,
    ) -> None:
        """
        Args:
            trunk: a timm network built with `features_only=True`.
            freeze_norm: fix the statistics and affine terms of every batch norm.
            freeze_at: how many stages to freeze; for a ResNet, 1 is the stem and 2 adds res2.
            stride_in_1x1: stride each bottleneck at its first convolution, as MSRA's ResNets do.
        """
        super().__init__()
        info = trunk.feature_info
        self._out_features = [f"stride{stride}" for stride in info.reduction()]
        self._out_feature_channels = dict(zip(self._out_features, info.channels()))
        self._out_feature_strides = dict(zip(self._out_features, info.reduction()))
        self.channels_last = getattr(trunk, "output_fmt", None) == "NHWC"
        if stride_in_1x1:
            for block in trunk.modules():
                if isinstance(block, Bottleneck):
                    block.conv1.stride, block.conv2.stride = block.conv2.stride, (1, 1)
            # No weight shows the difference, so this key keeps the two kinds from being mixed up.
            self.register_buffer("stride_in_1x1", torch.ones(()))
        self.trunk: nn.Module = (
            fold_frozen_norms(freeze_batch_norm_2d(trunk)) if freeze_norm else trunk
        )
        if freeze_at:
            last = info[freeze_at - 1]["module"].replace(".", "_")
            for name, stage in self.trunk.named_children():
                stage.requires_grad_(False)
                if name == last:
                    break

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: ShapeSpec | None = None) -> dict[str, Any]:
        options = cfg.MODEL.TIMM
        # A whole detector's weights are about to replace the backbone's.
        wanted = not (cfg.MODEL.WEIGHTS or cfg.MODEL.FOLDER)
        trunk = create_timm_model(
            options.NAME,
            pretrained=wanted and options.PRETRAINED,
            file=options.FILE if wanted else "",
            stride_in_1x1=options.STRIDE_IN_1X1,
            features_only=True,
            out_indices=tuple(options.OUT_INDICES),
            **options.KWARGS,
        )
        return {
            "trunk": trunk,
            "freeze_norm": options.FREEZE_NORM,
            "freeze_at": cfg.MODEL.BACKBONE.FREEZE_AT,
            "stride_in_1x1": options.STRIDE_IN_1X1,
        }

    @property
    def size_divisibility(self) -> int:
        return max(self._out_feature_strides.values())

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        maps = self.trunk(images)
        if self.channels_last:
            maps = [x.permute(0, 3, 1, 2) for x in maps]
        return dict(zip(self._out_features, maps))


@BACKBONE_REGISTRY.register()
class TimmFPN(FPN):
    """Detectron2's FPN on a `TimmBackbone`, with p6 if the config's RPN reads it."""

    def __init__(self, cfg: CfgNode, input_shape: ShapeSpec | None = None) -> None:
        trunk = TimmBackbone(cfg)
        top = LastLevelMaxPool() if "p6" in cfg.MODEL.RPN.IN_FEATURES else None
        super().__init__(trunk, [*trunk.output_shape()], cfg.MODEL.FPN.OUT_CHANNELS, top_block=top)
