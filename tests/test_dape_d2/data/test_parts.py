"""Data that shows parts is divided by them, or refused with the cause."""

from pathlib import Path

import pytest
from exports import IMAGE, NUT, coco, cvat, tensorflow_csv, voc, write, yolo

from dape_d2 import DapeError
from dape_d2.data.check import check_data
from dape_d2.data.formats import read_data
from fewshot.protocol.registry import load_benchmark

NAMES = "names: [bolt, nut]\n"


def stems(path, **which):
    return "".join(Path(record["file_name"]).stem for record in read_data(path, **which).records)


def as_voc(labels, images, names):
    files = {f"{labels}/{name}.xml": voc() for name in names}
    return files | {f"{images}/{name}.jpg": IMAGE for name in names}


def as_yolo(part, names, labelled=True):
    files = {f"{part}/labels/{name}.txt": yolo() for name in names if labelled}
    return files | {f"{part}/images/{name}.jpg": IMAGE for name in names}


def listed(**lists):
    return VOC | {f"ImageSets/Main/{name}.txt": text for name, text in lists.items()}


def nuts(*names):
    return {name: [NUT] for name in names}


VOC = as_voc("Annotations", "JPEGImages", "abc")
PHOTOS = {f"images/{name}.jpg": IMAGE for name in "abc"}
ALL = coco(nuts("a.jpg", "b.jpg", "c.jpg"))
SPLITS = ("train", "train", "test")
# Each trains on a and b, and tests on c.
DIVIDED = {
    "capital lists": listed(Train="a\nb", Test="c"),
    "class lists": listed(nut_train="a  1\nb -1", nut_val="c 1", bolt_train="a -1\nb -1"),
    "class lists with suffixes": listed(nut_train="a.jpg 1\nb.jpg 1", nut_val="c.jpg 1"),
    "a class called train": listed(train="a\nb", test="c", train_test="c 1", train_train="a 1"),
    "only a test list": listed(test="c"),
    "trainval and val": listed(trainval="a\nb\nc", val="c"),
    "test images in the training list": listed(train="a\nb\nc", test="c"),
    "a variant of a list": listed(train="a\nb", test="c", test_easy="a"),
    "another task's lists": listed(train="a\nb", test="c") | {"ImageSets/Layout/test.txt": "a"},
    "json lists": VOC | {"split.json": {"train": ["a.jpg", "b.jpg"], "test": ["c.jpg"]}},
    "only a json test list": VOC | {"split.json": {"test": ["c.jpg"]}},
    "csv lists": VOC | {"train.csv": "filename\na.jpg\nb.jpg", "test.csv": "filename\nc.jpg"},
    "yaml lists": VOC | {"split.yaml": "train:\n- a\n- b\ntest: [c]"},
    "a part after each name": VOC | {"split.txt": "a train\nb train\nc test"},
    "a table of facts": VOC
    | {"meta.csv": "site,file,use\n1,a.jpg,train\n1,b.jpg,train\n2,c.jpg,test"},
    "a json of parts": VOC | {"x.json": {"a": "train", "b": "train", "c": "test"}},
    "lists of label files": VOC | {"train.txt": "a.xml\nb.xml", "test.txt": "Annotations/c.xml"},
    "a key of coco's images": PHOTOS
    | {"x.json": ALL | {"images": [i | {"split": s} for i, s in zip(ALL["images"], SPLITS)]}},
    "test within the yaml's train": as_yolo("x", "ab")
    | as_yolo("x/test", "c")
    | {"data.yaml": NAMES + "train: x"},
    "predictions of a run": as_yolo("train", "ab")
    | as_yolo("val", "c")
    | {"runs/detect/test/labels/a.txt": yolo(), "runs/detect/test/a.jpg": IMAGE, "x.yaml": NAMES},
    "only image folders": as_voc("xml", "images/train", "ab") | as_voc("xml", "images/test", "c"),
    "only label folders": as_voc("xml/train", "images", "ab") | as_voc("xml/test", "images", "c"),
    "only a test folder": as_voc(".", ".", "ab") | as_voc("Hold-out", "Hold-out", "c"),
    "val within train": as_voc("train", "train", "ab") | as_voc("train/val", "train/val", "c"),
    "csv over xml": VOC
    | {"train.csv": tensorflow_csv(nuts("a.jpg", "b.jpg"))}
    | {"test.csv": tensorflow_csv(nuts("c.jpg"))},
    "two formats": as_voc("train", "train", "ab")
    | {"test/x.json": coco(nuts("c.jpg")), "test/c.jpg": IMAGE},
    "a test file and a whole one": PHOTOS | {"all.json": ALL, "test.json": coco(nuts("c.jpg"))},
    "shot files beside the parts": PHOTOS
    | {"train.json": coco(nuts("a.jpg", "b.jpg")), "test.json": coco(nuts("c.jpg"))}
    | {"1_shot.json": coco(nuts("a.jpg")), "2_shot.json": coco(nuts("a.jpg", "b.jpg"))},
    "cvat subsets": PHOTOS
    | {
        "annotations.xml": cvat(
            nuts("a.jpg", "b.jpg", "c.jpg"), {"a.jpg": "Train", "b.jpg": "Train", "c.jpg": "Test"}
        )
    },
    "a split column": PHOTOS
    | {
        "x.csv": "image,label,x1,y1,x2,y2,split\n"
        "a.jpg,nut,1,1,9,9,train\nb.jpg,nut,1,1,9,9,train\nc.jpg,nut,1,1,9,9,TEST"
    },
    "an unlabelled test": as_yolo("train", "ab")
    | as_yolo("val", "c")
    | as_yolo("test", "d", labelled=False)
    | {"data.yaml": NAMES + "train: train/images\nval: val/images\ntest: test/images"},
}


@pytest.mark.parametrize("layout", DIVIDED)
def test_ordinary_ways_of_marking_parts_are_followed(tmp_path, layout):
    folder = write(tmp_path / "data", DIVIDED[layout])
    assert (stems(folder, purpose="train"), stems(folder, purpose="test")) == ("ab", "c")
    with pytest.raises(DapeError, match="Choose one with --part"):
        read_data(folder)


def test_the_folder_of_annotations_keeps_the_parts_of_the_lists_beside_it(tmp_path):
    write(tmp_path, DIVIDED["capital lists"])
    assert stems(tmp_path / "Annotations", purpose="train") == "ab"


@pytest.mark.parametrize("layout", ["class lists", "class lists with suffixes"])
def test_a_named_list_is_read_alone(tmp_path, layout):
    files = DIVIDED[layout] | {"Annotations/c.xml": "<annotation>broken"}
    file = write(tmp_path, files) / "ImageSets/Main/nut_train.txt"
    assert stems(file, purpose="test") == "ab"
    assert check_data(file)["problems"] == []


@pytest.mark.parametrize("named", ["", "data.yaml"])
def test_a_test_folder_that_the_yaml_omits_is_the_test_part(tmp_path, named):
    files = as_yolo("train", "a") | as_yolo("valid", "b") | as_yolo("test", "c")
    files["data.yaml"] = NAMES + "train: ../train/images\nval: ../valid/images"
    path = write(tmp_path / "data", files) / named
    assert stems(path, purpose="test") == "c"
    assert check_data(path)["parts"] == {"train": 1, "val": 1, "test": 1}


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (listed(train="a\nb", val="c"), "has the parts train, val"),
        (listed(train="a\nb\nc"), "has only the part train"),
        (VOC, "is not divided"),
        (DIVIDED["an unlabelled test"], "no labels for test"),
    ],
)
def test_a_part_that_is_not_there_is_refused(tmp_path, files, cause):
    folder = write(tmp_path / "data", files)
    for read in (read_data, check_data)[: 1 if "labels" in cause else 2]:
        with pytest.raises(DapeError, match=f"has no test part: it .*{cause}"):
            read(folder, None, "test")


def test_a_stand_in_for_the_test_part_is_announced(tmp_path, caplog):
    assert stems(write(tmp_path, listed(train="a\nb", val="c")), purpose="test") == "c"
    assert "no labelled test part: reading its val part" in caplog.text


def test_a_part_may_be_named_by_its_own_file_or_folder(tmp_path):
    write(tmp_path, DIVIDED["two formats"] | DIVIDED["a test file and a whole one"])
    assert (
        stems(tmp_path / "test", part="test") == stems(tmp_path / "test.json", part="test") == "c"
    )


def test_an_empty_val_is_reported_and_training_images_are_not_scored_in_its_place(tmp_path):
    files = as_yolo("train", "a") | {"data.yaml": NAMES + "train: train/images\nval: val/images"}
    (write(tmp_path, files) / "val/images").mkdir(parents=True)
    report = check_data(tmp_path)
    assert (report["parts"], report["instances"]) == ({"train": 1}, 1)
    assert [problem["kind"] for problem in report["problems"]] == ["unused_class", "missing_part"]
    assert stems(tmp_path, purpose="train") == "a"
    with pytest.raises(DapeError, match="no labels for val"):
        read_data(tmp_path, purpose="test")


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (as_voc("train", "train", "a") | as_voc("x", "x", "b"), r"b\.xml is in no part"),
        (VOC | {"test.txt": "elsewhere.jpg"}, r"test\.txt names none"),
        (VOC | {"train/a.jpg": IMAGE, "test/c.jpg": IMAGE}, "named like a labelled image"),
        (VOC | {"split.json": {"train": [1, 2], "test": [3]}}, r"split\.json names none"),
        (VOC | {"train.record": "", "test.record": ""}, "TFRecord"),
        (listed(train1="a\nb", val1="c", train2="a\nc", val2="b"), "divide them differently"),
        (
            as_voc("x", "x", "a") | as_voc("y", "y", "a") | {"train.txt": "a", "test.txt": "a"},
            "could be",
        ),
    ],
)
def test_unclear_parts_are_refused_with_the_cause(tmp_path, files, cause):
    folder = write(tmp_path / "data", files)
    with pytest.raises(DapeError, match=f"unclear which images are for testing.*{cause}"):
        read_data(folder, purpose="train")
    assert check_data(folder)["problems"][0]["kind"] == "unclear_parts"


@pytest.mark.parametrize("home", ["ImageSets/Main", "."])
def test_lists_of_unknown_names_must_be_chosen_from(tmp_path, home):
    folder = write(tmp_path, VOC | {f"{home}/north.txt": "a\nb", f"{home}/south.txt": "c"})
    with pytest.raises(DapeError, match="has the parts north, south"):
        read_data(folder, purpose="train")
    assert stems(folder, part="south") == "c"


def test_a_log_of_losses_divides_nothing(tmp_path):
    files = as_voc("x", "x", "12") | {"log.csv": "1,train,.9\n1,val,.8\n2,train,.5\n2,val,.6"}
    assert check_data(write(tmp_path, files))["parts"] == {"all": 2}


def test_cvats_default_list_divides_nothing(tmp_path):
    folder = write(tmp_path, listed(default="a\nb\nc", nut_default="a 1\nb 1\nc 1"))
    assert stems(folder, purpose="train") == stems(folder, purpose="test") == "abc"


def test_images_in_no_list_are_left_out_and_named(tmp_path, caplog):
    assert stems(write(tmp_path, listed(train="a", test="c")), purpose="train") == "a"
    assert "b.jpg is in no part" in caplog.text


def test_an_image_of_another_part_never_stands_in_for_a_missing_one(tmp_path):
    files = as_voc("xml/train", "images/train", "a") | {"xml/test/a.xml": voc()}
    assert [p["kind"] for p in check_data(write(tmp_path, files))["problems"]] == ["missing_image"]


def test_classes_that_go_by_name_are_numbered_alike_in_all_parts(tmp_path):
    files = listed(train="a\nb", test="c") | {"Annotations/a.xml": voc([("bolt", 1, 1, 9, 9)])}
    assert read_data(write(tmp_path, files), part="test").classes == ("bolt", "nut")


def test_scoring_does_not_parse_cocos_training_file(tmp_path):
    files = PHOTOS | {"train.json": ALL | {"images": 7}, "val.json": coco(nuts("c.jpg"))}
    assert stems(write(tmp_path, files), purpose="test") == "c"


def test_a_benchmark_divides_a_voc_folder_and_refuses_copied_images(tmp_path):
    both = voc([NUT, ("bolt", 1, 1, 9, 9)])
    write(tmp_path / "voc", DIVIDED["capital lists"] | {"Annotations/a.xml": both})
    file = write(tmp_path, {"b.yaml": "train: voc\ntest: voc\nnovel: [nut]"}) / "b.yaml"
    benchmark = load_benchmark(str(file))
    assert (len(benchmark.train.records), len(benchmark.test.records)) == (2, 1)
    images = tmp_path / "voc/JPEGImages"
    (images / "c.jpg").write_bytes((images / "b.jpg").read_bytes())
    with pytest.raises(DapeError, match=r"c\.jpg, are trained on"):
        load_benchmark(str(file))
