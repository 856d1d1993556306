import pytest
from builders import BRIEF_ADAPT, SMALL_MAPS, config

from dape_d2.engine.trainer import Trainer

TRAINING = [*BRIEF_ADAPT, "INPUT.MAX_SIZE_TRAIN", "128", "INPUT.MAX_SIZE_TEST", "128"]
PARTS = [
    *("CLASS_MAPS.GEOMETRY", "True", "CLASS_MAPS.REFINER", "True"),
    *("CLASS_MAPS.TRAINING_CROPS", "4", "CLASS_MAPS.REFINED_BOXES", "8"),
]


@pytest.fixture(scope="session")
def options(shapes, tmp_path_factory):
    """Overrides that put a small, briefly trained head in the place of the packaged one."""
    folder = tmp_path_factory.mktemp("head")
    cfg = config(
        *SMALL_MAPS, *TRAINING, *PARTS, "OUTPUT_DIR", folder, name="fewshot/class-maps_lite.yaml"
    )
    cfg.SOLVER.MAX_ITER = 3
    cfg.DATALOADER.FEATURE_CACHE_GB = cfg.DATALOADER.NUM_WORKERS = 0
    Trainer(cfg, shapes.select(shapes.classes[:3])).train()
    return [*SMALL_MAPS, *TRAINING, *PARTS, "MODEL.WEIGHTS", str(folder / "model")]
