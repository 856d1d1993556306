"""The refiner's first training: on pixels alone, so it can see many images without the backbone."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from detectron2.config import CfgNode
from torch import Tensor, nn

from dape_d2.data.dataset import Dataset
from dape_d2.engine.trainer import Trainer
from dape_d2.modeling.detector import Batch
from dape_d2.utils.distributed import rand_by_image

from ..methods.class_maps import ClassMaps
from ..methods.class_maps.encoder import clip_boxes
from ..methods.class_maps.episodes import draw_turns, loosen, random_objects
from ..methods.class_maps.losses import refiner_losses
from ..methods.class_maps.refiner import cut_crops

# An image is drawn once an epoch for every so many objects, but no more than this often.
OBJECTS_PER_DRAW, MAX_DRAWS = 3, 4
MAX_LOG_COLOUR = 0.3


def as_objects(datasets: Iterable[Dataset]) -> Dataset:
    """All images, with all classes as one."""
    records = [
        record | {"annotations": [box | {"category_id": 0} for box in record["annotations"]]}
        for dataset in datasets
        for record in dataset.records
        for _ in range(min(math.ceil(len(record["annotations"]) / OBJECTS_PER_DRAW), MAX_DRAWS))
    ]
    return Dataset(("object",), records)


class _EdgesAlone(ClassMaps):
    optional_parts = ("refiner", "geometry", "bank.sizes")

    def before_training(self, cfg: CfgNode, dataset: Dataset) -> None:
        """It needs no supports."""

    def train(self, mode: bool = True) -> Any:
        """Here the refiner's norms take their statistics."""
        return nn.Module.train(self, mode)

    def losses(self, inputs: Batch) -> dict[str, Tensor]:
        assert self.refiner
        targets = self.targets(inputs)
        noise = rand_by_image((len(inputs), self.options.TRAINING_CROPS, 14), targets.boxes)
        starts = loosen(random_objects(targets, noise[..., :1]), noise[..., 1:6])
        # One box of each image lies anywhere, so that the score learns what is no object.
        starts[:, 0, :2] = noise[:, 0, 6:8]
        starts = clip_boxes(starts)
        crops = torch.cat([cut_crops(x["image"], boxes) for x, boxes in zip(inputs, starts)])
        colours, noise = crops[:, :3] + 2, noise.flatten(0, 1)[..., None, None]
        colours = colours.lerp(colours.mean(1, keepdim=True), (noise[:, 8:9] < 0.15).to(colours))
        gains = (MAX_LOG_COLOUR * (noise[:, 9:12] - 0.5 + 2 * noise[:, 12:13] - 1)).exp()
        crops[:, :3] = colours * gains - 2
        refined = self.refiner(crops, starts.flatten(0, 1), turns=draw_turns())
        return refiner_losses(refined, starts, targets)


class EdgeTrainer(Trainer):
    def build_model(self, cfg: CfgNode) -> ClassMaps:
        return _EdgesAlone(cfg).to(cfg.MODEL.DEVICE)
