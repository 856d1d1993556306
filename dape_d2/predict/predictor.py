"""A model, ready for images."""

import copy
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.modeling import build_model
from detectron2.structures import Boxes, Instances
from PIL import Image

from ..data.dataset import Record, choose_classes
from ..data.feature_cache import FeatureCache
from ..data.images import ImageSource, load_image
from ..data.mapper import View
from ..engine.inference import is_small
from ..utils.errors import DapeError
from ..utils.files import atomic_folder, require_new
from ..utils.threads import side_by_side
from ..weights import save_model
from . import sam
from .duplicates import reported, rival_classes, runners_up
from .fields import Column, to_patches
from .pictures import draw_instances
from .results import Result
from .sources import map_images
from .tiling import Tiling, Window

# A model makes every mask at the size of its output. Past this side, they are enlarged later.
MAX_MASK_SIDE = 2048
# Larger images are not held in memory side by side.
MAX_SHARED_PIXELS = 25_000_000


class Predictor:
    """
    Attributes:
        classes: names, indexed by `pred_classes`.
        class_ids: their ids in the user's annotations, or else their numbers from 1.
        wanted: the names of the classes that are reported, in the order of `classes`.
        cache: where a frozen backbone's features are kept, for images that come with a record.
    """

    def __init__(self, cfg: CfgNode, model: Any = None) -> None:
        """
        Args:
            cfg: as `load_model_config` gives it.
            model: that of `cfg`, if it is built already.
        """
        self.cfg = cfg
        self.model = (build_model(cfg) if model is None else model).eval()
        self.classes: tuple[str, ...] = tuple(self.model.class_names)
        if not self.classes:
            raise DapeError("The model has no class names: set MODEL.CLASS_NAMES.")
        ids = cfg.MODEL.CLASS_IDS or range(1, len(self.classes) + 1)
        self.class_ids: tuple[int | str, ...] = tuple(ids)
        if len(self.class_ids) != len(self.classes):
            raise DapeError(f"MODEL.CLASS_IDS has {len(ids)} ids for {len(self.classes)} classes.")
        self.wanted = self.classes
        self.cache: FeatureCache | None = None
        self._rivals = rival_classes(cfg, self.classes)
        self._sam: Any = None
        self._mask_threshold = self.threshold()

    def only(self, names: Iterable[str]) -> Self:
        """A predictor that reports only these classes. A name that is none is split at commas.

        The others are still looked for, so that their objects are not taken for these.
        """
        other = copy.copy(self)
        other.wanted = choose_classes(names, self.classes)
        return other

    def with_masks(self, threshold: float | None = None) -> Self:
        """A predictor that adds SAM 2's mask to each box, unless the model makes its own.

        Args:
            threshold: the lowest score that gets a mask in `detect`; by default the model's.
                `predict` gives one to all that it returns.
        """
        other = copy.copy(self)
        other._mask_threshold = self.threshold(threshold)
        if not self.cfg.MODEL.MASK_ON:
            other._sam = sam.load_sam(self.cfg.MODEL.DEVICE)
        return other

    @property
    def adds_masks(self) -> bool:
        return self._sam is not None

    def predict(
        self,
        image: ImageSource | Iterable[ImageSource],
        threshold: float | None = None,
        tiles: bool = True,
        masks: bool = False,
    ) -> Any:
        """Detect objects in one image or in several.

        Args:
            image: a file, a PIL image, an (H, W, 3) RGB array, or a (3, H, W) tensor that is uint8
                or float from 0 to 1. A list, tuple or batch of them gives a list; another iterable
                or a video's path gives a lazy iterator.
            threshold: the lowest score to keep; by default `TEST.SCORE_THRESH`.
            tiles: whether a very large image is also searched tile by tile.
            masks: short for `with_masks().predict(...)`.

        Returns:
            A `Result` an image, best first and on the CPU: `pred_boxes` in the upright image's
            pixels, `scores`, `pred_classes`, `pred_names`, and any (n, H, W) `pred_masks`.
        """
        lowest = self.threshold(threshold)
        predictor = self.with_masks(lowest) if masks or self._sam else self

        def predict_one(pixels: np.ndarray) -> Result:
            found = predictor.detect(pixels, tiles)
            found = found[reported(found, lowest)]
            found.remove("runner_up")
            return Result.of(found, pixels, self.classes)

        return map_images(predict_one, image, partial(self.map, pixels_of=lambda pixels: pixels))

    def map[T, R](
        self, function: Callable[[T], R], items: Iterable[T], pixels_of: Callable[[T], Any]
    ) -> Iterator[R]:
        """`function` of each item, which runs this predictor on the item's pixels, if it has any.

        A small model takes several images at once, or else several tiles of one.
        """
        tiling = Tiling.for_training(self.cfg)

        def is_large(item: T) -> bool:
            height, width = (0, 0) if (pixels := pixels_of(item)) is None else pixels.shape[:2]
            return height * width > MAX_SHARED_PIXELS or len(tiling.windows(height, width)) > 1

        if is_small(self.model):
            return side_by_side(function, items, is_large)
        return map(function, items)

    def detect(
        self, image: ImageSource, tiles: bool = True, record: Record | None = None
    ) -> Instances:
        """`predict` for one image and all scores, with compact `pred_patches` for `pred_masks`.

        Average precision also needs an object's less likely classes. They are flagged as
        `runner_up`, and their scores are scaled to below the model's threshold.

        Args:
            record: the image's, by which the `cache` knows it.
        """
        pixels = load_image(image)
        (height, width), detect = pixels.shape[:2], partial(self._detect_in, pixels, record)
        if tiles:
            tiling, each = (
                Tiling.from_config(self.cfg),
                side_by_side if is_small(self.model) else map,
            )
            found = tiling.search(height, width, detect, self.threshold(), each)
        else:
            found = detect((0, 0, width, height))
        found.runner_up = runners_up(found, self._rivals, self.cfg.TEST.CROSS_CLASS_NMS_THRESH)
        if found.runner_up.any():
            found.scores = torch.where(
                found.runner_up, self.threshold() * found.scores, found.scores
            )
            found = found[found.scores.argsort(descending=True, stable=True)]
        found.pred_names = Column(self.classes[label] for label in found.pred_classes.tolist())
        found = found[torch.tensor([name in self.wanted for name in found.pred_names]).bool()]
        if self._sam:
            chosen = reported(found, self._mask_threshold)
            found.pred_patches = sam.segment(self._sam, pixels, found.pred_boxes.tensor, chosen)
        return found

    def draw(self, image: ImageSource, instances: Instances | None = None) -> Image.Image:
        """The image with named boxes and masks: those of `instances`, or else `predict`'s."""
        pixels = load_image(image)
        found = self.predict(pixels) if instances is None else instances
        return draw_instances(pixels, found, self.classes)

    def save(self, path: str | Path) -> None:
        """Write a model folder where there is nothing yet."""
        require_new(Path(path), folder=True)
        with atomic_folder(Path(path)) as folder:
            save_model(self.model, self.cfg, folder)

    def threshold(self, chosen: float | None = None) -> float:
        """`chosen`, or else the model's own."""
        if chosen is not None and not 0 <= chosen <= 1:
            raise DapeError(f"The threshold is {chosen}, but scores lie between 0 and 1.")
        return self.cfg.TEST.SCORE_THRESH if chosen is None else chosen

    @torch.no_grad()
    def _detect_in(self, pixels: np.ndarray, record: Record | None, window: Window) -> Instances:
        x0, y0, x1, y1 = window
        size, options = (y1 - y0, x1 - x0), self.cfg.INPUT
        view = View(pixels.shape[:2]).window(*window)
        view = view.resize(options.MIN_SIZE_TEST, options.MAX_SIZE_TEST)
        shrink = max(1, max(size) / MAX_MASK_SIDE) if self.cfg.MODEL.MASK_ON else 1
        height, width = (max(1, round(side / shrink)) for side in size)
        image = view.apply(pixels)
        inputs = {"image": image, "height": height, "width": width}
        if self.cache and record:
            inputs["features"] = self.cache.get(view.key(record), lambda: image)
        (output,) = self.model([inputs])
        raw = output["instances"].to("cpu")
        boxes = raw.pred_boxes.tensor * torch.tensor([size[1] / width, size[0] / height] * 2)
        found = Instances(
            pixels.shape[:2],
            pred_boxes=Boxes(boxes + torch.tensor([x0, y0] * 2)),
            scores=raw.scores.float(),
            pred_classes=raw.pred_classes,
        )
        if raw.has("pred_masks"):
            found.pred_patches = to_patches(raw.pred_masks, window)
        return found
