"""Dataset dict -> model input. Augmentation is a pure function of the record and a seed."""

import functools
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.data import transforms as T
from detectron2.modeling import META_ARCH_REGISTRY
from detectron2.structures import BitMasks, Boxes, Instances
from PIL import Image
from torch import Tensor

from ..utils.code import Code, Symbol
from ..utils.errors import DapeError
from ..utils.files import hash_values
from ..utils.progress import track
from .dataset import Record, hash_image, xyxy
from .feature_cache import FeatureCache, build_feature_cache
from .images import load_image
from .masks import transformed_masks
from .memory import in_memory


def pieced_together(
    image: Image.Image, name: str, sources: Sequence[Record], scratch: Path
) -> Record:
    """The record of an image that was made from `sources`, and is never written to disk.

    Its cached features go to `scratch`.
    """
    more = {"source_hashes": [*map(hash_image, sources)], "scratch": str(scratch)}
    return in_memory(np.asarray(image), name) | more


def read_image(record: Record) -> np.ndarray:
    """The record's (H, W, 3) uint8 RGB pixels."""
    if "pixels" in record:
        return record["pixels"]
    name = record["file_name"]
    image = load_image(name)
    if image.shape[:2] != (record["height"], record["width"]):
        raise DapeError(
            f"{name} is {image.shape[1]}x{image.shape[0]} pixels, "
            f"but its annotations say {record['width']}x{record['height']}."
        )
    return image


@dataclass(frozen=True)
class View:
    """One way to show an image: a chain of transforms and the (height, width) it ends at."""

    size: tuple[int, int]
    transforms: tuple[T.Transform, ...] = ()

    def flip(self) -> "View":
        return View(self.size, (*self.transforms, T.HFlipTransform(self.size[1])))

    def resize(self, short_side: int, max_side: float = np.inf) -> "View":
        shape = T.ResizeShortestEdge.get_output_shape(*self.size, short_side, max_side)
        size = (max(1, shape[0]), max(1, shape[1]))
        return View(size, (*self.transforms, T.ResizeTransform(*self.size, *size)))

    def crop(self, sides: Sequence[float], rng: np.random.Generator) -> "View":
        """A random window whose height and width each lie in the range `sides`, if they fit."""
        low, high = (np.minimum(self.size, int(side)) for side in sides)
        height, width = rng.integers(low, high + 1).tolist()
        y, x = rng.integers(np.subtract(self.size, (height, width)) + 1).tolist()
        return View((height, width), (*self.transforms, T.CropTransform(x, y, width, height)))

    def window(self, x0: int, y0: int, x1: int, y1: int) -> "View":
        if (size := (y1 - y0, x1 - x0)) == self.size:
            return self
        return View(size, (*self.transforms, T.CropTransform(x0, y0, x1 - x0, y1 - y0)))

    def key(self, record: Record) -> str:
        steps = [(type(step).__name__, vars(step)) for step in self.transforms]
        return hash_values(hash_image(record), steps, _code_hash())

    def pixels(self, record: Record) -> Tensor:
        """(3, H, W) uint8."""
        return self.apply(read_image(record))

    def apply(self, pixels: np.ndarray) -> Tensor:
        image = T.TransformList(list(self.transforms)).apply_image(pixels)
        return torch.from_numpy(image.transpose(2, 0, 1).copy())


@functools.cache
def _code_hash() -> str:
    """Of how a file becomes a view's pixels."""
    return Code(frozenset({Symbol.of(View)})).digest()


@dataclass(frozen=True, kw_only=True)
class Mapper:
    """DETR's augmentation: a flip, half of the time a resize and crop, then a final resize.

    Without cropping an image has a fixed list of views, `min_sizes` x flips, and a frozen
    backbone's features for each can come from `cache`.
    """

    is_train: bool
    min_sizes: Sequence[int]
    max_size: int
    flip: bool = False
    crop_sides: Sequence[float] = ()
    sizes_before_crop: Sequence[int] = ()
    masks: bool = False
    pixels: bool = False
    cache: FeatureCache | None = None

    @classmethod
    def from_config(cls, cfg: CfgNode, is_train: bool) -> "Mapper":
        options = cfg.INPUT
        crop = is_train and options.CROP.ENABLED
        min_sizes = options.MIN_SIZE_TRAIN
        if options.MIN_SIZE_TRAIN_SAMPLING == "range":
            min_sizes = range(min_sizes[0], min_sizes[1] + 1)
        return cls(
            is_train=is_train,
            min_sizes=min_sizes if is_train else [options.MIN_SIZE_TEST],
            max_size=options.MAX_SIZE_TRAIN if is_train else options.MAX_SIZE_TEST,
            flip=is_train and options.RANDOM_FLIP == "horizontal",
            crop_sides=options.CROP.SIZE if crop else (),
            sizes_before_crop=options.CROP.MIN_SIZES,
            masks=cfg.MODEL.MASK_ON,
            pixels=META_ARCH_REGISTRY.get(cfg.MODEL.META_ARCHITECTURE).reads_pixels(cfg),
            cache=None if crop else build_feature_cache(cfg),
        )

    def unaugmented(self) -> "Mapper":
        """The same mapper with a single view, at its largest size."""
        return replace(self, min_sizes=[max(self.min_sizes)], flip=False, crop_sides=())

    def __call__(self, record: Record, seed: int | Sequence[int] = 0) -> Record:
        """
        Returns:
            The record without "annotations", plus "image" ((3, H, W) uint8) or cached
            "features" ((h, w, C)), and in training "instances" in the view's pixels.
            With `masks` or `pixels`, there is always an "image".
        """
        view = self._draw_view(record, np.random.default_rng(seed))
        result = {key: value for key, value in record.items() if key != "annotations"}
        if self.cache is None or self.masks or self.pixels:
            result["image"] = view.pixels(record)
        if self.cache is not None:
            result["features"] = self.cache.for_record(record).get(
                view.key(record), partial(view.pixels, record)
            )
        if self.is_train:
            result["instances"] = _instances(record, view, self.masks)
        return result

    def fill_cache(self, records: Sequence[Record]) -> None:
        """Compute missing features up front, so that later estimates of the time left hold."""
        if self.cache is None:
            return
        missing = [
            (key, record, view)
            for record in records
            for start in self._flips(record)
            for view in (start.resize(size, self.max_size) for size in self.min_sizes)
            if (key := view.key(record)) not in self.cache.for_record(record)
        ]
        if self.is_train:
            self.cache.expect(sum(math.prod(view.size) for *_, view in missing))
        # In one order, a sweep's parallel jobs would all compute the same entry at the same time.
        random.Random().shuffle(missing)
        for key, record, view in track(missing, "Backbone features"):
            if not (own := self.cache.for_record(record)).full:
                own.get(key, partial(view.pixels, record))

    def _flips(self, record: Record) -> list[View]:
        view = View((record["height"], record["width"]))
        return [view, view.flip()] if self.flip else [view]

    def _draw_view(self, record: Record, rng: np.random.Generator) -> View:
        flips = self._flips(record)
        view = flips[rng.integers(len(flips))]
        if self.crop_sides and rng.random() < 0.5:
            view = view.resize(int(rng.choice(self.sizes_before_crop))).crop(self.crop_sides, rng)
        return view.resize(int(rng.choice(self.min_sizes)), self.max_size)


def ground_truth(record: Record) -> Instances:
    """The record's boxes in its own pixels."""
    return _instances(record, View((record["height"], record["width"])), masks=False)


def _instances(record: Record, view: View, masks: bool) -> Instances:
    """The record's boxes in the view, without crowds and those that have no area in it."""
    annotations = [a for a in record["annotations"] if not a.get("iscrowd")]
    corners = np.array([xyxy(a) for a in annotations], dtype=np.float64).reshape(-1, 4)
    transforms = T.TransformList(list(view.transforms))
    boxes = Boxes(transforms.apply_box(corners))
    boxes.clip(view.size)
    classes = torch.tensor([a["category_id"] for a in annotations], dtype=torch.int64)
    instances = Instances(view.size, gt_boxes=boxes, gt_classes=classes)
    if masks:
        moved = transformed_masks(annotations, record, transforms, view.size)
        instances.gt_masks = BitMasks(torch.from_numpy(moved))
    return instances[boxes.nonempty()]
