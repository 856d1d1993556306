"""TFA's and DeFRCN's data set names, such as `voc_2007_trainval_all1_10shot_seed3`."""

import re
from functools import cache

from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog, MetadataCatalog

from dape_d2.data.dataset import Dataset
from dape_d2.utils.errors import DapeError

from . import coco, voc
from .benchmark import Benchmark
from .published_shots import FOLDERS, PublishedShots
from .shots import Request, record_per_box
from .tfa_sampler import TfaSampler

NAME = re.compile(
    r"(?:voc_(?P<year>2007|2012)|coco|coco14)_(?P<part>trainval|test)_(?P<group>base|novel|all)"
    r"(?(year)(?P<split>[123]))(?:_(?P<shots>[1-9]\d*)shot(?:_seed(?P<seed>\d+))?)?"
)


def register_datasets(cfg: CfgNode) -> None:
    """Read and register those of the config's data sets that have such a name."""
    load_voc, load_coco = cache(voc.load_voc), cache(coco.load_coco14)
    for name in (*cfg.DATASETS.TRAIN, *cfg.DATASETS.TEST):
        if name not in DatasetCatalog and (match := NAME.fullmatch(name)):
            _register(match, load_voc() if match["year"] else load_coco(), cfg)


def _register(match: re.Match[str], benchmark: Benchmark, cfg: CfgNode) -> None:
    number = int(match["split"] or 1)
    split = benchmark.split(number)
    # As in TFA, VOC's novel classes come last, and COCO's keep their places.
    everything = split.base + split.novel if match["year"] else tuple(coco.NAMES.values())
    classes = {"base": split.base, "novel": split.novel, "all": everything}[match["group"]]
    if match["shots"]:
        if match["part"] == "test":
            raise DapeError(f"{match[0]}: shots come from trainval, never from the test set.")
        request = Request(number, classes, int(match["shots"]), int(match["seed"] or 0))
        dataset = _shots(match[0], benchmark, request).select(classes)
        dataset = record_per_box(dataset) if cfg.ADAPT.RECORD_PER_BOX else dataset
    elif match["year"]:
        dataset = benchmark.read(voc.voc_part(match["part"], int(match["year"]))).select(classes)
    else:
        dataset = (benchmark.test if match["part"] == "test" else benchmark.train).select(classes)
    DatasetCatalog.register(match[0], lambda: dataset.records)
    MetadataCatalog.get(match[0]).set(
        thing_classes=list(classes),
        evaluator_type="pascal_voc" if match["year"] else "coco",
        class_groups={"n": split.novel, "b": split.base},
    )


def _shots(name: str, benchmark: Benchmark, request: Request) -> Dataset:
    """From the published files, if they lie where TFA keeps them; otherwise drawn again."""
    folder = benchmark.root / FOLDERS[benchmark.family][0]
    if (folder / f"seed{request.seed}").is_dir() or (request.seed == 0 and any(folder.glob("*.*"))):
        return PublishedShots(benchmark, folder).choose(request)
    if request.seed == 0:
        raise DapeError(
            f"{name} is TFA's seed 0, which cannot be regenerated. Put its files in {folder}, or "
            "end the name with _seed1."
        )
    return TfaSampler(benchmark).choose(request)
