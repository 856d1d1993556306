"""The work of each kind of stage. The last argument is always the stage's folder."""

import logging
from pathlib import Path

from detectron2.config import CfgNode
from detectron2.modeling import build_model

from dape_d2.config import with_classes
from dape_d2.data.coco import read_coco
from dape_d2.data.dataset import Dataset
from dape_d2.engine.inference import evaluate
from dape_d2.engine.trainer import MODEL_FOLDER
from dape_d2.files import hash_file, write_text
from dape_d2.visualize import draw_detections
from dape_d2.weights import read_manifest, weights_file

from ..methods import Method
from ..protocol.benchmark import Benchmark
from ..report.record import RECORD_FILE, Conditions, Result

SHOTS_FILE = "shots.json"
BASE_HASH_FILE = "base.sha256"
PICTURES_FOLDER = "pictures"
NUM_PICTURES = 8
PICTURE_MIN_SCORE = 0.3

logger = logging.getLogger(__name__)


def train_base(method: Method, cfg: CfgNode, base: Dataset, folder: Path) -> None:
    method.train_base(_writing_to(cfg, folder), base)
    _remove_checkpoints(folder)


def adapt(
    method: Method, cfg: CfgNode, base: Path, shots: Path, root: Path, seed: int, folder: Path
) -> None:
    cfg = _writing_to(cfg, folder)
    cfg.SEED = max(cfg.SEED, 0) + seed
    cfg.MODEL.FOLDER = ""
    method.adapt(cfg, base / MODEL_FOLDER, read_coco(shots / SHOTS_FILE, root))
    write_text(folder / BASE_HASH_FILE, hash_file(weights_file(base / MODEL_FOLDER)))
    _remove_checkpoints(folder)


def score(
    cfg: CfgNode,
    benchmark: Benchmark,
    conditions: Conditions,
    seed: int,
    adapted: Path,
    folder: Path,
) -> None:
    cfg = with_classes(cfg, read_manifest(adapted / MODEL_FOLDER)["classes"])
    cfg.MODEL.FOLDER = str(adapted / MODEL_FOLDER)
    evaluator = evaluate(cfg, build_model(cfg), benchmark.test, benchmark.metric)
    result = Result.of(
        conditions,
        seed=seed,
        base_checkpoint=(adapted / BASE_HASH_FILE).read_text(),
        precision=dict(zip(evaluator.dataset.classes, evaluator.average_precision())),
        novel=benchmark.split(conditions.split).novel,
    )
    result.write(folder / RECORD_FILE)
    images = range(min(NUM_PICTURES, len(benchmark.test.records)))
    draw_detections(
        evaluator.dataset,
        evaluator.detections(),
        images,
        folder / PICTURES_FOLDER,
        PICTURE_MIN_SCORE,
    )
    scores = (f"{name} {value:.1f}" for name, value in result.metrics.items() if value is not None)
    logger.info("Seed %d: %s", seed, "  ".join(scores))


def _writing_to(cfg: CfgNode, folder: Path) -> CfgNode:
    cfg = cfg.clone()
    cfg.OUTPUT_DIR = str(folder)
    return cfg


def _remove_checkpoints(folder: Path) -> None:
    """They served only to resume; the model folder holds the result."""
    for path in [folder / "last_checkpoint", *folder.glob("model_*.pth")]:
        path.unlink(missing_ok=True)
