"""Labels mean what the tool that wrote them meant."""

import base64
import io

import numpy as np
import pytest
from exports import (
    IMAGE,
    NUT,
    boxes,
    coco,
    cvat,
    label_studio,
    labelme,
    region,
    retinanet_csv,
    tensorflow_csv,
    voc,
    write,
    yolo,
)
from PIL import Image
from pycocotools import mask as mask_util

from dape_d2 import DapeError
from dape_d2.data.check import check_data
from dape_d2.data.formats import read_data
from dape_d2.data.formats.coco import read_coco
from dape_d2.data.formats.voc import read_voc
from dape_d2.data.masks import encode, to_rle

BESIDE = {"a.jpg": IMAGE, "classes.txt": "bolt\nnut"}
ROW = "1 0.5 0.375 0.5 0.25"
MASK = np.zeros((48, 64), bool)
MASK[12:24, 16:48] = True
MASK[12, 16] = False
CODE = {"size": [48, 64], "counts": encode(MASK)["counts"].decode()}
FORMATS = {
    "coco": lambda objects: {"x.json": coco({"a.jpg": objects})},
    "voc": lambda objects: {"a.xml": voc(objects, first=0, head=LABELIMG)},
    "yolo": lambda objects: {"a.txt": yolo(objects)},
    "labelme": lambda objects: {"a.json": labelme(objects)},
    "label studio": lambda objects: {"x.json": label_studio({"a.jpg": objects})},
    "cvat": lambda objects: {"x.xml": cvat({"a.jpg": objects})},
    "tensorflow": lambda objects: {"x.csv": tensorflow_csv({"a.jpg": objects})},
    "retinanet": lambda objects: {"x.csv": retinanet_csv({"a.jpg": objects})},
}
LABELIMG = "<source><database>Unknown</database></source>"


@pytest.fixture
def read(tmp_path):
    return lambda files: read_data(write(tmp_path, BESIDE | files))


def kinds(folder):
    return [p["kind"] for p in check_data(folder)["problems"] if p["kind"] != "unused_class"]


def coco_with(*changes, **top):
    content = coco({"a.jpg": [NUT] * len(changes)})
    items = [item | change for item, change in zip(content["annotations"], changes)]
    return content | {"annotations": items} | top


def task(*results, **more):
    return [{"data": {"image": "a.jpg"}, "annotations": [{"result": results}]} | more]


@pytest.mark.parametrize("name", FORMATS)
def test_a_repeated_row_counts_once(read, tmp_path, name):
    other = ("bolt", *NUT[1:])
    assert boxes(read(FORMATS[name]([NUT, other, NUT]))) == [[NUT, other]]
    assert kinds(tmp_path) == ["repeated_box"]


def test_objects_with_one_box_and_two_masks_stay_two(read):
    assert boxes(read({"a.txt": "1 .1 .1 .9 .9 .9 .8\n1 .1 .9 .9 .1 .9 .2"}))[0][1:]


@pytest.mark.parametrize("name", FORMATS)
def test_swapped_corners_are_put_right(read, tmp_path, name):
    assert boxes(read(FORMATS[name]([("nut", 48, 24, 16, 12)]))) == [[NUT]]
    assert kinds(tmp_path) == ["swapped_corners"] * (name != "labelme")


def test_swapped_corners_that_count_from_one(read):
    assert boxes(read({"a.xml": voc([("nut", 48, 13, 17, 24)], first=0)})) == [[NUT]]


@pytest.mark.parametrize("name", FORMATS)
def test_an_image_that_the_format_calls_empty_is_not_unlabelled(read, name):
    (record,) = read(FORMATS[name]([])).records
    assert record["annotations"] == [] and "unlabelled" not in record


@pytest.mark.parametrize(
    "files",
    [
        {"b.txt": "", "b.jpg": IMAGE},
        {"b.xml": voc(), "b.jpg": IMAGE, "train.txt": "a\nb"},
        {"x.json": {k: v for k, v in coco({"a.jpg": []}).items() if k != "annotations"}},
        {"x.json": task(annotations=[], predictions=[{"result": []}])},
        {"x.json": task(annotations=[{"result": [], "was_cancelled": True}])},
        {"x.xml": cvat({"a.jpg": []}, inner='<points label="nut" points="1,1"/>')},
    ],
)
def test_an_image_that_was_never_given_boxes_is_unlabelled(read, files):
    flagged = [r["file_name"][-5:] for r in read(files).records if r.get("unlabelled")]
    assert flagged == ["a.jpg"]


PLAIN, CROWD = {"bbox": [1, 1, 9, 9]}, {"iscrowd": 1, "segmentation": CODE}


@pytest.mark.parametrize(
    ("content", "crowds"),
    [
        (coco_with(CROWD), [0]),
        (coco_with(PLAIN, CROWD | {"attributes": {"occluded": False}}), [0, 0]),
        (coco_with(PLAIN, CROWD, licenses=[{"name": "", "id": 0, "url": ""}]), [0, 0]),
        (coco_with(PLAIN, CROWD), [0, 1]),
        (coco_with(CROWD | {"attributes": {"is_crowd": True}}), [1]),
        (coco_with({"iscrowd": 1}), [1]),
    ],
)
def test_cvats_masks_are_objects_and_real_crowds_stay(read, tmp_path, content, crowds):
    (record,) = read({"x.json": content}).records
    assert [a.get("iscrowd", 0) for a in record["annotations"]] == crowds
    assert ("only_crowds" in kinds(tmp_path)) == (crowds == [1])
    assert read_coco(tmp_path / "x.json", tmp_path).records[0]["annotations"][-1]["iscrowd"]


TURNED = ("nut", 26, 2, 38, 34)
ATTRIBUTE = (
    "<attributes><attribute><name>rotation</name><value>90.0</value></attribute></attributes>"
)
ROLABELIMG = "<robndbox><cx>32</cx><cy>18</cy><w>32</w><h>12</h><angle>1.570796</angle></robndbox>"
# Label Studio turns a box about its first corner.
STUDIO = region(x=59.375, y=100 / 24, width=50, height=25, rotation=90, rectanglelabels=["nut"])


@pytest.mark.parametrize(
    "files",
    [
        {"x.json": coco_with({"attributes": {"rotation": 90.0}, "segmentation": []})},
        {"a.xml": voc(head=LABELIMG, first=0, inner=ATTRIBUTE)},
        {"a.xml": voc(inner=ROLABELIMG)},
        {"x.xml": cvat({"a.jpg": [NUT]}).replace("<box", '<box rotation="270"')},
        {"x.json": task(STUDIO)},
    ],
)
def test_a_turned_box_gives_the_box_that_encloses_it(read, files):
    assert boxes(read(files)) == [[TURNED]]


@pytest.mark.parametrize(
    ("head", "other", "first"),
    [
        ("", NUT, 1),
        ("", ("nut", -1, 5, 9, 9), 0),
        (LABELIMG, NUT, 0),
        ("<database/>", NUT, 0),
        ("<source><database>The VOC2007 Database</database></source>", ("nut", -1, 5, 9, 9), 1),
    ],
)
def test_voc_pixels_count_from_where_their_tool_counts(read, head, other, first):
    files = {"a.xml": voc(head=head, first=first), "b.xml": voc([other], head), "b.jpg": IMAGE}
    assert boxes(read(files))[0] == [NUT]


def test_the_voc_benchmark_always_counts_from_one(tmp_path):
    write(tmp_path, {"Annotations/a.xml": voc([NUT] * 2, LABELIMG), "ImageSets/Main/x.txt": "a"})
    assert boxes(read_voc(tmp_path, "x", ["nut"])) == [[NUT] * 2]


TRIANGLE = "1 .25 .25 .75 .25 .5 .5"
POSE = f"{ROW} .4 .3 .6 .4"


@pytest.mark.parametrize(
    ("rows", "yaml"),
    [
        (f"{ROW} .9", ""),
        (f"{ROW} 7", ""),
        (f"{ROW} .9 12", ""),
        (f"{ROW} .9 1\n0 .1 .1 .1 .1 .8 2", ""),
        (f"{ROW} .9 1", "task: detect"),
        (f"{TRIANGLE} .9", ""),
        (f"{TRIANGLE} .9 3", ""),
        (f"{TRIANGLE}\n0 .1 .1 .2 .2 .1 1", ""),
        (f"{ROW} .4 .3 2 .6 .4 1", ""),
        (f"{ROW} .4 .3 2.0 0 0 0 .6 .4 2 .87 5", ""),
        (f"{ROW} .4 .3 1 .6 .4 1.0", ""),
        (POSE, "kpt_shape: [2, 2]"),
        ("1 .25 .25 .75 .25 .75 .5 .25 .5", ""),
    ],
)
def test_yolo_rows_with_more_than_a_box(read, rows, yaml):
    assert boxes(read({"a.txt": rows, "data.yaml": f"names: [bolt, nut]\n{yaml}"}))[0][0] == NUT


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("0 .5 .5 .2 .2 .9 1", "a confidence and a track"),
        (POSE, "a box with keypoints"),
        (f"{ROW} .4 .3 .97 .6 .4 .81", "a box with keypoints"),
        ("Car 0 0 1.5 10 10 50 50", "KITTI"),
    ],
)
def test_an_ambiguous_yolo_row_is_refused(read, row, cause):
    with pytest.raises(DapeError, match=rf"a\.txt: in the line .*{cause}"):
        read({"a.txt": row})


@pytest.mark.parametrize(
    "row", ["0 .4 .4 .5 .4 .5 .5 .4 .5", "0 .5 .45 .48 .5 .42 .5 .4 .45 .42 .4 .48 .4"]
)
def test_outlines_in_the_middle_of_an_image_are_not_taken_for_poses(read, row):
    assert boxes(read({"a.txt": row})) == [[("bolt", 25.6, 19.2, 32, 24)]]


def png(mask):
    Image.fromarray(mask).save(content := io.BytesIO(), "PNG")
    return base64.b64encode(content.getvalue()).decode()


def brush(mask):
    """Each row is spelled out if it shows the object, and else a repeated 0."""
    bits = f"{mask.size * 4:032b}{7:05b}{2:04b}{3:04b}{7:04b}{15:04b}"
    for row in mask.repeat(4, axis=1) * 255:
        values = "".join(f"{value:08b}" for value in (row if row.any() else [0]))
        bits += f"{not row.any():b}10{len(row) - 1:08b}{values}"
    return [*np.packbits([int(bit) for bit in bits]).tolist()]


def shape(kind, *points, **more):
    return {"label": "nut", "shape_type": kind, "points": points} | more


CVAT_MASK = '<mask label="nut" rle="1, 383" left="16" top="12" width="32" height="12"/>'


@pytest.mark.parametrize(
    "files",
    [
        {"a.json": labelme([], shapes=[shape("mask", [16, 12], mask=png(MASK[12:24, 16:48]))])},
        {"x.xml": cvat({"a.jpg": []}, inner=CVAT_MASK)},
        {"x.json": task(region(format="rle", rle=brush(MASK), brushlabels=["nut"]))},
    ],
)
def test_painted_masks_give_their_pixels_and_a_box(read, files):
    dataset = read(files)
    (record,) = dataset.records
    assert boxes(dataset) == [[NUT]] and dataset.fingerprint
    assert np.array_equal(mask_util.decode(to_rle(record["annotations"][0], record)), MASK)


PIECES = ([[16, 12], [20, 12], [20, 20]], [[40, 20], [48, 20], [48, 24]])
GROUPED = "".join(
    f'<polygon label="nut" group_id="3" points="{";".join(f"{x},{y}" for x, y in piece)}"/>'
    for piece in PIECES
)
TRACK = (
    '<annotations><track label="nut">'
    '<box frame="7" outside="0" xtl="16" ytl="12" xbr="48" ybr="24"/>'
    '<box frame="8" outside="1" xtl="1" ytl="1" xbr="9" ybr="9"/></track></annotations>'
)
BOX = {"x": 25, "y": 25, "width": 50, "height": 25}
MINIMAL = BOX | {"rectanglelabels": ["nut"], "original_width": 64, "original_height": 48}


@pytest.mark.parametrize(
    "files",
    [
        {"a.json": labelme([], shapes=[shape("polygon", *p, group_id=0) for p in PIECES])},
        {"a.json": labelme(image="..\\gone\\old name.png")},
        {"x.xml": cvat({"a.jpg": []}, inner=GROUPED + '<tag label="day"/>')},
        {
            "x.xml": cvat(
                {"a.jpg": []},
                inner='<ellipse label="nut" cx="32" cy="18" rx="6" ry="16" rotation="90"/>',
            )
        },
        {"x.xml": TRACK, "images/frame_000007.PNG": IMAGE},
        {"x.json": task(region(points=[[25, 25], [75, 25], [50, 50]], polygonlabels=["nut"]))},
        {"x.json": task(region(x=50, y=37.5, radiusX=25, radiusY=12.5, ellipselabels=["nut"]))},
        {"x.json": task(region(**BOX) | {"id": "r"}, region(labels=["nut"]) | {"id": "r"})},
        {"x.json": [{"image": "/data/upload/3/0a1b2c3d-a.jpg", "id": 1, "label": [MINIMAL]}]},
        {
            "x.csv": "Nuts\n\nLabel;Image Name;X Min;Y Min;X Max;Y Max\n"
            "nut;a.jpg;16,0;12;48;24\n;;;;;"
        },
        {"x.tsv": "filename\tclass\txmin\tymin\txmax\tymax\na.jpg\tnut\t.25\t.25\t.75\t.5"},
    ],
)
def test_other_shapes_and_spellings_give_the_same_box(read, tmp_path, files):
    dataset = read(files)
    assert boxes(dataset) == [[NUT]] and dataset.classes == ("nut",)
    assert "missing_image" not in kinds(tmp_path)


def test_shapes_without_area_are_named_and_a_circle_has_a_box(read, tmp_path):
    shapes = [shape("circle", [20, 20], [23, 24]), shape("line", [1, 1], [9, 9])]
    assert boxes(read({"a.json": labelme([], shapes=shapes)})) == [[("nut", 15, 15, 25, 25)]]
    assert kinds(tmp_path) == ["skipped_shape"]


def test_of_several_annotators_the_latest_counts(read, tmp_path):
    done = [{"result": [region(**MINIMAL)], "updated_at": "2024-02"}]
    done += [{"result": [], "updated_at": "2024-01"}]
    assert boxes(read({"x.json": task(annotations=done)})) == [[NUT]]
    assert kinds(tmp_path) == ["several_annotations"]


def test_retinanets_class_file_gives_the_ids(read):
    dataset = read(FORMATS["retinanet"]([NUT]) | {"classes.csv": "nut,0\nbolt,1"})
    assert (dataset.classes, dataset.class_ids) == (("nut", "bolt"), (0, 1))


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"x.csv": "a.jpg,1,2,3,4,nut\na.jpg,1,2,,4,nut"}, r"x\.csv.*row 2, xmax is missing"),
        ({"x.csv": "a.jpg,n/a,2,3,4,nut\na.jpg,1,2,3e1,4,nut"}, "row 1, 'n/a' is no number"),
        ({"x.csv": "a.jpg;1;2;1,024;4;nut"}, "fraction or thousands"),
        ({"a.json": {"shapes": [{"label": "nut"}]}}, r"a\.json.*'points' is missing"),
        ({"a.json": '{"shapes": ['}, r"a\.json: not valid LabelMe"),
        ({"x.xml": cvat({"a.jpg": []}, inner=CVAT_MASK.replace("383", "9"))}, "do not add up"),
        ({"x.json": task(region(rle=brush(MASK)[:99], brushlabels=["nut"]))}, "ends early"),
    ],
)
def test_bad_files_are_named_with_the_cause(read, files, cause):
    with pytest.raises(DapeError, match=cause):
        read(files)
