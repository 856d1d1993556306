import json
from pathlib import Path

import pytest
from builders import write_voc
from PIL import Image

from dape_d2 import DapeError
from dape_d2.data.dataset import xyxy
from dape_d2.data.formats import read_data
from dape_d2.data.formats.coco import read_coco, to_coco
from dape_d2.data.formats.voc import VOC_CLASSES, read_voc

COCO = {
    "images": [{"id": 9, "file_name": "é.jpg", "height": 48, "width": 64}],
    "categories": [{"id": 42, "name": "c"}, {"id": 0, "name": "a"}, {"id": 7, "name": "b"}],
    "annotations": [{"image_id": 9, "category_id": 42, "bbox": [1.5, 2, 10, 20]}],
}


def named_boxes(dataset):
    return [
        [(dataset.classes[a["category_id"]], xyxy(a)) for a in record["annotations"]]
        for record in dataset.records
    ]


def test_voc_boxes_become_zero_based_edges(tmp_path):
    write_voc(tmp_path, "test", {"a": [("dog", 1, 1, 2.5, 64, 48)], "b": []})
    dataset = read_voc(tmp_path, "test")
    assert named_boxes(dataset) == [[("dog", [0, 1.5, 64, 48])], []]
    assert dataset.records[0]["annotations"][0]["difficult"] == 1


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("dog", "wolf", "unknown class 'wolf'"),
        ("<xmin>1</xmin>", "", "no <bndbox/xmin>"),
        ("<xmin>1<", "<xmin>one<", "one"),
        ("<xmin>1<", "<xmin>nan<", "not finite"),
        ("</annotation>", "", "no element found"),
    ],
)
def test_bad_voc_files_are_named(tmp_path, old, new, cause):
    write_voc(tmp_path, "test", {"a": [("dog", 0, 1, 2, 30, 40)]})
    file = tmp_path / "Annotations/a.xml"
    file.write_text(file.read_text().replace(old, new))
    with pytest.raises(DapeError, match=rf"a\.xml.*{cause}"):
        read_voc(tmp_path, "test")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_coco_ids_may_have_gaps_and_survive_a_round_trip(tmp_path, encoding):
    file = tmp_path / "data.json"
    file.write_text(json.dumps(COCO, ensure_ascii=False), encoding=encoding)
    dataset = read_coco(file, tmp_path)
    file.write_text(json.dumps(to_coco(dataset, tmp_path)))
    for read in (dataset, read_coco(file, tmp_path)):
        assert read.classes == ("a", "b", "c")
        assert read.records[0]["file_name"] == str(tmp_path / "é.jpg")
        assert named_boxes(read) == [[("c", [1.5, 2, 11.5, 22])]]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"categories": COCO["categories"][1:]}, "unknown category_id 42"),
        ({"images": COCO["images"] * 2}, "same id"),
        ({"images": [{"id": 9}]}, "'file_name' is missing"),
        ({"annotations": [COCO["annotations"][0] | {"bbox": [0, 0, "inf", 1]}]}, "not finite"),
    ],
)
def test_bad_coco_files_are_named(tmp_path, change, cause):
    (file := tmp_path / "data.json").write_text(json.dumps(COCO | change))
    with pytest.raises(DapeError, match=rf"data\.json.*{cause}"):
        read_coco(file, tmp_path)


def test_select_renumbers_by_name_and_keeps_every_image(shapes):
    kept = (shapes.classes[5], shapes.classes[1])
    expected = [[box for box in boxes if box[0] in kept] for boxes in named_boxes(shapes)]
    assert named_boxes(shapes.select(kept)) == expected
    assert [] in expected


def test_real_voc_annotations(real_data):
    folder = Path(real_data, "bccd")
    dataset = read_voc(folder, "trainval", ("RBC", "WBC", "Platelets"))
    names = [record["image_id"] for record in dataset.records]
    texts = [(folder / "Annotations" / f"{name}.xml").read_text() for name in names]
    assert [len(boxes) for boxes in named_boxes(dataset)] == [t.count("<object>") for t in texts]
    assert len(names) > 200
    with pytest.raises(DapeError, match="unknown class"):
        read_voc(folder, "trainval", VOC_CLASSES)


def test_a_yolo_yaml_may_list_the_images_themselves(tmp_path):
    for folder in ("images", "labels"):
        (tmp_path / folder).mkdir()
    for name in ("a", "unlisted"):
        Image.new("RGB", (40, 20)).save(tmp_path / f"images/{name}.jpg")
        (tmp_path / f"labels/{name}.txt").write_text("0 0.5 0.5 0.5 0.5")
    (tmp_path / "data.yaml").write_text("{train: [images/a.jpg], names: [owl]}")
    (record,) = read_data(tmp_path).records
    assert (record["image_id"], record["annotations"][0]["bbox"]) == ("a", [10, 5, 30, 15])
