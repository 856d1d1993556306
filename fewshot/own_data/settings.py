"""The settings that follow from a user's data: how large to show it, and what to train."""

import math
import statistics
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.modeling import build_model
from torchvision.ops import box_iou

from dape_d2.config import dape_defaults, with_classes
from dape_d2.data.dataset import Dataset, xyxy
from dape_d2.data.loader import NEGATIVE, annotated
from dape_d2.data.mapper import ground_truth
from dape_d2.predict.tiling import Tiling
from dape_d2.weights import load_weights, read_weights

from ..config import load_config
from ..methods.class_maps.bank import EMPTY
from ..methods.class_maps.mosaics import is_tiled
from .efforts import EFFORTS, SHORT_SCHEDULE, SHORTCUTS, Effort

IN_DOMAIN, CROSS_DOMAIN = "adapt/in-domain.yaml", "adapt/cross-domain.yaml"
PATCH = 14
MIN_SIDE = 448
# Of attention, in tokens. Only for small objects: a large one needs to see all of itself.
WINDOW = 8
# Queries for each class: at least this many, and this many for each object of a crowded image.
MIN_QUERIES, QUERIES_PER_OBJECT = 48, 2
TRAINING_QUERIES = (20, 300)
MIN_DETECTIONS = 300
# Two classes coincide if labelled boxes of them overlap this much.
COINCIDING_IOU = 0.6
# Objects of everyday photos reach 0.6 to 0.8, aerial ones 0.3 to 0.5, and blood cells 0.2.
MIN_DOMAIN_SIMILARITY = 0.55
# More boxes a class than this are enough to train the whole head.
FEW_BOXES = 30
ENOUGH_NEGATIVES, RATE_WITH_NEGATIVES = 10, 0.025


def recipe_for(cfg: CfgNode, start: Path, dataset: Dataset) -> str:
    """The name of the config by which the model in `start` should learn the data."""
    # A tiled image's objects are too small to be judged in the whole of it.
    if has_tiles(cfg, dataset) or np.mean([*dataset.counts().values()]) > FEW_BOXES:
        return CROSS_DOMAIN
    cfg = with_classes(cfg, dataset.classes)
    cfg.MODEL.FOLDER, cfg.CLASS_MAPS.ON_SHOTS = "", False
    load_weights(model := build_model(cfg).eval(), start, for_training=True)
    with torch.no_grad():
        model.before_training(cfg, dataset)
    similarity = model.space.domain_similarity(model.bank.supports[model.bank.sources != EMPTY])
    return IN_DOMAIN if similarity >= MIN_DOMAIN_SIMILARITY else CROSS_DOMAIN


def schedule_for(recipe: str, dataset: Dataset, effort: Effort) -> Sequence[str]:
    """Overrides of the recipe's training."""
    if recipe == CROSS_DOMAIN:
        return SHORT_SCHEDULE if effort.shortcuts else ()
    # Filters learn what is not the class only from negatives. Without any, this rate overfits.
    share = min(1, sum(bool(record.get(NEGATIVE)) for record in dataset.records) / ENOUGH_NEGATIVES)
    low = load_config(recipe).ADAPT.BASE_LR
    return "ADAPT.BASE_LR", str(low + share * (RATE_WITH_NEGATIVES - low))


def has_tiles(cfg: CfgNode, dataset: Dataset) -> bool:
    return any(is_tiled(record, Tiling.for_training(cfg)) for record in annotated(dataset.records))


def parts_of(start: Path) -> list[str]:
    """Overrides for the optional parts of the model in `start`. Any other would be untrained."""
    names = {name.partition(".")[0] for name in read_weights(start).tensors}
    parts = {f"CLASS_MAPS.{part.upper()}": part in names for part in ("geometry", "refiner")}
    return [str(word) for item in parts.items() for word in item]


def settings_for(dataset: Dataset, effort: Effort = EFFORTS["normal"]) -> list[str]:
    """Overrides of the configs in `adapt/`."""
    sizes: dict[int, list[float]] = {}
    crowd = objects = 1
    for record in dataset.records:
        plain = [a for a in record["annotations"] if not a.get("iscrowd")]
        labels = [annotation["category_id"] for annotation in plain]
        crowd = max([crowd, *Counter(labels).values()])
        objects = max(objects, len(labels))
        for label, (x0, y0, x1, y1) in zip(labels, map(xyxy, plain)):
            if min(x1 - x0, y1 - y0) > 1:  # not a stray click
                side = math.sqrt((x1 - x0) * (y1 - y0))
                sizes.setdefault(label, []).append(side / max(record["height"], record["width"]))
    wanted = effort.object_tokens * PATCH / min(map(statistics.median, sizes.values()), default=1)
    side = PATCH * round(np.clip(wanted, MIN_SIDE, effort.max_side) / PATCH)
    long_side = statistics.median(max(r["height"], r["width"]) for r in annotated(dataset.records))
    # Only where objects would stay far too small do tiles repay their cost.
    tiles_across = wanted / side if wanted > dape_defaults().TEST.TILES.MIN_ACROSS * side else 1
    tile = max(round(long_side / tiles_across), MIN_SIDE)
    settings = {
        "INPUT.MIN_SIZE_TRAIN": [side],
        "INPUT.MAX_SIZE_TRAIN": side,
        "INPUT.MIN_SIZE_TEST": side,
        "INPUT.MAX_SIZE_TEST": side,
        "TEST.TILE_SIZE": tile,
        "MODEL.DAPE.NUM_QUERIES": max(QUERIES_PER_OBJECT * crowd, MIN_QUERIES),
        "TEST.DETECTIONS_PER_IMAGE": max(QUERIES_PER_OBJECT * objects, MIN_DETECTIONS),
        "TEST.TILES.ALWAYS": tiles_across > 1,
        "TEST.COINCIDING_CLASSES": _coinciding(dataset),
    }
    if effort.shortcuts:
        settings |= SHORTCUTS | {
            "MODEL.TIMM.WINDOW": WINDOW if side > MIN_SIDE else 0,
            "CLASS_MAPS.TRAINING_QUERIES": np.clip(QUERIES_PER_OBJECT * crowd, *TRAINING_QUERIES),
        }
    return [str(part) for item in settings.items() for part in item]


def _coinciding(dataset: Dataset) -> list[list[str]]:
    """The pairs of classes that the labels give to one object, such as "person" and "seated"."""
    pairs = set()
    for truth in map(ground_truth, dataset.records):
        classes, boxes = truth.gt_classes, truth.gt_boxes.tensor
        for label in classes.unique().tolist():
            later = classes > label
            same = (box_iou(boxes[classes == label], boxes[later]) > COINCIDING_IOU).any(0)
            pairs |= {(label, other) for other in classes[later][same].tolist()}
    return [[dataset.classes[label] for label in pair] for pair in sorted(pairs)]
