import json
from pathlib import Path

import numpy as np
import pytest
from builders import write_coco, write_voc
from exports import IMAGE, write
from PIL import Image

from dape_d2 import DapeError
from dape_d2.data import dataset as dataset_module
from dape_d2.data.check import check_data
from dape_d2.data.dataset import Dataset, xyxy
from dape_d2.data.formats import read_data
from dape_d2.data.images import load_image
from fewshot.protocol.registry import load_benchmark

# Every layout holds one 64x48 image with this object.
BOX = ("né", [16, 12, 48, 24])
LINE = "1 0.5 0.375 0.5 0.25\n"
NAMES = "no\nné\n"
YAML = "names: [no, né]\n"


def coco(name="a.jpg", image=(), item=(), categories=((0, "no"), (7, "né"))):
    content = {
        "images": [{"id": 0, "file_name": name, "width": 64, "height": 48} | dict(image)],
        "categories": [{"id": id_, "name": name} for id_, name in categories],
        "annotations": [{"image_id": 0, "category_id": 7, "bbox": [16, 12, 32, 12]} | dict(item)],
    }
    return json.dumps(content, ensure_ascii=False)


def voc(head="<size><width>64</width><height>48</height></size>", inner=""):
    box = "<bndbox><xmin>17</xmin><ymin>13.0</ymin><xmax> 48 </xmax><ymax>24</ymax></bndbox>"
    return f"<annotation>{head}\n<object>{inner}<name>né</name>{box}</object></annotation>"


def objects(dataset):
    return [
        (dataset.classes[a["category_id"]], xyxy(a))
        for r in dataset.records
        for a in r["annotations"]
    ]


HAND = "<part><name>hand</name><bndbox><xmin>1</xmin><ymin>1</ymin></bndbox></part>"
QUOTED = {"image_id": "0", "category_id": 7.0, "bbox": ["16", "12.0", 32, 12], "iscrowd": "0"}
LAYOUTS = {
    "cvat coco": {"annotations/instances_default.json": coco(), "images/default/a.jpg": IMAGE},
    "coco 2017": {"annotations/instances_val2017.json": coco(), "val2017/a.jpg": IMAGE},
    "label studio coco": {"result.json": coco("/data/upload/1/a.jpg"), "images/a.jpg": IMAGE},
    "roboflow coco": {
        "README.roboflow.txt": "Exported",
        "train/_annotations.coco.json": coco(categories=((0, "né"), (7, "né"))),
        "train/a.jpg": IMAGE,
    },
    "windows path": {"x.json": coco("C:\\me\\my photos\\A.JPG"), "my photos/a.jpg": IMAGE},
    "decomposed name": {"x.json": coco("é.jpg"), "e\u0301.jpg": IMAGE},
    "padded class": {"x.json": coco(categories=((7, " ne\u0301 "),)), "a.jpg": IMAGE},
    "converted image": {"x.json": coco(), "notes.json": "{}", "a.PNG": IMAGE},
    "quoted": {"x.json": coco(image={"width": "64.0"}, item=QUOTED), "a.jpg": IMAGE},
    "no size or box": {
        "x.json": coco(
            image={"width": None}, item={"bbox": [], "segmentation": [[16, 12, 48, 12, 20, 24]]}
        ),
        "a.jpg": IMAGE,
    },
    "labelimg voc": {"a.xml": voc("<filename>old.jpg</filename>"), "._a.xml": "", "a.png": IMAGE},
    "renamed xml": {"b.XML": voc("<filename>D:\\x\\a.jpg</filename>"), "a.jpg": IMAGE},
    "voc parts": {"Annotations/x/a.xml": voc(inner=HAND), "JPEGImages/x/a.jpg": IMAGE},
    "kaggle voc": {
        "annotations/a.xml": voc("<size><width>0</width><height>0</height></size>"),
        "images/a.png": IMAGE,
    },
    "labelimg yolo": {"classes.txt": NAMES, "a.b.txt": LINE, "a.b.JPG": IMAGE},
    "label studio yolo": {"classes.txt": NAMES, "labels/a.txt": LINE, "images/a.jpg": IMAGE},
    "darknet": {
        "obj.names": NAMES,
        "train.txt": "data\\obj_train_data\\a.jpg\n",
        "obj_train_data/a.txt": LINE,
        "obj_train_data/a.jpg": IMAGE,
    },
    "roboflow darknet": {"train/_darknet.labels": NAMES, "train/a.txt": LINE, "train/a.jpg": IMAGE},
    "roboflow yolo": {
        "data.yaml": YAML + "train: ../train/images\ntest: ../test/images",
        "train/labels/a.txt": "1 .25 .25 .75 .25 .5 .5",
        "train/images/a.jpg": IMAGE,
    },
    "ultralytics": {
        "x.yml": "path: C:\\gone\ntrain: images/train\ntest:\nnames:\n  1: né\n  0: no",
        "labels/train/a.txt": LINE.strip() + " 0.9\n\n",
        "images/train/a.jpg": IMAGE,
    },
    "cvat ultralytics pose": {
        "data.yaml": YAML + "Train: Train.txt\nkpt_shape: [2, 2]",
        "Train.txt": "data/images/Train/a.jpg",
        "labels/Train/a.txt": LINE.strip() + " 0 0 1 1",
        "images/Train/a.jpg": IMAGE,
    },
}


@pytest.mark.parametrize("options", [{}, {"encoding": "utf-8-sig", "newline": "\r\n"}])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_exports_read_as_they_come(tmp_path, monkeypatch, layout, options):
    monkeypatch.chdir(write(tmp_path / "data", LAYOUTS[layout], **options))
    for path in (Path(), tmp_path / "data"):
        dataset = read_data(path)
        (record,) = dataset.records
        assert objects(dataset) == [BOX]
        assert not record["annotations"][0].get("iscrowd")
        assert load_image(record["file_name"]).shape[:2] == (record["height"], record["width"])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_images_may_lie_elsewhere(tmp_path, layout):
    files = LAYOUTS[layout].items()
    moved = {f"far/away/{Path(name).name}": IMAGE for name, kind in files if kind is IMAGE}
    write(tmp_path, moved | {"far/away/other.jpg": IMAGE})
    folder = write(tmp_path / "x/data", {name: text for name, text in files if text is not IMAGE})
    dataset = read_data(folder, tmp_path / "far/away")
    assert [record["file_name"] for record in dataset.records] == [str(tmp_path / n) for n in moved]
    assert objects(dataset) == [BOX]


def in_parts(files, *parts):
    return {k.format(part): text for part in parts for k, text in files.items()}


YOLO_PARTS = in_parts({"images/{}/a.jpg": IMAGE, "labels/{}/a.txt": LINE}, "train", "val")


@pytest.mark.parametrize(
    "files",
    [
        YOLO_PARTS
        | {"data.yaml": YAML + "train: images/train\nval: images/val\ntest: test/images"},
        YOLO_PARTS | {"classes.txt": NAMES},
        in_parts({"{}/a.jpg": IMAGE, "{}/a.xml": voc()}, "train", "valid"),
        in_parts({"{}/a.jpg": IMAGE, "{}.json": coco()}, "train", "val"),
    ],
)
def test_parts_are_never_mixed(tmp_path, files):
    folder = write(tmp_path / "data", files)
    for purpose, name in (("train", "train"), ("test", "val")):
        (record,) = read_data(folder, purpose=purpose).records
        assert Path(record["file_name"]).parent.name.startswith(name)
    with pytest.raises(DapeError, match="has the parts train, val"):
        read_data(folder)
    assert check_data(folder)["parts"] == {"train": 1, "val": 1}


def test_a_voc_folder_has_the_parts_of_its_lists(tmp_path):
    for name in ("trainval", "test"):
        write_voc(tmp_path, name, {name: []})
    for purpose, ids in (("train", ["trainval"]), ("test", ["test"])):
        assert [r["image_id"] for r in read_data(tmp_path, purpose=purpose).records] == ids
    with pytest.raises(DapeError, match="has the parts trainval, test"):
        read_data(tmp_path)


def test_a_benchmark_takes_both_its_parts_from_one_yolo_file(tmp_path):
    files = YOLO_PARTS | {
        "labels/train/a.txt": LINE + "0 .5 .5 .1 .1",
        "images/val/empty.jpg": IMAGE,
        "data.yaml": YAML + "train: images/train\nval: images/val",
        "mine.yaml": "train: data.yaml\ntest: data.yaml\nnovel: [né]",
    }
    benchmark = load_benchmark(str(write(tmp_path, files) / "mine.yaml"))
    assert benchmark.split(1).base == ("no",)
    assert [len(record["annotations"]) for record in benchmark.test.records] == [1, 0]


YOLO = LAYOUTS["label studio yolo"]


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (YOLO | {"labels/a.txt": "2 .5 .5 .1 .1"}, r"a\.txt.*class 2 has no name"),
        (YOLO | {"labels/a.txt": "1 30 20 9 9"}, r"a\.txt.*not pixels"),
        (YOLO | {"labels/a.txt": "1 0,5 0,5 0,1 0,1"}, r"a\.txt.*0,5"),
        (YOLO | {"labels/a.txt": "1 .5 .5 .1"}, r"a\.txt.*expected a class"),
        (YOLO | {"images/a.png": IMAGE}, r"could be.*a\.jpg or.*a\.png"),
        (YOLO | {"classes.txt": "a\na"}, "each class once"),
        ({"classes.txt": NAMES, "labels/a.txt": LINE}, "--images"),
        ({"labels/a.txt": LINE, "images/a.jpg": IMAGE}, "class names"),
        ({"data.yaml": "names: {0: a, 2: b}"}, "must list the classes"),
        ({"data.yaml": YAML + "train: gone"}, "there is no gone"),
        ({"a.json": coco(), "b.json": coco()}, r"several COCO files: a\.json, b\.json"),
        ({"a.json": coco(), "x/a.jpg": IMAGE, "y/a.jpg": IMAGE}, "could be"),
        ({"a.json": coco(item={"bbox": [1, 2, 3]})}, r"a\.json.*not \[x, y"),
        ({"annotations.xml": "<annotations/>"}, "not valid CVAT XML"),
    ],
)
def test_what_is_ambiguous_is_refused_with_its_cause(tmp_path, files, cause):
    with pytest.raises(DapeError, match=cause):
        read_data(write(tmp_path / "data", files))


def test_oversized_annotations_are_refused(tmp_path):
    with open(file := tmp_path / "a.json", "wb") as sparse:
        sparse.truncate(dataset_module.MAX_ANNOTATION_BYTES + 1)
    with pytest.raises(DapeError, match="over 2 GB"):
        read_data(file)


@pytest.mark.parametrize(("orientation", "scale"), [(5, 1), (6, 1), (7, 1), (8, 1), (1, 3)])
def test_boxes_follow_an_image_that_was_turned_or_resized(tmp_path, caplog, orientation, scale):
    pixels, exif = np.zeros((48, 64), np.uint8), Image.Exif()
    pixels[12:24, 6:38], exif[274] = 255, orientation
    Image.fromarray(pixels.repeat(scale, 0).repeat(scale, 1)).save(tmp_path / "a.png", exif=exif)
    item = {"bbox": [6, 12, 32, 12], "segmentation": [[6, 12, 38, 12, 38, 24]]}
    dataset = read_data(write(tmp_path, {"a.json": coco("a.png", item=item)}))
    shown = list(Image.fromarray(load_image(tmp_path / "a.png")).getbbox())
    assert objects(dataset) == [("né", shown)]
    points = np.reshape(dataset.records[0]["annotations"][0]["segmentation"], (3, 2))
    assert [*points.min(0), *points.max(0)] == shown
    assert "annotations say 64x48" in caplog.text


def test_class_ids_follow_their_classes_and_leave_the_fingerprint(tmp_path):
    write_coco(tmp_path / "a.json", {"a.jpg": [42, 0]}, {42: "c", 0: "a", 7: "b"}, tmp_path)
    dataset = read_data(tmp_path / "a.json")
    assert dataset.select(["c", "a"]).including(["a", "new"]).class_ids == (42, 0, 43)
    assert dataset.fingerprint == Dataset(dataset.classes, dataset.records).fingerprint


def test_check_counts_every_kind_of_problem(tmp_path):
    images = {f"{name}.jpg": [1] for name in ("thin", "out", "gone", "cut", "size", "fine")}
    content = write_coco(file := tmp_path / "a.json", images, {1: "a", 2: "unused"}, tmp_path)
    content["annotations"][0]["bbox"][2] = 0.5
    content["annotations"][1]["bbox"][2] = 70
    content["images"][4]["width"] = 100
    file.write_text(json.dumps(content))
    (tmp_path / "gone.jpg").unlink()
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "cut.jpg").read_bytes()[:-20])
    report = check_data(file)
    assert (report["images"], report["instances"]) == (6, 6)
    assert report["classes"] == {"a": 6, "unused": 0}
    assert sorted((p["kind"], Path(p["file"] or "").stem) for p in report["problems"]) == [
        ("degenerate_box", "thin"),
        ("missing_image", "gone"),
        ("out_of_frame_box", "out"),
        ("size_mismatch", "size"),
        ("unreadable_image", "cut"),
        ("unused_class", ""),
    ]


def test_four_real_exports_agree(real_data):
    def table(name):
        dataset = read_data(Path(real_data, "voc100", name))
        shift = np.array([1, 1, 0, 0]) * ("voc" in name)
        rows = [
            (r["file_name"], dataset.classes[a["category_id"]], xyxy(a) + shift)
            for r in dataset.records
            for a in r["annotations"]
        ]
        rows.sort(key=lambda row: (*row[:2], *row[2].round()))
        return [row[:2] for row in rows], np.array([row[2] for row in rows])

    names, boxes = table("pascalvoc_format")
    assert len(names) == 273
    for export in ("coco_format_v1", "coco_format_v2", "yolo_format"):
        other_names, other_boxes = table(export)
        assert other_names == names
        assert np.abs(other_boxes - boxes).max() < 0.01


def test_real_degenerate_boxes_are_counted(real_data):
    report = check_data(Path(real_data, "bccd"))
    assert (report["images"], report["instances"]) == (364, 4888)
    assert [problem["kind"] for problem in report["problems"]] == ["degenerate_box"] * 2
