"""From labelled images to a detector."""

import logging
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from operator import attrgetter
from pathlib import Path

import torch
from detectron2.config import CfgNode
from filelock import FileLock

from dape_d2.config import with_classes
from dape_d2.data.dataset import Dataset
from dape_d2.data.feature_cache import build_feature_cache
from dape_d2.data.formats.part_names import TEST, part_named
from dape_d2.data.memory import Data, is_path, open_data
from dape_d2.data.origins import marks_of
from dape_d2.engine.trainer import MODEL_FOLDER
from dape_d2.utils.code import Code, Symbol
from dape_d2.utils.errors import DapeError, explain
from dape_d2.utils.files import cache_root, hash_file, hash_values, require_new
from dape_d2.weights import read_weights, weights_file
from dape_d2.weights.folder import read_training_images

from ..config import load_config, load_model_config
from ..heads import GENERAL_HEAD
from ..methods.class_maps import METHOD, ClassMaps
from ..methods.class_maps.bank import EMPTY
from ..pipeline.keys import backbone_hash
from ..pipeline.stage import Stage
from ..pipeline.steps import MODEL_FILE
from .efforts import EFFORTS
from .examples import choose_examples
from .model import Model, load
from .settings import IN_DOMAIN, has_tiles, parts_of, recipe_for, schedule_for, settings_for
from .validation import given_validation, left_over, own_validation, publish, rehearse, validate

LIMITS = (
    *("MODEL.DAPE.NUM_QUERIES", "META.TEST_WAYS", "TEST.DETECTIONS_PER_IMAGE"),
    "CLASS_MAPS.REFINER_PASSES",
)
# Keys that would have no effect, and what to use in their place.
SUPERSEDED = {"SEED": "--seed", "SOLVER.MAX_ITER": "ADAPT.MIN_ITER and ADAPT.MAX_ITER"} | {
    f"SOLVER.{key}": f"ADAPT.{key}" for key in ("BASE_LR", "IMS_PER_BATCH", "LR_FACTORS")
}

logger = logging.getLogger(__name__)


def adapt(
    data: Data,
    shots: int | None = None,
    *,
    seed: int = 0,
    effort: str | None = None,
    images: str | Path | None = None,
    part: str | None = None,
    complete: bool = False,
    val: Data | None = None,
    val_images: str | Path | None = None,
    base: str | Path | None = None,
    overrides: Sequence[str] = (),
    out: str | Path | None = None,
) -> Model:
    """Learn the classes of a user's annotations. An interrupted call resumes when it is repeated.

    Args:
        data: annotations, or pairs of an image and its (x0, y0, x1, y1) boxes by class name.
        shots: learn from at most this many boxes a class, drawn by `seed`, and not from all.
        effort: "none" for no training step, "normal" (the default) or "high".
        images: their folder, if that is not in a usual place.
        part: which to read, if not the one for training.
        complete: whether every object is labelled, so that all else is background.
        val: fully labelled data for the threshold and the report; by default the data's val part.
        base: a model to go on from. Its classes that the data lacks stay as they are.
        overrides: alternating config keys and values.
        out: a new folder to save the model in. The report goes beside it.
    """
    if out is not None:
        require_new(Path(out), folder=True)
    if shots is not None and shots < 1:
        raise DapeError(f"Cannot learn from {shots} shots.")
    if val_images and val is None:
        raise DapeError("--val-images needs --val.")
    refuse_superseded(overrides)
    overrides = [*overrides, "ADAPT.EFFORT", effort] if effort else overrides
    known = load_model_config(base, overrides) if base else None
    if known and ClassMaps.__name__ != known.MODEL.META_ARCHITECTURE:
        raise DapeError(f"{base} cannot take on classes: it is not a model that adapt made.")
    dataset, name = open_data(data, images, part, "train"), data if is_path(data) else "The data"
    examples = choose_examples(dataset, str(name), shots, seed, complete)
    start = _start(known, overrides)
    earlier = {*read_training_images(start)}
    seen = earlier | {mark for record in examples.records for mark in marks_of(record)}
    classes, _ = _joint_classes(examples, known)
    if val is None:
        held = own_validation(data, images, classes, seen)
    else:
        held = given_validation(val, val_images, classes, seen)
    if shots and not held and part_named(part or "") != TEST:
        held = left_over(dataset, examples, complete, seen)

    cfg, training = _prepare(examples, start, known, overrides, seed)
    with _trained(cfg, start, training) as (model, kept):
        model.model.training_images |= seen
        if held:
            # One threshold serves all classes, and a base model's may suit those left out.
            partial = bool(known) and not {*classes} <= {*held.dataset.classes}
            fixed = partial or "TEST.SCORE_THRESH" in overrides[::2]
            model.report = validate(model, held, fit_threshold=not fixed)
        if out is not None:
            _save(model, Path(out), kept)
    if out is not None:
        if not model.report:
            EFFORTS["none"].scale_work(cfg, (), has_tiles(cfg, training))
            with _trained(cfg, start, training) as (untrained, _):
                untrained.cache = build_feature_cache(untrained.cfg)
                model.report = rehearse(untrained, examples, earlier)
        publish(model.report, Path(out))
    return model


def refuse_superseded(overrides: Sequence[str]) -> None:
    for key in overrides[::2]:
        if key in SUPERSEDED:
            raise DapeError(f"{key} has no effect here. Use {SUPERSEDED[key]}.")


def learn(examples: Dataset, overrides: Sequence[str], seed: int, out: Path) -> None:
    """`adapt` from the result of `choose_examples`, without validation or a report."""
    start = _start(None, overrides)
    cfg, training = _prepare(examples, start, None, overrides, seed)
    with _trained(cfg, start, training) as (model, kept):
        _save(model, out, kept)


def _prepare(
    examples: Dataset, start: Path, known: CfgNode | None, overrides: Sequence[str], seed: int
) -> tuple[CfgNode, Dataset]:
    """The config, and the examples with all of the result's classes."""
    classes, ids = _joint_classes(examples, known)
    cfg = with_classes(_plan(examples, start, known, overrides), classes)
    cfg.SEED, cfg.MODEL.FOLDER, cfg.MODEL.CLASS_IDS = seed, "", ids
    return cfg, examples.including(classes).select(classes)


@contextmanager
def _trained(cfg: CfgNode, start: Path, dataset: Dataset) -> Iterator[tuple[Model, Path]]:
    """The model, and where it is kept until the block ends well."""
    stage = _training(cfg.clone(), start, dataset)
    with FileLock(stage.folder.with_suffix(".lock")):  # another run may be about to clear it away
        stage.run()
        model = load(stage.folder / MODEL_FOLDER, ["MODEL.DEVICE", cfg.MODEL.DEVICE])
        model.cfg.MODEL.FOLDER = ""
        yield model, stage.folder / MODEL_FOLDER
        shutil.rmtree(stage.folder)


def _training(cfg: CfgNode, start: Path, dataset: Dataset) -> Stage:
    """In the cache, under its inputs' hash: the same call goes on where an earlier one stopped."""

    def train(folder: Path) -> None:
        cfg.OUTPUT_DIR = str(folder)
        METHOD.adapt(cfg, start, dataset)

    origin = hash_file(weights_file(start)), backbone_hash(cfg), torch.get_num_threads()
    code = Code(frozenset({Symbol.of(_training), Symbol.of(ClassMaps)})).digest()
    key = hash_values(code, cfg, origin, dataset.fingerprint)
    return Stage(name=cache_root() / "adapt/run", key=key, produce=train, product=MODEL_FILE)


def _save(model: Model, out: Path, kept: Path) -> None:
    try:
        model.save(out)
    except (DapeError, OSError) as error:
        raise DapeError(
            f"{explain(error)}\nThe trained model is kept in {kept}. Copy it from there, or run "
            "the command again: it will not train again."
        ) from error


def _start(known: CfgNode | None, overrides: Sequence[str]) -> Path:
    """The model to start from."""
    asked = load_config(IN_DOMAIN, overrides, METHOD.presets)
    return Path(known.MODEL.FOLDER if known else asked.MODEL.WEIGHTS or GENERAL_HEAD)


def _plan(
    dataset: Dataset, start: Path, known: CfgNode | None, overrides: Sequence[str]
) -> CfgNode:
    """The config to train by."""
    effort = EFFORTS[load_config(IN_DOMAIN, overrides).ADAPT.EFFORT]
    settings = [*settings_for(dataset, effort), *parts_of(start), *overrides]
    in_domain = load_config(IN_DOMAIN, settings)
    if known:
        _make_room(known, in_domain, overrides[::2])
    recipe = recipe_for(known or in_domain, start, dataset)
    logger.info("Training by %s", recipe)
    cfg = load_config(recipe, [*schedule_for(recipe, dataset, effort), *settings])
    if not cfg.CLASS_MAPS.REFINER:
        cfg.ADAPT.LR_FACTORS = [pair for pair in cfg.ADAPT.LR_FACTORS if "refiner" not in pair[0]]
    effort.scale_work(cfg, overrides[::2], has_tiles(known or cfg, dataset))
    if known is None:
        return cfg
    known.ADAPT = cfg.ADAPT
    known.ADAPT.update(KEEP_KNOWN=True, UPDATE_KNOWN=True)
    if not _outweighs(dataset, known, start):
        # Whatever the recipe, anything but the data's classes' filters would wear away the rest.
        known.ADAPT.update(BASE_LR=in_domain.ADAPT.BASE_LR, LR_FACTORS=in_domain.ADAPT.LR_FACTORS)
    return known


def _outweighs(dataset: Dataset, known: CfgNode, start: Path) -> bool:
    """Whether the data has as many boxes of each of a model's classes as that has supports."""
    counts = dataset.counts()
    supports = (read_weights(start).tensors["bank.sources"] != EMPTY).sum(1).tolist()
    return all(counts.get(name, 0) >= n for name, n in zip(known.MODEL.CLASS_NAMES, supports))


def _make_room(known: CfgNode, wanted: CfgNode, overridden: Sequence[str]) -> None:
    """Raise a base model's limits to what the new data needs."""
    for key in LIMITS:
        if key not in overridden:
            known.merge_from_list([key, max(attrgetter(key)(known), attrgetter(key)(wanted))])
    if not known.TEST.TILE_SIZE or wanted.TEST.TILES.ALWAYS > known.TEST.TILES.ALWAYS:
        known.TEST.TILE_SIZE, known.TEST.TILES = wanted.TEST.TILE_SIZE, wanted.TEST.TILES
    pairs = [*known.TEST.COINCIDING_CLASSES, *wanted.TEST.COINCIDING_CLASSES]
    known.TEST.COINCIDING_CLASSES = sorted(map(list, {*map(tuple, pairs)}))
    known.CLASS_MAPS.FIXED_LIMITS = wanted.CLASS_MAPS.FIXED_LIMITS
    known.CLASS_MAPS.TRAINING_QUERIES = wanted.CLASS_MAPS.TRAINING_QUERIES
    if "CLASS_MAPS.REFINED_SCORE" not in overridden:
        scores = (cfg.CLASS_MAPS.REFINED_SCORE for cfg in (known, wanted))
        known.CLASS_MAPS.REFINED_SCORE = min(scores)
    known.SOLVER.CHECKPOINT_PERIOD = wanted.SOLVER.CHECKPOINT_PERIOD


def _joint_classes(dataset: Dataset, known: CfgNode | None) -> tuple[list[str], list[int | str]]:
    """The base model's classes and ids, then the new ones, with their own ids unless taken."""
    if known is None:
        return list(dataset.classes), list(dataset.class_ids or ())
    dataset = dataset.select([n for n in dataset.classes if n not in known.MODEL.CLASS_NAMES])
    names = [*known.MODEL.CLASS_NAMES, *dataset.classes]
    old = known.MODEL.CLASS_IDS or list(range(1, len(known.MODEL.CLASS_NAMES) + 1))
    if dataset.class_ids and not {*old} & {*dataset.class_ids}:
        return names, [*old, *dataset.class_ids]
    numbered = Dataset(tuple(known.MODEL.CLASS_NAMES), [], tuple(old)).including(dataset.classes)
    return names, list(numbered.class_ids or ())
