"""The work of each kind of stage.

The last argument is always the stage's folder. A method goes by its source, for other processes.
"""

import logging
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from detectron2.config import CfgNode
from detectron2.modeling import build_model

from dape_d2.config import with_classes
from dape_d2.data.dataset import Dataset
from dape_d2.data.formats.coco import read_coco
from dape_d2.engine.inference import evaluate
from dape_d2.engine.trainer import MODEL_FOLDER
from dape_d2.evaluation import Detections, Metric
from dape_d2.predict.pictures import draw_detections
from dape_d2.utils.files import atomic_path, hash_file_once, write_json
from dape_d2.weights import read_manifest
from dape_d2.weights.folder import CONFIG, IMAGES, MANIFEST, WEIGHTS

from ..methods import load_method
from ..methods.method import adapted_architecture
from ..protocol.shots import record_per_box
from ..report.record import RECORD_FILE, Conditions, Result

MODEL_FILE = Path(MODEL_FOLDER, WEIGHTS)
SHOTS_FILE = Path("shots.json")
CHECKPOINTS = ("last_checkpoint", "model_*.pth")
PICTURES_FOLDER = "pictures"
NUM_PICTURES = 8

logger = logging.getLogger(__name__)


class Scoring(NamedTuple):
    cfg: CfgNode
    test: Dataset
    metric: Metric
    novel: Sequence[str]


def train_base(
    method: str, cfg: CfgNode, train: Dataset, classes: Sequence[str], folder: Path
) -> None:
    """Images with novel objects stay in; only those boxes go."""
    load_method(method).train_base(_writing_to(cfg, folder), train.select(classes))


def copy_base(model: Path, folder: Path) -> None:
    # Contents alone: an installed package may be read-only.
    for name in [name for name in (WEIGHTS, CONFIG, IMAGES, MANIFEST) if (model / name).exists()]:
        with atomic_path(folder / MODEL_FOLDER / name) as temporary:
            shutil.copyfile(model / name, temporary)


def store_shots(content: dict[str, Any], folder: Path) -> None:
    write_json(folder / SHOTS_FILE, content)


def adapt(
    method: str,
    cfg: CfgNode,
    base: Path,
    shots: Path,
    root: Path,
    class_ids: Mapping[str, int | str],
    seed: int,
    folder: Path,
) -> None:
    cfg = _writing_to(cfg, folder)
    cfg.SEED = max(cfg.SEED, 0) + seed
    cfg.MODEL.FOLDER = ""
    dataset = read_coco(shots / SHOTS_FILE, root)
    # A shot file numbers its classes afresh.
    dataset = Dataset(dataset.classes, dataset.records)
    cfg = with_classes(cfg, dataset.classes)
    cfg.MODEL.CLASS_IDS = [class_ids[name] for name in dataset.classes] if class_ids else []
    dataset = record_per_box(dataset) if cfg.ADAPT.RECORD_PER_BOX else dataset
    load_method(method).adapt(cfg, base / MODEL_FOLDER, dataset)


def score(
    scoring: Scoring,
    conditions: Conditions,
    seed: int,
    base: Path,
    shots_hash: str,
    adapted: Path,
    folder: Path,
) -> None:
    cfg, test, model_folder = scoring.cfg, scoring.test, adapted / MODEL_FOLDER
    cfg = with_classes(adapted_architecture(cfg), read_manifest(model_folder)["classes"])
    cfg.MODEL.FOLDER = str(model_folder)
    evaluator = evaluate(cfg, build_model(cfg), test, scoring.metric)
    scoring = scoring._replace(test=evaluator.dataset)
    record(scoring, evaluator.detections(), conditions, seed, base, shots_hash, folder)


def record(
    scoring: Scoring,
    detections: Detections,
    conditions: Conditions,
    seed: int,
    base: Path,
    shots_hash: str,
    folder: Path,
    shared_classes: Sequence[str] = (),
) -> None:
    """Write the scores of detections on the test set, and a few pictures."""
    cfg, test, metric, novel = scoring
    result = Result.of(
        conditions,
        seed=seed,
        base_checkpoint=hash_file_once(base / MODEL_FILE),
        shots_hash=shots_hash,
        precision=dict(zip(test.classes, metric(test, detections))),
        novel=novel,
        shared_classes=shared_classes,
    )
    result.write(folder / RECORD_FILE)
    images = range(min(NUM_PICTURES, len(test.records)))
    draw_detections(test, detections, images, folder / PICTURES_FOLDER, cfg.TEST.SCORE_THRESH)
    scores = (f"{name} {value:.1f}" for name, value in result.metrics.items() if value is not None)
    where = f"{conditions.dataset}, seed" if conditions.dataset else "Seed"
    logger.info("%s %d: %s", where, seed, "  ".join(scores))


def _writing_to(cfg: CfgNode, folder: Path) -> CfgNode:
    cfg = cfg.clone()
    cfg.OUTPUT_DIR = str(folder)
    return cfg
