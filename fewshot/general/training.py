"""From a list of data sets to a general model, in two stages that each resume."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.modeling import build_model
from filelock import FileLock

from dape_d2.config import with_classes
from dape_d2.config.checks import require_positive
from dape_d2.data.dataset import Dataset
from dape_d2.data.formats import read_data
from dape_d2.data.loader import annotated
from dape_d2.engine.trainer import MODEL_FOLDER
from dape_d2.utils.errors import DapeError
from dape_d2.utils.files import hash_file, hash_values, write_text
from dape_d2.utils.progress import track
from dape_d2.weights import load_weights, save_model, weights_file

from ..config import load_config
from ..heads import GENERAL_HEAD
from ..methods.class_maps import METHOD
from ..methods.method import PRINT_PERIOD
from .edges import EdgeTrainer, as_objects
from .scenes import Materials, generate
from .tasks import SLOTS, Task, TaskTrainer, draw_task, share_out

CONFIGS = ("adapt/general-edges.yaml", "adapt/general-tasks.yaml", "adapt/general.yaml")
IMAGES_PER_WORLD = 4


def pretrain(data: Sequence[str | Path], out: Path, overrides: Sequence[str] = ()) -> Path:
    """Train on the data's training parts and on generated scenes, and return the model's folder.

    It starts from `MODEL.WEIGHTS`, or else the packaged general model, and keeps that one's feature
    space. Each data set's classes stay apart, and the model knows those of the first.
    """
    edges, cfg, general = (load_config(name, overrides, METHOD.presets) for name in CONFIGS)
    cfg.MODEL.WEIGHTS = cfg.MODEL.WEIGHTS or str(GENERAL_HEAD)
    require_positive(cfg, *(f"PRETRAIN.{key}" for key in cfg.PRETRAIN))
    datasets = [*map(_read, data)]
    out.mkdir(parents=True, exist_ok=True)
    with FileLock(out / "lock"):
        _claim(out, cfg, datasets)
        return _run_stages(edges, cfg, general, datasets, out)


def _read(path: str | Path) -> Dataset:
    dataset = read_data(path, purpose="train")
    records = [
        record | {"annotations": [box for box in record["annotations"] if not box.get("iscrowd")]}
        for record in annotated(dataset.records)
    ]
    if not records:
        raise DapeError(f"{path} has no usable box. `dape data check` tells why.")
    return replace(dataset, records=records)


def _claim(out: Path, cfg: CfgNode, datasets: Sequence[Dataset]) -> None:
    """Refuse a folder that holds anything but this same run."""
    weights, file = hash_file(weights_file(Path(cfg.MODEL.WEIGHTS))), out / "inputs.txt"
    key = hash_values(cfg, weights, [dataset.fingerprint for dataset in datasets])
    used = any(path.name != "lock" for path in out.iterdir())
    if used and not (file.exists() and file.read_text() == key):
        raise DapeError(f"{out} holds other files, or a run of other data or settings.")
    write_text(file, key)


def _run_stages(
    edges: CfgNode, cfg: CfgNode, general: CfgNode, datasets: Sequence[Dataset], out: Path
) -> Path:
    options, seed, materials = cfg.PRETRAIN, max(cfg.SEED, 0), Materials.of(datasets)
    (scenes := out / "scenes").mkdir(exist_ok=True)
    worlds = [
        generate((seed, index), materials, IMAGES_PER_WORLD, scenes)
        for index in track(range(max(options.WORLDS, options.EDGE_WORLDS)), "Generated worlds")
    ]

    edges.MODEL.WEIGHTS, edges.SOLVER.MAX_ITER = cfg.MODEL.WEIGHTS, options.EDGE_STEPS
    edges.OUTPUT_DIR = str(out / "edges")
    # Generated boxes are exact, so they count twice.
    objects = as_objects([*datasets, *worlds[: options.EDGE_WORLDS] * 2])
    EdgeTrainer(edges, objects, resume=True, print_period=PRINT_PERIOD).train()

    cfg.MODEL.WEIGHTS, cfg.OUTPUT_DIR = str(out / "edges" / MODEL_FOLDER), str(out / "tasks")
    chosen = share_out(datasets, options.IMAGES)
    tasks = _tasks(chosen, worlds[: options.WORLDS], options.REAL_TASKS, seed)
    (trainer := TaskTrainer(cfg, tasks, resume=True, print_period=PRINT_PERIOD)).train()

    general = with_classes(general, datasets[0].classes)
    model = build_model(general).eval()
    load_weights(model, out / "tasks" / MODEL_FOLDER, for_training=True)
    model.bank.clear()
    with torch.no_grad():
        model.take_supports(trainer.mapper, chosen[0])
    model.trained_on -= {*SLOTS, *objects.classes}
    model.trained_on |= {name for dataset in datasets for name in dataset.classes}
    (folder := out / MODEL_FOLDER).mkdir(exist_ok=True)
    save_model(model, general, folder)
    return folder


def _tasks(real: Sequence[Dataset], worlds: Sequence[Dataset], count: int, seed: int) -> list[Task]:
    """Each world, and `count` tasks of real images. Half of those keep the base model's space."""
    rng, sizes = np.random.default_rng(seed), np.array([len(data.records) for data in real])
    sources = rng.choice(len(real), count, p=sizes / sizes.sum())
    tasks = [Task(draw_task(real[index], rng), rng.random() < 0.5) for index in sources]
    return tasks + [Task(world, True) for world in worlds if annotated(world.records)]
