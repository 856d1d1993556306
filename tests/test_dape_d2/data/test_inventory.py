"""Every file is used, plainly irrelevant, or named."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from exports import IMAGE, NUT, boxes, coco, labelme, voc, write, yolo

from dape_d2 import DapeError
from dape_d2.data.check import check_data
from dape_d2.data.formats import archive, read_data

YOLO = {"images/train/a.jpg": IMAGE, "labels/train/a.txt": yolo()}
COCO = {"a.json": coco({"a.jpg": [NUT]}), "a.jpg": IMAGE}
NAMES = "names: [bolt, nut]\n"


def named(path):
    problems = check_data(path)["problems"]
    return sorted((p["kind"], Path(p["file"]).name) for p in problems if p["file"])


@pytest.mark.parametrize(
    "files",
    [
        *(
            {f"{f}/a.xml": voc(), "images/a.jpg": IMAGE}
            for f in ("annots", "labels", "ANNOTATIONS")
        ),
        {"images/train/a.xml": voc(), "images/train/a.jpg": IMAGE},
        {"xml/a.jpg.xml": voc(), "photos/a.jpg": IMAGE},
        {"labels/license_plate.xml": voc(), "images/license_plate.jpg": IMAGE},
        COCO | {"a.jpg.aux.xml": "<PAMDataset/>"},
        YOLO | {"labels/labels.txt": "bolt\nnut"},
        YOLO | {"data.yaml": "nc: 2\ntrain: images/train", "classes.txt": "bolt\nnut"},
    ],
)
def test_ordinary_folders_are_read_without_complaint(tmp_path, files):
    assert boxes(read_data(write(tmp_path / "data", files))) == [[NUT]]
    assert named(tmp_path / "data") == []


def test_a_yaml_with_only_a_count_numbers_its_classes(tmp_path):
    dataset = read_data(write(tmp_path, YOLO | {"data.yaml": "nc: 2\ntrain: images/train"}))
    assert (dataset.classes, boxes(dataset)) == (("0", "1"), [[("1", *NUT[1:])]])


@pytest.mark.parametrize(
    ("data", "lines"),
    [
        ("work/nuts", "path: nuts\ntrain: images/train"),
        ("work/datasets/nuts", "path: nuts\ntrain: images/train"),
        ("datasets/nuts", "path: ../datasets/nuts\ntrain: images/train"),
        ("work/nuts", "train: nuts/images/train"),
    ],
)
def test_a_yamls_path_may_start_at_the_working_folder(tmp_path, monkeypatch, data, lines):
    write(tmp_path / data, YOLO)
    write(tmp_path, {"work/a/b/c/x.yaml": NAMES + lines})
    monkeypatch.chdir(tmp_path / "work")
    assert boxes(read_data("a/b/c/x.yaml")) == [[NUT]]


@pytest.mark.parametrize("half", ["images/train", "labels/train"])
def test_half_of_a_yolo_part_stands_for_both(tmp_path, half):
    files = YOLO | {"images/val/b.jpg": IMAGE, "labels/val/b.txt": "", "data.yaml": NAMES}
    assert boxes(read_data(write(tmp_path, files) / half, purpose="test")) == [[NUT]]


def test_what_is_not_used_is_named(tmp_path, caplog):
    noise = {"README.md": "", ".git/x": "", "SegmentationClass/a.png": IMAGE}
    strays = {"b.jpg": IMAGE, "clip.mp4": "", "todo.txt": "", "via.json": {"regions": []}}
    folder = write(tmp_path, COCO | noise | strays)
    assert named(folder) == [
        *(("unused_file", name) for name in ("clip.mp4", "todo.txt", "via.json")),
        ("unused_image", "b.jpg"),
    ]
    counts = {}
    for row in check_data(folder)["files"]:
        counts[row["status"]] = counts.get(row["status"], 0) + row["count"]
    assert counts == {"used": 2, "ignored": 3, "unused": 4}
    read_data(folder)
    assert "b.jpg is not used" in caplog.text and "clip.mp4 is not used" in caplog.text


@pytest.mark.parametrize(
    "files",
    [
        {"a.json": coco({"a.jpg": [NUT]}), "b.json": coco({"b.jpg": [NUT]})},
        {"a.json": labelme(), "b.json": labelme(image="b.jpg")},
        {"a.xml": voc(), "b.xml": voc()},
        {"a.txt": yolo(), "b.txt": yolo(), "classes.txt": "bolt\nnut"},
    ],
)
def test_a_named_file_never_brings_in_its_siblings(tmp_path, files):
    write(tmp_path, files | {"a.jpg": IMAGE, "b.jpg": IMAGE})
    assert boxes(read_data(tmp_path / next(iter(files)))) == [[NUT]]
    assert named(tmp_path / next(iter(files))) == []


def test_a_shot_file_finds_its_images_in_the_training_folder(tmp_path):
    files = {"annotations/5_shot.json": COCO["a.json"], "train/a.jpg": IMAGE, "test/a.jpg": IMAGE}
    (record,) = read_data(write(tmp_path, files) / "annotations/5_shot.json").records
    assert record["file_name"] == str(tmp_path / "train/a.jpg")


def test_frames_of_many_videos_keep_their_own_images(tmp_path):
    files = {f"labels/{n:04}/a.xml": voc() for n in range(12)}
    records = read_data(write(tmp_path, files | {f"images/{n:04}/a.jpg": IMAGE for n in range(12)}))
    found = [(r["image_id"], Path(r["file_name"]).parent.name) for r in records.records]
    assert found == [(f"{n:04}/a", f"{n:04}") for n in range(12)]


@pytest.mark.parametrize(
    "second",
    [{"a.txt": "A nut."}, {"a.json": labelme([])}, {"old/a.xml": voc([])}],
    ids=["caption", "other format", "backup"],
)
def test_a_second_description_of_an_image_is_named_and_not_read(tmp_path, second):
    folder = write(tmp_path, {"Annotations/a.xml": voc(), "a.jpg": IMAGE} | second)
    assert boxes(read_data(folder)) == [[NUT]]
    assert named(folder) == [("unused_file", Path(*second).name)]


def test_equal_claims_on_an_image_are_refused(tmp_path):
    write(tmp_path, {"ann/a.jpg": IMAGE, "eva/a.xml": voc(), "tom/a.xml": voc([])})
    with pytest.raises(DapeError, match=r"eva/a\.xml and tom/a\.xml describe .* differently"):
        read_data(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "what"),
    [
        ("a.json", [{"image": "a.jpg", "annotations": [{"coordinates": {}}]}], "CreateML"),
        ("a.xml", "<annotation><imagesize/></annotation>", "MIT's LabelMe"),
        ("a.csv", "annotation_id,image,label\n1,a.jpg,[]", "Label Studio's CSV"),
        ("a.csv", "image,x,y,w,h,label\na.jpg,1,1,5,5,nut", "without the columns"),
        ("a.tar", "", "archive"),
    ],
)
def test_formats_that_are_not_read_are_named(tmp_path, name, content, what):
    for path in (write(tmp_path, {name: content}), tmp_path / name):
        with pytest.raises(DapeError, match=what):
            read_data(path)


def test_links_are_followed_but_not_in_circles_and_pipes_are_not_opened(tmp_path):
    write(tmp_path, {"far/a.jpg": IMAGE, "data/xml/a.xml": voc()})
    (tmp_path / "data/photos").symlink_to(tmp_path / "far")
    (tmp_path / "data/xml/up").symlink_to(tmp_path)
    os.mkfifo(tmp_path / "data/pipe.txt")
    assert named(tmp_path / "data") == [("unused_file", "pipe.txt")]


def test_reading_imports_no_pytorch(tmp_path):
    code = "import sys; from dape_d2.data.check import check_data as c; from pathlib import Path"
    code += "; c(Path(sys.argv[1])); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code, write(tmp_path, COCO)], check=True)


@pytest.fixture
def unpacked(tmp_path, monkeypatch):
    monkeypatch.setenv("DAPE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache/unpacked"


def zipped(file, members):
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as target:
        for name, content in members.items():
            target.writestr(name, content)
    return file


def test_a_zip_is_read_from_an_announced_copy_that_follows_its_content(tmp_path, unpacked, caplog):
    file = shutil.make_archive(str(tmp_path / "export"), "zip", write(tmp_path / "data", COCO))
    (record,) = read_data(file).records
    image = Path(record["file_name"])
    assert image.is_relative_to(unpacked) and f"a copy in {image.parents[1]}" in caplog.text
    image.write_bytes(b"cut")
    assert named(Path(file)) == []
    write(tmp_path / "data", {"a.json": coco({"a.jpg": []})})
    shutil.make_archive(str(tmp_path / "export"), "zip", tmp_path / "data")
    assert boxes(read_data(file)) == [[]]


def test_a_zip_without_images_finds_them_beside_it(tmp_path, unpacked):
    write(tmp_path, {"images/a.jpg": IMAGE})
    (record,) = read_data(zipped(tmp_path / "x.zip", {"Annotations\\a.xml": voc()})).records
    assert record["file_name"] == str(tmp_path / "images/a.jpg")


@pytest.mark.parametrize("name", ["../a.xml", "x/../../a.xml", "..\\a.xml", "{}/a.xml"])
def test_a_zip_is_never_unpacked_outside_its_folder(tmp_path, unpacked, name):
    with pytest.raises(DapeError, match="outside"):
        read_data(zipped(tmp_path / "x.zip", {"b.xml": voc(), name.format(tmp_path): voc()}))
    assert not [*tmp_path.rglob("*.xml")]


@pytest.mark.parametrize(("limit", "value"), [("MAX_BYTES", 999), ("MAX_FILES", 1)])
def test_a_zip_past_a_limit_is_refused_before_it_is_unpacked(
    tmp_path, monkeypatch, unpacked, limit, value
):
    monkeypatch.setattr(archive, limit, value)
    with pytest.raises(DapeError, match="holds over"):
        read_data(zipped(tmp_path / "x.zip", {"a.xml": voc(), "b": "0" * 1000}))
    assert not unpacked.exists()


def test_a_damaged_zip_is_refused_and_leaves_nothing(tmp_path, unpacked):
    file = zipped(tmp_path / "x.zip", {"a.xml": voc(), "b.xml": voc()})
    content = bytearray(file.read_bytes())
    content[content.index(b"b.xml") + 20] ^= 255
    for damaged in (content, content[:50]):
        file.write_bytes(damaged)
        with pytest.raises(DapeError, match=r"x\.zip: cannot unpack"):
            read_data(file)
    assert not [*unpacked.rglob("*.xml")]
