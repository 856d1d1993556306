import pytest
from builders import write_coco, write_voc
from detectron2 import structures
from detectron2.data.datasets.builtin_meta import COCO_CATEGORIES
from PIL import Image

from dape_d2 import DapeError
from dape_d2.data.dataset import BoxMode, data_root
from fewshot.config import method_config
from fewshot.protocol.coco import NAMES
from fewshot.protocol.registry import load_benchmark

DOG = [("dog", 0, 1, 1, 30, 30)]


def write_2007(root):
    write_voc(root / "VOC2007", "trainval", {f"00{index}": DOG for index in range(10)})
    write_voc(root / "VOC2007", "test", {"100": DOG})


def test_voc_never_falls_back_to_2007_alone():
    write_2007(data_root())
    with pytest.raises(DapeError, match=r"(?s)VOC2012.*`dape data download voc`.*voc07"):
        load_benchmark("voc").require_everything()
    write_voc(data_root() / "VOC2012", "trainval", {"2008_1": DOG})
    assert [len(load_benchmark(name).train.records) for name in ("voc", "voc07")] == [11, 10]


@pytest.mark.parametrize(
    ("number", "novel"),
    [
        (1, "bird bus cow motorbike sofa"),
        (2, "aeroplane bottle cow horse sofa"),
        (3, "boat cat motorbike sheep sofa"),
    ],
)
def test_voc_splits(number, novel):
    write_2007(data_root())
    split, dev = (load_benchmark(name).split(number) for name in ("voc07", "voc07-dev"))
    assert split.novel == tuple(novel.split())
    assert len(split.base) == len(set(split.base) - set(split.novel)) == 15
    assert sorted(dev.base + dev.novel) == list(split.base)


def test_dev_benchmark_tests_on_held_out_training_images():
    write_2007(data_root())
    dev = load_benchmark("voc07-dev")
    train, test = (
        {record["image_id"] for record in part.records} for part in (dev.train, dev.test)
    )
    assert test == {"000", "005"}
    assert len(train - test) == len(train) == 8


def test_cocos_novel_classes_are_vocs():
    split = load_benchmark("coco17").split(1)
    voc_names = (
        "person,bicycle,car,motorcycle,airplane,bus,train,boat,bird,cat,dog,horse,sheep,cow,bottle,"
        "chair,couch,potted plant,dining table,tv"
    )
    assert split.novel == tuple(voc_names.split(","))
    assert (len(split.base), split.base[0], split.base[-1]) == (60, "truck", "toothbrush")


@pytest.mark.parametrize("merged", [False, True])
def test_coco14_finds_its_images_in_either_layout(merged):
    names = ["COCO_train2014_1.jpg", "COCO_val2014_2.jpg"]
    write_coco(data_root() / "cocosplit/datasplit/trainvalno5k.json", dict.fromkeys(names, ()), {})
    if merged:
        (data_root() / "coco/trainval2014").mkdir(parents=True)
    benchmark = load_benchmark("coco14")
    folders = [record["file_name"].split("/")[-2] for record in benchmark.train.records]
    assert folders == (["trainval2014"] * 2 if merged else ["train2014", "val2014"])
    with pytest.raises(DapeError, match=r"(?s)5k\.json.*download coco14"):
        benchmark.require_everything()


@pytest.fixture
def custom(tmp_path):
    """Loads a benchmark file with these changes. Its classes have the ids 0, 7 and 42."""
    names = {0: "no", 7: "a_b & 50%", 42: "1", 50: "unused"}
    write_coco(tmp_path / "data/train.json", {"a.jpg": [0, 7], "b.jpg": [42]}, names)
    write_coco(tmp_path / "data/test.json", {"c.jpg": [1]}, {1: "no", 2: "1"})

    def load(**changes):
        options = {"train": "data/train.json", "test": "data/test.json", "novel": "[no]"} | changes
        lines = (f"{key}: {value}\r\n" for key, value in options.items() if value is not None)
        (tmp_path / "mine.yaml").write_text("".join(lines), encoding="utf-8-sig")
        return load_benchmark(str(tmp_path / "mine.yaml"))

    return load


def test_a_yaml_file_makes_a_benchmark(custom, tmp_path):
    benchmark = custom(novel="[[no], [1, no]]", test_images="pictures")
    assert benchmark.name == "mine"
    assert benchmark.split(1).base == ("a_b & 50%", "1")
    assert benchmark.split(2).novel == ("1", "no")
    assert benchmark.train.records[0]["file_name"] == str(tmp_path / "data/a.jpg")
    (record,) = benchmark.test.select(["1", "no"]).records
    assert record["file_name"] == str(tmp_path / "pictures/c.jpg")
    assert record["annotations"][0]["category_id"] == 1


def test_a_yaml_file_never_passes_for_a_published_benchmark(custom, tmp_path):
    custom()
    assert load_benchmark(str((tmp_path / "mine.yaml").rename(tmp_path / "voc.yaml"))).name != "voc"


@pytest.mark.parametrize(("family", "steps"), [("voc", 18_000), ("coco", 110_000)])
def test_the_paper_preset_follows_the_benchmarks_schedule(family, steps):
    assert steps == method_config("tfa", "paper", family=family).SOLVER.MAX_ITER


def test_a_yaml_benchmark_of_voc_folders_finds_its_own_classes(custom, tmp_path):
    boxes = [(name, 0, 1, 1, 9, 9) for name in ("yak", "no")]
    write_voc(tmp_path / "a", "fit", {"left out": [("ant", 0, 1, 1, 9, 9)]})
    write_voc(tmp_path / "a", "fit", {"my image": boxes})
    write_voc(tmp_path / "b", "unused", {"x": boxes, "y": []})
    for name in "xy":  # or they would be copies of the training image
        Image.new("RGB", (64, 48)).save(tmp_path / f"b/JPEGImages/{name}.jpg")
    benchmark = custom(train="a/ImageSets/Main/fit.txt", test="b", metric="voc07")
    assert benchmark.train.classes == ("no", "yak")
    assert [a["category_id"] for a in benchmark.train.records[0]["annotations"]] == [1, 0]
    assert [record["image_id"] for record in benchmark.test.records] == ["x", "y"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"test": None}, "needs the keys"),
        ({"tset": "x"}, "needs the keys"),
        ({"train": "[a, b]"}, "single value"),
        ({"novel": "no"}, "list of class names"),
        ({"novel": "[unused]"}, "no training box is a 'unused'"),
        ({"novel": "[no, 1, a_b & 50%]"}, "none for base training"),
        ({"novel": "[no"}, "not valid YAML"),
        ({"metric": "best"}, "coco, voc07"),
        ({"test": "data/train.json", "test_images": "data/../data"}, "are trained on"),
        ({"novel": "[a_b & 50%]"}, "the test set has none of"),
    ],
)
def test_a_bad_benchmark_file_is_named_with_the_cause(custom, change, cause):
    with pytest.raises(DapeError, match=rf"(?s)mine\.yaml.*{cause}"):
        custom(**change)


def test_cocos_names_and_box_modes_are_detectron2s():
    assert {c["id"]: c["name"] for c in COCO_CATEGORIES if c["isthing"]} == NAMES
    assert all(mode == structures.BoxMode[mode.name] for mode in BoxMode)
