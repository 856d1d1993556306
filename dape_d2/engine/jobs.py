"""What `train_net.py` does: train on `DATASETS.TRAIN` and score `DATASETS.TEST`."""

import logging
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.engine import hooks
from detectron2.modeling import build_model
from detectron2.utils import comm

from ..config import with_classes
from ..data.catalog import is_voc, load_dataset
from ..data.dataset import Dataset, concatenate
from ..data.formats.discovery import Purpose
from ..data.masks import check_masks
from ..evaluation import METRICS, coco_average_precision, voc07_average_precision
from ..evaluation.scoring import labelled, training_images_in
from ..utils.errors import DapeError
from ..utils.files import holds_other_json, set_aside, write_json
from ..weights import load_weights, read_weights
from .checkpoint import AtomicCheckpointer
from .inference import evaluate
from .trainer import MODEL_FOLDER, Trainer

Scores = dict[str, Any]

logger = logging.getLogger(__name__)


def train_and_score(cfg: CfgNode, resume: bool = False) -> Scores:
    if not cfg.DATASETS.TRAIN:
        raise DapeError("DATASETS.TRAIN names no data set.")
    dataset = concatenate([_load(cfg, name, "train") for name in cfg.DATASETS.TRAIN])
    # Read first, so that a mistake in them does not wait for the end of training.
    tests = {
        name: _for_classes(name, _load(cfg, name, "test"), dataset.classes)
        for name in cfg.DATASETS.TEST
    }
    trainer = Trainer(cfg, dataset, resume)
    scores: Scores = {}

    def score() -> Scores:
        first = not scores
        scores.update(_score(cfg, trainer.model, tests))
        _write(cfg, scores, keep_earlier=first)
        return scores

    if tests and cfg.TEST.EVAL_PERIOD:
        trainer.register_hooks([hooks.EvalHook(cfg.TEST.EVAL_PERIOD, score)])
    trainer.train()
    return scores or score()


def score_only(cfg: CfgNode, resume: bool = False) -> Scores:
    """Score `MODEL.WEIGHTS` or `MODEL.FOLDER`, or with `resume` the last checkpoint of a run."""
    tests = {name: _load(cfg, name, "test") for name in cfg.DATASETS.TEST}
    if not tests:
        raise DapeError("DATASETS.TEST names no data set.")
    last = AtomicCheckpointer(None, cfg.OUTPUT_DIR).get_checkpoint_file() if resume else ""
    if not (source := last or cfg.MODEL.WEIGHTS or cfg.MODEL.FOLDER):
        raise DapeError(
            "There are no weights to evaluate. Set MODEL.WEIGHTS to a checkpoint or a model "
            f"folder such as {Path(cfg.OUTPUT_DIR, MODEL_FOLDER)}."
        )
    classes = tuple(read_weights(Path(source)).classes or next(iter(tests.values())).classes)
    tests = {name: _for_classes(name, test, classes) for name, test in tests.items()}
    cfg = with_classes(cfg, classes)
    cfg.MODEL.WEIGHTS = source
    model = build_model(cfg)
    load_weights(model, Path(source))
    _write(cfg, scores := _score(cfg, model, tests), keep_earlier=True)
    return scores


def _load(cfg: CfgNode, name: str, purpose: Purpose) -> Dataset:
    dataset = load_dataset(name, cfg.DATASETS.IMAGES, purpose)
    if cfg.MODEL.MASK_ON:
        check_masks(dataset)
    return dataset


def _for_classes(name: str, test: Dataset, classes: tuple[str, ...]) -> Dataset:
    """The model keeps all its classes, and is scored on those that the test set has too."""
    missing, unknown = sorted({*classes} - {*test.classes}), sorted({*test.classes} - {*classes})
    if len(missing) == len(classes):
        raise DapeError(f"{name} has none of the model's classes {list(classes)}.")
    if missing and unknown:
        logger.warning("%s lacks %s and has %s, which the model lacks.", name, missing, unknown)
    return labelled(test).including(classes).select(classes)


def _score(cfg: CfgNode, model: Any, tests: dict[str, Dataset]) -> Scores:
    scores = {}
    for name, dataset in tests.items():
        # Only COCO's own sets keep its cap of 100 detections.
        coco = (
            coco_average_precision
            if name.startswith("coco") and name in DatasetCatalog
            else METRICS["coco"]
        )
        metric = voc07_average_precision if is_voc(name) else coco
        groups = MetadataCatalog.get(name).get("class_groups")
        scores[name] = evaluate(cfg, model, dataset, metric).evaluate(groups)
        if seen := len(training_images_in(dataset, model.training_images) or ()):
            logger.warning("Not a test score: the model learned from %d images of %s.", seen, name)
            scores[name]["training_images"] = seen
    return scores


def _write(cfg: CfgNode, scores: Scores, keep_earlier: bool) -> None:
    if scores and comm.is_main_process():
        file = Path(cfg.OUTPUT_DIR, "scores.json")
        if keep_earlier and holds_other_json(file, scores):
            logger.info("The earlier scores are now in %s", set_aside(file))
        write_json(file, scores)
