"""The COCO benchmarks of TFA (2014) and Meta-DETR (2017). VOC's twenty classes are novel."""

from collections.abc import Callable
from pathlib import Path

from dape_d2.data.dataset import Dataset, data_root
from dape_d2.data.formats.coco import read_coco
from dape_d2.evaluation import coco_average_precision

from .benchmark import Benchmark, Part, download_advice, hold_out

NOVEL_IDS = (*range(1, 8), 9, *range(16, 22), 44, 62, 63, 64, 67, 72)
NAMES = {
    1: "person", 2: "bicycle", 3: "car", 4: "motorcycle", 5: "airplane", 6: "bus", 7: "train",
    8: "truck", 9: "boat", 10: "traffic light", 11: "fire hydrant", 13: "stop sign",
    14: "parking meter", 15: "bench", 16: "bird", 17: "cat", 18: "dog", 19: "horse", 20: "sheep",
    21: "cow", 22: "elephant", 23: "bear", 24: "zebra", 25: "giraffe", 27: "backpack",
    28: "umbrella", 31: "handbag", 32: "tie", 33: "suitcase", 34: "frisbee", 35: "skis",
    36: "snowboard", 37: "sports ball", 38: "kite", 39: "baseball bat", 40: "baseball glove",
    41: "skateboard", 42: "surfboard", 43: "tennis racket", 44: "bottle", 46: "wine glass",
    47: "cup", 48: "fork", 49: "knife", 50: "spoon", 51: "bowl", 52: "banana", 53: "apple",
    54: "sandwich", 55: "orange", 56: "broccoli", 57: "carrot", 58: "hot dog", 59: "pizza",
    60: "donut", 61: "cake", 62: "chair", 63: "couch", 64: "potted plant", 65: "bed",
    67: "dining table", 70: "toilet", 72: "tv", 73: "laptop", 74: "mouse", 75: "remote",
    76: "keyboard", 77: "cell phone", 78: "microwave", 79: "oven", 80: "toaster", 81: "sink",
    82: "refrigerator", 84: "book", 85: "clock", 86: "vase", 87: "scissors", 88: "teddy bear",
    89: "hair drier", 90: "toothbrush",
}  # fmt: skip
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
