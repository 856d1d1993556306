"""A frozen backbone's features on disk, so that it sees each view of an image once."""

import logging
import math
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from detectron2.modeling import build_backbone
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from ..modeling.frozen_vit import FrozenViT
from ..utils.code import Code, Symbol
from ..utils.files import atomic_path, cache_root, hash_values

# The cache never takes the last of a disk, which checkpoints and results need.
RESERVE_BYTES = 10**9

logger = logging.getLogger(__name__)


class FeatureCache:
    """One file an entry, named by its inputs; any file may be deleted at any time.

    A full cache keeps what it has and computes the rest. Epochs and seeds scan the same images
    over and over, so evicting old entries would evict exactly those needed next.
    """

    def __init__(self, backbone: FrozenViT, folder: Path, limit_bytes: float) -> None:
        self.backbone = backbone
        # An edit to the backbone's code gives other features.
        self._source = (backbone.fingerprint, Code(frozenset({Symbol.of(type(backbone))})).digest())
        self.folder = folder
        self.limit_bytes = limit_bytes
        self._scratch: dict[str, FeatureCache] = {}
        self.free_bytes = limit_bytes - sum(p.stat().st_size for p in folder.glob("*.safetensors"))

    @property
    def full(self) -> bool:
        return self.free_bytes <= 0

    def for_record(self, record: dict[str, Any]) -> "FeatureCache":
        """A temporary image's features go to its "scratch" folder, and so vanish with it."""
        if "scratch" not in record:
            return self
        if (folder := record["scratch"]) not in self._scratch:
            self._scratch[folder] = FeatureCache(self.backbone, Path(folder), math.inf)
        return self._scratch[folder]

    def expect(self, pixels: int) -> None:
        """Images that will not all fit must leave half of the cache to test images and shots.

        Every run of a sweep reads those, so they save far more than further training images.
        """
        (shape,) = self.backbone.output_shape().values()
        if 2 * shape.channels * pixels / shape.stride**2 > self.free_bytes:
            self.free_bytes -= self.limit_bytes / 2
            if self.full:
                self._warn()

    def _path(self, key: str) -> Path:
        return self.folder / f"{hash_values(self._source, key)[:32]}.safetensors"

    def __contains__(self, key: str) -> bool:
        return self._path(key).exists()

    def get(self, key: str, load_image: Callable[[], Tensor]) -> Tensor:
        """The (h, w, C) features of the (3, H, W) image that `key` identifies."""
        path = self._path(key)
        try:
            return load(path.read_bytes())["features"]
        except (FileNotFoundError, SafetensorError):
            features = self.backbone.extract(load_image()).cpu()
        if self.full:
            return features
        content = save({"features": features})
        self.folder.mkdir(parents=True, exist_ok=True)
        spare = shutil.disk_usage(self.folder).free - RESERVE_BYTES  # others write there too
        self.free_bytes = min(self.free_bytes, spare) - len(content)
        if self.full:
            self._warn()
        else:
            with atomic_path(path) as temporary:
                temporary.write_bytes(content)
        return features

    def _warn(self) -> None:
        logger.warning(
            "The feature cache %s, or its disk, is full. The backbone will rerun for each further "
            "image. Delete it to clear out old entries, or raise DATALOADER.FEATURE_CACHE_GB.",
            self.folder,
        )


def frozen_backbone(cfg: CfgNode) -> FrozenViT | None:
    """The config's backbone if it is a frozen one, whose weights lie outside the model."""
    return build_backbone(cfg) if FrozenViT.__name__ == cfg.MODEL.BACKBONE.NAME else None


def build_feature_cache(cfg: CfgNode) -> FeatureCache | None:
    limit = cfg.DATALOADER.FEATURE_CACHE_GB * 1e9
    backbone = frozen_backbone(cfg) if limit else None
    return None if backbone is None else FeatureCache(backbone, cache_root() / "features", limit)
