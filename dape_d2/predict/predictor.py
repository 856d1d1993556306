"""A model, ready for images."""

import copy
import hashlib
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.data import transforms as T
from detectron2.modeling import build_model
from detectron2.structures import Boxes, Instances
from PIL import Image

from ..data.dataset import choose_classes
from ..data.feature_cache import FeatureCache
from ..data.images import ImageSource, load_image
from ..data.mapper import View
from ..utils.errors import DapeError
from ..utils.files import atomic_folder, hash_values, require_new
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


class Predictor:
    """
    Attributes:
        classes: names, indexed by `pred_classes`.
        class_ids: their ids in the user's annotations, or else their numbers from 1.
        wanted: the names of the classes that are reported, in the order of `classes`.
        cache: where a frozen backbone's features are kept, for images that several models see.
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

        return map_images(predict_one, image)

    def detect(self, image: ImageSource, tiles: bool = True) -> Instances:
        """`predict` for one image and all scores, with compact `pred_patches` for `pred_masks`.

        Average precision also needs an object's less likely classes. They are flagged as
        `runner_up`, and their scores are scaled to below the model's threshold.
        """
        pixels = load_image(image)
        (height, width), detect = pixels.shape[:2], partial(self._detect_in, pixels)
        if tiles:
            found = Tiling.from_config(self.cfg).search(height, width, detect, self.threshold())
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
    def _detect_in(self, pixels: np.ndarray, window: Window) -> Instances:
        x0, y0, x1, y1 = window
        size, options = (y1 - y0, x1 - x0), self.cfg.INPUT
        view = View(size).resize(options.MIN_SIZE_TEST, options.MAX_SIZE_TEST)
        shown = T.TransformList(list(view.transforms)).apply_image(pixels[y0:y1, x0:x1])
        shrink = max(1, max(size) / MAX_MASK_SIDE) if self.cfg.MODEL.MASK_ON else 1
        height, width = (max(1, round(side / shrink)) for side in size)
        image = torch.from_numpy(shown.transpose(2, 0, 1).copy())
        inputs = {"image": image, "height": height, "width": width}
        if self.cache:
            key = hash_values(image.shape, hashlib.sha256(image.numpy()).hexdigest())
            inputs["features"] = self.cache.get(key, lambda: image)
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
