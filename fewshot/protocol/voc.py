"""The PASCAL VOC benchmarks, with the three class splits of Meta-YOLO and TFA."""

from dataclasses import replace

from dape_d2.data.dataset import Dataset, concatenate, data_root
from dape_d2.data.formats.voc import VOC_CLASSES, image_set_file, read_voc
from dape_d2.evaluation import voc07_average_precision

from .benchmark import Benchmark, Part, download_advice, hold_out

SPLITS = {
    1: hold_out(VOC_CLASSES, ("bird", "bus", "cow", "motorbike", "sofa")),
    2: hold_out(VOC_CLASSES, ("aeroplane", "bottle", "cow", "horse", "sofa")),
    3: hold_out(VOC_CLASSES, ("boat", "cat", "motorbike", "sheep", "sofa")),
}


def voc_part(image_set: str, *years: int) -> Part:
    folders = [data_root() / f"VOC{year}" for year in years]
    return Part(
        lambda: concatenate([read_voc(folder, image_set) for folder in folders]),
        annotations=tuple(image_set_file(folder, image_set) for folder in folders),
        images=tuple(folder / "JPEGImages" for folder in folders),
    )


def load_voc07() -> Benchmark:
    return Benchmark(
        name="voc07",
        root=data_root(),
        train_part=voc_part("trainval", 2007),
        test_part=voc_part("test", 2007),
        splits=SPLITS,
        metric=voc07_average_precision,
        family="voc",
        advice=download_advice("voc07"),
    )


def load_voc() -> Benchmark:
    return replace(
        load_voc07(),
        name="voc",
        train_part=voc_part("trainval", 2007, 2012),
        advice=f"{download_advice('voc')} The benchmark voc07 needs only VOC 2007.",
    )


def load_voc07_dev() -> Benchmark:
    """For choosing settings, with no test image and no novel class.

    Every fifth trainval image is held out, and every third base class stands in as novel.
    """
    whole = load_voc07()

    def part(held_out: bool) -> Part:
        def read() -> Dataset:
            records = enumerate(whole.train.records)
            return Dataset(VOC_CLASSES, [r for index, r in records if (index % 5 == 0) == held_out])

        return replace(whole.train_part, read=read)

    splits = {number: hold_out(split.base, split.base[::3]) for number, split in SPLITS.items()}
    return replace(
        whole,
        name="voc07-dev",
        train_part=part(held_out=False),
        test_part=part(held_out=True),
        splits=splits,
        family="",
    )
