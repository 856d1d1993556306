"""What the trainer, checkpoints and evaluators expect of every detector."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import torch
from detectron2.config import CfgNode
from detectron2.modeling import Backbone, build_backbone
from detectron2.structures import ImageList, Instances
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from ..losses import count_objects
from ..utils.distributed import largest, pad_like_others
from ..utils.errors import DapeError
from ..utils.precision import DTYPES, resolve_precision
from ..utils.structures import Targets
from ..weights import load_weights
from ..weights.loading import ForeignFormat
from .frozen_vit import FrozenViT
from .pyramid import pad_maps

if TYPE_CHECKING:
    from ..data.dataset import Dataset

Batch = Sequence[dict[str, Any]]


class FeatureMaps(NamedTuple):
    """
    Attributes:
        maps: the backbone's (B, C, H, W) maps, finest first.
        sizes: each image's (height, width) in pixels, as the backbone saw it.
        canvas: the padded (height, width) that the maps cover.
    """

    maps: list[Tensor]
    sizes: Sequence[Sequence[int]]
    canvas: Sequence[int]


class _LoadsFolder(type):
    """Loads a saved model once the last subclass has added its parts."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        model = super().__call__(*args, **kwargs)
        if model.folder:
            load_weights(model, Path(model.folder))
        return model


class Detector(nn.Module, metaclass=_LoadsFolder):
    """
    Attributes:
        config_sections: the sections or single keys, beyond DAPE's, that it reads. A saved model
            keeps them.
        test_keys: those among them that training does not read.
        optional_parts: training may start from weights that lack, or add, keys holding these.
        trained_on: every class that it, or any model that it began from, was trained on.
        training_images: likewise, the `image_marks` of every image.
        learns_without_steps: whether `before_training` alone makes new classes usable.
        unread_keys: DAPE's sections or keys that it does not read.
        foreign_format: reads another project's checkpoints of this architecture.
        renamed: the present names of what earlier releases stored: the architecture itself, config
            keys and tensors.
        former_defaults: the settings of a config that gives the architecture its earlier name.
    """

    config_sections: tuple[str, ...] = ()
    test_keys: tuple[str, ...] = ()
    optional_parts: tuple[str, ...] = ()
    learns_without_steps = False
    makes_masks = False
    unread_keys: tuple[str, ...] = ()
    foreign_format: ForeignFormat | None = None
    renamed: ClassVar[Mapping[str, str]] = {}
    former_defaults: ClassVar[Mapping[str, Any]] = {}
    pixel_mean: Tensor
    pixel_std: Tensor

    def __init__(
        self,
        *,
        backbone: Backbone,
        pixel_mean: Sequence[float],
        pixel_std: Sequence[float],
        class_names: Sequence[str] = (),
        precision: str = "fp32",
        folder: str = "",
    ) -> None:
        """
        Args:
            precision: "fp32", or "bf16" or "fp16" for mixed precision.
            folder: a saved model to take the weights from.
        """
        super().__init__()
        self.backbone = backbone
        self.class_names = tuple(class_names)
        self.trained_on = set(class_names)
        self.training_images: set[int] = set()
        self.precision = precision
        self.folder = folder
        self.register_buffer("pixel_mean", torch.tensor(pixel_mean).view(-1, 1, 1), False)
        self.register_buffer("pixel_std", torch.tensor(pixel_std).view(-1, 1, 1), False)

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        return {
            "backbone": build_backbone(cfg),
            "pixel_mean": cfg.MODEL.PIXEL_MEAN,
            "pixel_std": cfg.MODEL.PIXEL_STD,
            "class_names": cfg.MODEL.CLASS_NAMES,
            "precision": resolve_precision(cfg.MODEL.PRECISION, cfg.MODEL.DEVICE),
            "folder": cfg.MODEL.FOLDER,
        }

    @classmethod
    def check_config(cls, cfg: CfgNode) -> None:
        """Refuse, as the config is read, what this architecture cannot be built with."""
        if cls.makes_masks != cfg.MODEL.MASK_ON:
            raise DapeError(f"MODEL.MASK_ON must be {cls.makes_masks} for {cls.__name__}.")

    @classmethod
    def reads_pixels(cls, cfg: CfgNode) -> bool:
        """Whether it needs the image even where the backbone's features are cached."""
        return False

    @property
    def device(self) -> torch.device:
        return self.pixel_mean.device

    def forward(self, inputs: Batch) -> dict[str, Tensor] | list[dict[str, Instances]]:
        """
        Args:
            inputs: Detectron2's format. Each dict holds a (3, H, W) "image" or a frozen backbone's
                (h, w, C) "features"; in training, "instances"; and optionally the "height" and
                "width" that predicted boxes are scaled to.

        Returns:
            In training, the weighted losses. Otherwise one {"instances": Instances} an image,
            with `pred_boxes`, `scores` and `pred_classes`, best first.
        """
        if self.training:
            return self.losses(inputs)
        return [{"instances": instances} for instances in self.detect(inputs)]

    def losses(self, inputs: Batch) -> dict[str, Tensor]:
        raise NotImplementedError

    def detect(self, inputs: Batch) -> list[Instances]:
        raise NotImplementedError

    def class_tensors(self) -> dict[str, int]:
        """The state's keys whose first axis runs over the classes, with how many rows follow."""
        raise NotImplementedError

    def loss_divisor(self, inputs: Batch) -> float:
        """What the losses are a mean over, so that parts of a batch can be weighted."""
        return count_objects(inputs)

    def before_training(self, cfg: CfgNode, dataset: "Dataset") -> None:
        """Called in evaluation mode and without gradients, unless training is resumed."""

    def after_training(self, cfg: CfgNode, dataset: "Dataset") -> None:
        """Called in evaluation mode and without gradients, before the model is saved."""

    def train(self, mode: bool = True) -> "Detector":
        """A batch norm whose parameters are frozen keeps its statistics too."""
        super().train(mode)
        for module in self.modules():
            if isinstance(module, _BatchNorm) and not module.weight.requires_grad:
                module.eval()
        return self

    def targets(self, inputs: Batch) -> Targets:
        instances = [x["instances"] for x in inputs]
        slots = max(1, *map(len, instances))
        if self.training:
            (slots,) = largest(slots)
        return Targets.from_instances(instances, self.pixel_mean, slots)

    def normalise(self, image: Tensor) -> Tensor:
        return (image.to(self.device) - self.pixel_mean) / self.pixel_std

    def feature_maps(self, inputs: Batch) -> FeatureMaps:
        if not isinstance(self.backbone, FrozenViT):
            images = ImageList.from_tensors(
                [self.normalise(x["image"]) for x in inputs], self.backbone.size_divisibility
            )
            batch = pad_like_others(images.tensor) if self.training else images.tensor
            batch = batch.contiguous(memory_format=torch.channels_last)
            return FeatureMaps(
                [*self.backbone(batch).values()], images.image_sizes, batch.shape[2:]
            )
        # One image at a time, so that its features do not depend on the rest of the batch.
        features = [self.backbone.features_of(x) for x in inputs]
        dtype = self.pixel_mean.dtype if self.precision == "fp32" else DTYPES[self.precision]
        padded = pad_maps([x.to(self.device, dtype) for x in features], self.training)
        patch = self.backbone.patch_size
        sizes = [[patch * side for side in x.shape[:2]] for x in features]
        return FeatureMaps([padded], sizes, [patch * side for side in padded.shape[2:]])


def count_classes(cfg: CfgNode) -> int:
    return len(cfg.MODEL.CLASS_NAMES) or cfg.MODEL.NUM_CLASSES


def in_name_order(class_names: Sequence[str], num_classes: int) -> list[int]:
    """Class indices sorted by name, for choices that must not depend on the order of the rows."""
    return sorted(range(num_classes), key=class_names.__getitem__ if class_names else None)


def output_size(image: dict[str, Any]) -> tuple[int, int]:
    return (image["height"], image["width"]) if "height" in image else image["image"].shape[1:]
