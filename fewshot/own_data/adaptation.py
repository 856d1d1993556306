"""From labelled images to a detector."""

import logging
import tempfile
from collections.abc import Sequence
from operator import attrgetter
from pathlib import Path

from detectron2.config import CfgNode

from dape_d2.config import with_classes
from dape_d2.data.dataset import Dataset
from dape_d2.data.formats import read_data
from dape_d2.data.loader import annotated
from dape_d2.engine.trainer import MODEL_FOLDER
from dape_d2.predict.predictor import Predictor
from dape_d2.utils.errors import DapeError

from ..config import load_config, load_model_config
from ..heads import GENERAL_HEAD
from ..methods.class_maps import METHOD, ClassMaps
from ..protocol.exact_sampler import SeededOrder
from .settings import IN_DOMAIN, recipe_for, settings_for

LIMITS = ("MODEL.DAPE.NUM_QUERIES", "META.TEST_WAYS", "TEST.DETECTIONS_PER_IMAGE")
# Keys that would have no effect, and what to use in their place.
SUPERSEDED = {"SEED": "--seed", "SOLVER.MAX_ITER": "ADAPT.MIN_ITER and ADAPT.MAX_ITER"} | {
    f"SOLVER.{key}": f"ADAPT.{key}" for key in ("BASE_LR", "IMS_PER_BATCH", "LR_FACTORS")
}

logger = logging.getLogger(__name__)


def load(
    path: str | Path, overrides: Sequence[str] = (), method: str | Path | None = None
) -> Predictor:
    """A saved model. `load_model_config` describes the arguments."""
    return Predictor(load_model_config(path, overrides, method))


def adapt(
    data: str | Path,
    shots: int | None = None,
    *,
    seed: int = 0,
    images: str | Path | None = None,
    part: str = "train",
    base: str | Path | None = None,
    overrides: Sequence[str] = (),
) -> Predictor:
    """Learn the classes of COCO, VOC or YOLO annotations.

    Args:
        shots: learn from this many boxes a class, drawn by `seed`, and not from all.
        images: their folder, if that is not in a usual place.
        part: which to read, if the data is divided into train, val and test.
        base: a model to add the new classes to. What it knows stays as it is.
        overrides: alternating config keys and values.
    """
    if shots is not None and shots < 1:
        raise DapeError(f"Cannot learn from {shots} shots.")
    for key in overrides[::2]:
        if key in SUPERSEDED:
            raise DapeError(f"{key} has no effect here. Use {SUPERSEDED[key]}.")
    known = load_model_config(base, overrides) if base else None
    if known and ClassMaps.__name__ != known.MODEL.META_ARCHITECTURE:
        raise DapeError(f"{base} cannot take on classes: it is not a model that adapt made.")
    dataset = read_data(Path(data), Path(images) if images else None, part=part)
    dataset = _learnable(dataset, data, known.MODEL.CLASS_NAMES if known else ())
    if shots is not None:
        dataset = SeededOrder(dataset).take(dataset.classes, shots, seed)
    logger.info(
        "Boxes to learn from: %s", ", ".join(f"{n} {k}" for n, k in dataset.counts().items())
    )
    classes, ids = _joint_classes(dataset, known)
    cfg, start = _plan(dataset, known, overrides)
    cfg = with_classes(cfg, classes)
    cfg.SEED, cfg.MODEL.FOLDER, cfg.MODEL.CLASS_IDS = seed, "", ids
    with tempfile.TemporaryDirectory(prefix="dape-") as work:
        cfg.OUTPUT_DIR = work
        METHOD.adapt(cfg, start, dataset.including(classes).select(classes))
        model = load(Path(work, MODEL_FOLDER), ["MODEL.DEVICE", cfg.MODEL.DEVICE])
    model.cfg.MODEL.FOLDER = ""
    return model


def _plan(
    dataset: Dataset, known: CfgNode | None, overrides: Sequence[str]
) -> tuple[CfgNode, Path]:
    """The config to train by, and the model to start from."""
    settings = [*settings_for(dataset), *overrides]
    in_domain = load_config(IN_DOMAIN, settings, METHOD.presets)
    start = Path(known.MODEL.FOLDER if known else in_domain.MODEL.WEIGHTS or GENERAL_HEAD)
    if known:
        _make_room(known, in_domain, overrides[::2])
    recipe = recipe_for(known or in_domain, start, dataset)
    logger.info("Training by %s", recipe)
    cfg = load_config(recipe, settings)
    if known is None:
        return cfg, start
    # Whatever the recipe, anything but the new classes' filters would change the old classes.
    known.ADAPT = cfg.ADAPT
    known.ADAPT.update(
        KEEP_KNOWN=True, BASE_LR=in_domain.ADAPT.BASE_LR, LR_FACTORS=in_domain.ADAPT.LR_FACTORS
    )
    return known, start


def _make_room(known: CfgNode, wanted: CfgNode, overridden: Sequence[str]) -> None:
    """Raise a base model's limits to what the new data needs."""
    for key in LIMITS:
        if key not in overridden:
            known.merge_from_list([key, max(attrgetter(key)(known), attrgetter(key)(wanted))])
    known.TEST.TILE_SIZE = known.TEST.TILE_SIZE or wanted.TEST.TILE_SIZE


def _learnable(dataset: Dataset, data: str | Path, known: Sequence[str]) -> Dataset:
    """The images and boxes of the new classes that have a usable box."""
    candidates = SeededOrder(dataset).candidates
    usable = [name for name in dataset.classes if name in candidates]
    if not usable:
        raise DapeError(f"{data} has no usable box. `dape data check` tells why.")
    if not (new := [name for name in usable if name not in known]):
        raise DapeError(f"{data} has no class that the base model lacks: {', '.join(usable)}.")
    if kept := [name for name in usable if name in known]:
        logger.info("The base model keeps what it knows of %s", ", ".join(kept))
    dataset = dataset.select(new)
    return Dataset(dataset.classes, annotated(dataset.records), dataset.class_ids)


def _joint_classes(dataset: Dataset, known: CfgNode | None) -> tuple[list[str], list[int | str]]:
    """The base model's classes and ids, then the new ones, with their own ids unless taken."""
    if known is None:
        return list(dataset.classes), list(dataset.class_ids or ())
    names = [*known.MODEL.CLASS_NAMES, *dataset.classes]
    old = known.MODEL.CLASS_IDS or list(range(1, len(known.MODEL.CLASS_NAMES) + 1))
    if dataset.class_ids and not {*old} & {*dataset.class_ids}:
        return names, [*old, *dataset.class_ids]
    numbered = Dataset(tuple(known.MODEL.CLASS_NAMES), [], tuple(old)).including(dataset.classes)
    return names, list(numbered.class_ids or ())
