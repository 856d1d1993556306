"""The work of each kind of stage. The last argument is always the stage's folder."""

import logging
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from detectron2.modeling import build_model

from dape_d2.config import with_classes
from dape_d2.data.coco import read_coco
from dape_d2.data.dataset import Dataset
from dape_d2.engine.inference import evaluate
from dape_d2.engine.trainer import MODEL_FOLDER
from dape_d2.files import write_json
from dape_d2.visualize import draw_detections
from dape_d2.weights import read_manifest
from dape_d2.weights.folder import WEIGHTS

from ..methods import Method
from ..methods.method import adapted_architecture
from ..protocol.benchmark import Benchmark
from ..report.record import Conditions, Result
from .stage import Stage

MODEL_FILE = Path(MODEL_FOLDER, WEIGHTS)
SHOTS_FILE = Path("shots.json")
RECORD_FILE = Path("result.json")
CHECKPOINTS = ("last_checkpoint", "model_*.pth")
PICTURES_FOLDER = "pictures"
NUM_PICTURES = 8
PICTURE_MIN_SCORE = 0.3

logger = logging.getLogger(__name__)


def train_base(method: Method, cfg: CfgNode, base: Dataset, folder: Path) -> None:
    method.train_base(_writing_to(cfg, folder), base)


def store_shots(content: dict[str, Any], folder: Path) -> None:
    write_json(folder / SHOTS_FILE, content)


def adapt(
    method: Method, cfg: CfgNode, base: Stage, shots: Stage, root: Path, seed: int, folder: Path
) -> None:
    cfg = _writing_to(cfg, folder)
    cfg.SEED = max(cfg.SEED, 0) + seed
    cfg.MODEL.FOLDER = ""
    method.adapt(cfg, base.folder / MODEL_FOLDER, read_coco(shots.folder / SHOTS_FILE, root))


def score(
    cfg: CfgNode,
    benchmark: Benchmark,
    conditions: Conditions,
    seed: int,
    base: Stage,
    adapted: Stage,
    folder: Path,
) -> None:
    model_folder = adapted.folder / MODEL_FOLDER
    cfg = with_classes(adapted_architecture(cfg), read_manifest(model_folder)["classes"])
    cfg.MODEL.FOLDER = str(model_folder)
    evaluator = evaluate(cfg, build_model(cfg), benchmark.test, benchmark.metric)
    result = Result.of(
        conditions,
        seed=seed,
        base_checkpoint=str(base.digest),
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
