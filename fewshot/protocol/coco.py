"""The COCO benchmarks of TFA (2014) and Meta-DETR (2017). VOC's twenty classes are novel."""

from collections.abc import Callable
from pathlib import Path

from detectron2.data.datasets.builtin_meta import COCO_CATEGORIES

from dape_d2.data.coco import read_coco
from dape_d2.data.dataset import Dataset, data_root
from dape_d2.evaluation import coco_average_precision

from .benchmark import Benchmark, Part, download_advice, hold_out

NOVEL_IDS = (*range(1, 8), 9, *range(16, 22), 44, 62, 63, 64, 67, 72)
NAMES = {category["id"]: category["name"] for category in COCO_CATEGORIES if category["isthing"]}
SPLITS = {1: hold_out(tuple(NAMES.values()), tuple(NAMES[id_] for id_ in NOVEL_IDS))}


def _part(file: Path, locate: Callable[[str], Path], *folders: Path) -> Part:
    def read() -> Dataset:
        dataset = read_coco(file, Path(), masks=False)
        for record in dataset.records:
            record["file_name"] = str(locate(record["file_name"]))
        return dataset

    return Part(read, (file,), folders)


def _benchmark(name: str, train: Part, test: Part, images: Path | None = None) -> Benchmark:
    return Benchmark(
        name=name,
        root=data_root(),
        train_part=train,
        test_part=test,
        splits=SPLITS,
        metric=coco_average_precision,
        family="coco",
        image_folder=images,
        advice=download_advice(name),
    )


def load_coco17() -> Benchmark:
    coco = data_root() / "coco"
    train, test = (
        _part(coco / f"annotations/instances_{name}.json", (coco / name).joinpath, coco / name)
        for name in ("train2017", "val2017")
    )
    return _benchmark("coco17", train, test, coco / "train2017")


def load_coco14() -> Benchmark:
    """Training images lie in TFA's merged `trainval2014`, or else in their own two folders."""
    coco, lists = data_root() / "coco", data_root() / "cocosplit/datasplit"
    merged, val = coco / "trainval2014", coco / "val2014"
    folders = (merged,) if merged.is_dir() else (coco / "train2014", val)

    def locate(name: str) -> Path:
        return folders[-1 if "val2014" in name else 0] / name

    train = _part(lists / "trainvalno5k.json", locate, *folders)
    return _benchmark("coco14", train, _part(lists / "5k.json", val.joinpath, val))
