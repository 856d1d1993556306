"""The PASCAL VOC benchmarks, with the three class splits of Meta-YOLO and TFA."""

from collections.abc import Sequence
from dataclasses import replace

from dape_d2.data.dataset import Dataset, concatenate, data_root
from dape_d2.data.voc import VOC_CLASSES, image_set_file, read_voc
from dape_d2.errors import DapeError
from dape_d2.evaluation import voc07_average_precision

from .benchmark import Benchmark, hold_out

SPLITS = {
    1: hold_out(VOC_CLASSES, ("bird", "bus", "cow", "motorbike", "sofa")),
    2: hold_out(VOC_CLASSES, ("aeroplane", "bottle", "cow", "horse", "sofa")),
    3: hold_out(VOC_CLASSES, ("boat", "cat", "motorbike", "sheep", "sofa")),
}
TRAINVAL_2007, TRAINVAL_2012, TEST_2007 = (
    ("VOC2007", "trainval"),
    ("VOC2012", "trainval"),
    ("VOC2007", "test"),
)


def _read_parts(name: str, parts: Sequence[tuple[str, str]], advice: str) -> list[Dataset]:
    root = data_root()
    needed = dict.fromkeys(
        path
        for year, image_set in parts
        for path in (image_set_file(root / year, image_set), root / year / "JPEGImages")
    )
    if missing := [f"  {path}\n" for path in needed if not path.exists()]:
        raise DapeError(
            f"The benchmark {name} needs data that is missing:\n{''.join(missing)}{advice} "
            "If the data lies elsewhere, set $DETECTRON2_DATASETS."
        )
    return [read_voc(root / year, image_set) for year, image_set in parts]


def _benchmark(name: str, train: Dataset, test: Dataset) -> Benchmark:
    return Benchmark(
        name=name,
        root=data_root(),
        train=train,
        test=test,
        splits=SPLITS,
        metric=voc07_average_precision,
    )


def load_voc() -> Benchmark:
    advice = "Run `dape data download voc`, or use the benchmark voc07, which needs only VOC 2007."
    *train, test = _read_parts("voc", [TRAINVAL_2007, TRAINVAL_2012, TEST_2007], advice)
    return _benchmark("voc", concatenate(train), test)


def load_voc07() -> Benchmark:
    advice = "Run `dape data download voc07`."
    return _benchmark("voc07", *_read_parts("voc07", [TRAINVAL_2007, TEST_2007], advice))


def load_voc07_dev() -> Benchmark:
    """For choosing settings, with no test image and no novel class.

    Every fifth trainval image is held out, and every third base class stands in as novel.
    """
    (data,) = _read_parts("voc07-dev", [TRAINVAL_2007], "Run `dape data download voc07`.")
    train = Dataset(data.classes, [r for index, r in enumerate(data.records) if index % 5])
    splits = {number: hold_out(split.base, split.base[::3]) for number, split in SPLITS.items()}
    benchmark = _benchmark("voc07-dev", train, Dataset(data.classes, data.records[::5]))
    return replace(benchmark, splits=splits)
