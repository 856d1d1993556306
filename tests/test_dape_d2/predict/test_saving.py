import csv
import json
import shutil
import tracemalloc
from itertools import chain
from pathlib import Path
from tempfile import mkdtemp
from xml.etree import ElementTree

import cv2
import numpy as np
import pillow_heif
import pytest
import yaml
from blobs import blob_predictor, paint
from clips import write_clip
from PIL import Image
from pycocotools import mask as mask_util
from pycocotools.coco import COCO
from typer.testing import CliRunner

import fewshot
from dape_d2 import DapeError
from dape_d2.data.dataset import xywh
from dape_d2.data.formats import read_data
from dape_d2.evaluation.predictions import read_predictions
from dape_d2.predict.media import Annotator
from dape_d2.predict.outputs import plan_outputs
from dape_d2.predict.predictor import Predictor
from dape_d2.predict.saving import FORMATS, save_formats
from dape_tools.cli import app

RED, BLUE = ("red", 255, (10, 20, 50, 60)), ("blue", 230, (90, 0, 160, 90))
WEAK = ("green", 70, (60, 70, 80, 90))
DATA_SETS = ("coco.json", "yolo", "voc")
ALL = ",".join(FORMATS)


@pytest.fixture(autouse=True)
def loads(tmp_path, monkeypatch):
    """Works in a folder with in/a.png, where any model is the blob detector. Lists overrides."""
    asked = []

    def load(folder, overrides, method):
        asked.append(overrides)
        return blob_predictor("MODEL.CLASS_IDS", [0, 7, 42], "TEST.SCORE_THRESH", 0.5, *overrides)

    monkeypatch.setattr(fewshot, "load", load)
    monkeypatch.chdir(tmp_path)
    save("in/a.png", RED, BLUE, WEAK)
    return asked


def save(file, *objects):
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(paint(objects)).save(file)


def dape(*words):
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)


def run(formats=tuple(FORMATS), out="out", overwrite=False, draws=True, inputs="in"):
    """Returns how many images the model saw."""
    predictor, seen = blob_predictor(), []
    predictor.model.register_forward_pre_hook(lambda *_: seen.append(1))
    plan = plan_outputs([Path(inputs)], Path(out), formats, draws)
    Annotator(predictor, 0.5).run(plan, overwrite)
    return len(seen)


def predictions(out="out"):
    return json.loads(Path(out, "predictions.json").read_text())


def files(out="out"):
    return {str(p.relative_to(out)): p.read_bytes() for p in Path(out).rglob("*") if p.is_file()}


def table(file):
    with open(file, newline="", encoding="utf-8") as lines:
        return list(csv.reader(lines))


def entry(*detections, file="in/a.png"):
    found = [{"name": "x", "score": 0.5, "bbox": [10.25, 0, 30.5, 40]} | d for d in detections]
    return {"file": file, "width": 160, "height": 100, "detections": found}


def test_each_data_set_has_the_shown_boxes_on_images_that_any_tool_reads_alike():
    red, exif = Image.fromarray(paint([RED])), Image.Exif()
    exif[0x112] = 6
    red.transpose(Image.Transpose.ROTATE_90).save("in/a.jpg", exif=exif, quality=98)
    pillow_heif.from_pillow(red).save("in/b.heic", quality=98)
    cv2.imwrite("in/c.png", paint([BLUE])[..., ::-1].astype(np.uint16) * 16)
    red.save("in/d.tif", append_images=[Image.fromarray(paint([BLUE]))], save_all=True)
    write_clip("in/d.mkv", [0, 1], "ffv1")
    save("in/more/A.png", WEAK)
    for number, name in enumerate(["d.page1", "a.jpg", " #1\\\n\udce9 ", "classes", "x 1"]):
        save(f"in/{name}.png", ("red", 250 - number, (number, 5, 30, 40)))
    assert dape("predict", "m", "in", "--out", "out", "--save", ALL).exit_code == 0
    entries = predictions()["images"]
    assert [len(e["detections"]) for e in entries].count(0) == 1 and len(entries) == 14
    Path("in").rename("gone")
    for name in DATA_SETS:
        data = read_data(Path("out", name), purpose="train")
        assert len(data.records) == 14 and not any(r.get("unlabelled") for r in data.records)
        found = []
        for record in data.records:
            pixels = cv2.imread(record["file_name"], cv2.IMREAD_UNCHANGED)  # ignores EXIF
            assert (pixels.shape, pixels.dtype) == ((100, 160, 3), np.uint8)
            for annotation in record["annotations"]:
                label, box = data.classes[annotation["category_id"]], xywh(annotation)
                found.append((label, np.round(box, 2).tolist()))
                x, y, width, height = map(round, box)
                assert pixels[y : y + height, x : x + width, 2 * (label == "red")].mean() > 200
        shown = [(d["name"], d["bbox"]) for e in entries for d in e["detections"]]
        assert sorted(found) == sorted(shown)
        result = dape("eval", f"out/{name}", "--predictions", "out/predictions.json", "--json")
        assert json.loads(result.stdout)["AP"] == pytest.approx(100)
    assert len(table("out/counts.csv")) == 15
    assert len(table("out/detections.csv")) - 1 == len(files("out/crops")) == len(shown)


def test_under_a_low_threshold_no_runner_up_counts_as_shown():
    save("in/a.png", RED, ("green", 250, RED[2]), WEAK)
    dape("predict", "m", "in", "--out", "out", "--save", "coco", "--threshold", 0.1)
    (found,) = predictions()["images"]
    assert found["below_threshold"][0][1] > found["detections"][-1]["score"]
    words = ["eval", "out/coco.json", "--predictions", "out/predictions.json", "--json", "--out"]
    assert json.loads(dape(*words, "page").stdout)["F1"] == 100
    assert "Choose no lower" in dape(*words, "other", "--threshold", 0.05).output


def test_the_files_hold_what_their_formats_define():
    save("in/b.png")
    assert dape("predict", "m", "in", "--out", "out", "--save", ALL).exit_code == 0
    coco = COCO("out/coco.json")
    assert [image["file_name"] for image in coco.imgs.values()] == ["images/a.png", "images/b.png"]
    assert [(a["category_id"], a["bbox"], round(a["score"], 1)) for a in coco.imgToAnns[1]] == [
        (0, [10, 20, 40, 40], 1),
        (42, [90, 0, 70, 90], 0.9),
    ]
    expected = [[0, 30 / 160, 0.4, 0.25, 0.4], [2, 125 / 160, 0.45, 70 / 160, 0.9]]
    assert np.allclose(np.loadtxt("out/yolo/labels/a.txt"), expected)
    box = ElementTree.parse("out/voc/Annotations/a.xml").find("object/bndbox")
    assert [float(edge.text) for edge in box] == [11, 21, 50, 60]
    a, b = (str(Path("in", name).absolute()) for name in ("a.png", "b.png"))
    assert table("out/counts.csv") == [
        ["file", "page", "frame", "time", "total", "red", "green", "blue"],
        [a, "", "", "", "2", "1", "0", "1"],
        [b, "", "", "", "0", "0", "0", "0"],
    ]
    row = [a, "", "", "", "red", "1.0", "10.0", "20.0", "40.0", "40.0"]
    assert table("out/detections.csv")[1] == row
    crop = np.asarray(Image.open("out/crops/red/a_1.jpg"), int)
    assert crop.shape == (40, 40, 3) and np.abs(crop - [255, 0, 0]).max() < 3
    copy = Path("out/images/a.png")
    assert copy.read_bytes() == Path(a).read_bytes() and not copy.samefile(a)


def test_odd_class_names_stay_apart_and_stay_text():
    names = [
        "a/b",
        "a_b",
        "../up",
        "no",
        "1",
        "1e3",
        "Cat",
        "cat",
        "NUL",
        "=1+1",
        "total",
        "é" * 200,
    ]
    names += ['"it\'s": <&> #', "bell\a", "two\nlines"]
    classes = [{"id": f"id{number}", "name": name} for number, name in enumerate(names)]
    entries = [entry(*({"name": name} for name in names))]
    save_formats(entries, classes, FORMATS, Path("out"))
    Path("p.json").write_text(
        json.dumps({"format_version": 1, "classes": classes, "images": entries})
    )
    for name in DATA_SETS:
        data = read_data(Path("out", name), purpose="test")
        read = [data.classes[a["category_id"]] for a in data.records[0]["annotations"]]
        assert read == [n.replace("\a", r"\x07") if name == "voc" else n for n in names]
        assert [row[1] for row in read_predictions(Path("p.json"), data)[0]] == read
    assert yaml.safe_load(Path("out/yolo/data.yaml").read_bytes())["names"] == names
    assert [*COCO("out/coco.json").cats] == [*range(1, len(names) + 1)]
    assert len({crop.parent.name.lower() for crop in Path("out/crops").glob("*/*")}) == len(names)
    assert not Path("out/crops/NUL").exists()
    cells = [name.replace("=", "'=") for name in names]
    assert [row[4] for row in table("out/detections.csv")[1:]] == cells
    assert table("out/counts.csv")[0][5:] == [c.replace("total", "total (class)") for c in cells]


def test_masks_become_polygons_and_boxes_stay_as_they_are():
    masks = np.zeros((4, 100, 160), np.uint8)
    cv2.circle(masks[0], (60, 50), 30, 1, -1)
    masks[1, 20:60, 30:70], masks[1, 30:50, 40:60], masks[1, 70:80, 80:95] = 1, 0, 1
    masks[2, 40, 50:90] = 1
    codes = [mask_util.encode(np.asfortranarray(mask)) for mask in masks]
    boxes = [[25 - index, 15, 75, 70] for index in range(4)]
    found = [{"segmentation": code, "bbox": box} for code, box in zip(codes, boxes)]
    save_formats([entry(*found)], [{"id": 1, "name": "x"}], ["coco,yolo"], Path("out"))
    masks[3, 15:85, 22:97] = 1  # the box stands in for an empty mask
    for name in DATA_SETS[:2]:
        (record,) = read_data(Path("out", name), purpose="test").records
        assert np.allclose([xywh(a) for a in record["annotations"]], boxes, atol=1e-3)
        for annotation, mask, least in zip(record["annotations"], masks, (0.97, 1, 1, 1)):
            code = mask_util.merge(mask_util.frPyObjects(annotation["segmentation"], 100, 160))
            drawn = mask_util.decode(code)
            assert (drawn & mask).sum() / (drawn | mask).sum() >= least


def test_chosen_frames_are_saved_in_any_order_and_an_input_that_changed_is_named():
    write_clip("in/v.mkv", range(5), "ffv1")
    chosen = [entry(file="in/v.mkv") | {"frame": frame} for frame in (1, 4, 2)]
    save_formats(chosen, [], ["coco"], Path("out"))
    for frame in (1, 4, 2):
        row = np.asarray(Image.open(f"out/images/v.frame00000{frame}.jpg"))[40, :, 0]
        assert (row > 128).argmax() == 5 + frame
    with pytest.raises(DapeError, match=r"coco\.json exists"):
        save_formats(chosen, [], ["coco"], Path("out"))
    with pytest.raises(DapeError, match=r"a\.png has changed"):
        save_formats([entry() | {"width": 90}], [], ["yolo"], Path("out"))


def test_a_finished_run_gains_formats_without_predicting_and_they_follow_new_inputs(caplog):
    assert (run((), "in/out"), run(out="in/out")) == (1, 0)
    before = files("in/out")
    assert run(out="in/out") == 0 and files("in/out") == before
    save("in/b.png", BLUE)
    assert run(["csv"], "in/out") == 1
    assert "yolo is of earlier" in caplog.text and "detections.csv is of" not in caplog.text
    run(out="in/out")
    Path("in/out").rename("out")
    run(out="fresh")
    assert files() == files("fresh")


def test_whatever_a_kill_leaves_leads_to_the_same_files(monkeypatch):
    """A copy of the folder is taken before each rename, while earlier formats are renewed."""
    replace, copies = Path.replace, []
    run(["coco"])
    save("in/b.png", BLUE)

    def watched(source, target):
        copies.append(shutil.copytree("out", f"copy{len(copies)}"))
        replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", watched)
        run(["coco"])
    assert len(copies) > 10
    for copy in copies:
        run(["coco"], copy)
        assert files(copy) == files()


@pytest.mark.parametrize("name", ["coco.json", "yolo/labels/a.txt", "crops/red/mine.jpg"])
def test_a_correction_is_replaced_only_when_asked(name):
    run()
    fresh = files()
    Path("out", name).write_text("mine")
    with pytest.raises(DapeError, match=f"{name.split('/')[0]} has changed.*--overwrite"):
        run()
    assert files() == fresh | {name: b"mine"}
    run(overwrite=True)
    assert files() == fresh


def test_the_users_own_files_folders_and_inputs_are_kept():
    save("out/voc/mine.png")
    Path("out/counts.csv").hardlink_to("in/a.png")
    before = files()
    with pytest.raises(DapeError, match=r"counts\.csv exists"):
        run(["counts"])
    with pytest.raises(DapeError, match="voc exists, and is not from --save"):
        run(["voc"], overwrite=True)
    assert files() == before
    run(["counts", "coco"], overwrite=True)
    assert Path("in/a.png").read_bytes() == before["counts.csv"]
    Path("link").symlink_to("out/images")
    Path("out/images/linked.png").symlink_to(Path("in/a.png").absolute())
    for inputs in ("link/a.png", "out/images/linked.png"):
        with pytest.raises(DapeError, match="images holds the input"):
            run(["coco"], overwrite=True, inputs=inputs)


def test_a_run_without_pictures_also_goes_on():
    write_clip("in/v.mp4", range(3))
    save("out/a.jpg")
    mine = files()
    assert run((), draws=False) == 4
    whole = files()
    assert whole.keys() - mine.keys() == {"predictions.json"} and whole["a.jpg"] == mine["a.jpg"]
    content = predictions()
    lines = [json.dumps(line) + "\n" for line in (content, *content.pop("images")[:2])]
    Path("out/predictions.partial.jsonl").write_text("".join(lines))
    assert run((), draws=False) == 2 and files() == whole


def test_results_from_before_there_were_these_options_are_taken_up():
    run(())
    text = (file := Path("out/predictions.json")).read_text()
    file.write_text(old := text.replace('"masks": false, "pictures": true, ', ""))
    assert old != text and run() == 0


def test_options_reach_the_model_and_decide_whether_a_run_goes_on(loads, monkeypatch):
    def with_masks(self, threshold):
        thresholds.append(threshold)
        self.adds_masks = True
        return self

    thresholds = []
    monkeypatch.setattr(Predictor, "adds_masks", False)
    monkeypatch.setattr(Predictor, "with_masks", with_masks)
    save("DCIM/b.png", BLUE)
    command = ["predict", "m", "in", "DCIM", "TEST.SCORE_THRESH", "0.2", "--out", "out"]
    options = [["--classes", "blue,green"], ["--masks"], ["--no-pictures"]]
    assert dape(*command, *chain(*options), "--device", "cpu").exit_code == 0
    assert (loads, thresholds) == ([["TEST.SCORE_THRESH", "0.2", "MODEL.DEVICE", "cpu"]], [0.2])
    names = [[d["name"] for d in e["detections"]] for e in predictions()["images"]]
    assert names == [["blue", "green"], ["blue"]]
    assert [c["id"] for c in predictions()["classes"]] == [7, 42]
    for option, cause in zip(options, ["classes: green, blue", "masks True", "pictures False"]):
        others = [word for other in options if other != option for word in other]
        assert cause in dape(*command, *others).output


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("in --save coco,kitti", "no format 'kitti'"),
        ("in IMG_1.JPG in", "IMG_1.JPG: no such file"),
        ("in DCIM", "DCIM: no such file"),
        ("TEST.SCORE_THRESH 0.2 in", "inputs come before"),
    ],
)
def test_mistakes_are_named_before_any_work(words, cause, loads):
    result = dape("predict", "m", *words.split(), "--out", "out")
    assert result.exit_code and cause in result.output
    assert not loads and not Path("out").exists()


def test_entries_are_not_kept_in_memory():
    write_clip("in/v.mkv", range(16), "ffv1")

    def peak(count):
        entries = (entry(*[{}] * 500, file="in/v.mkv") | {"frame": i} for i in range(count))
        tracemalloc.start()
        save_formats(entries, [{"id": 1, "name": "x"}], ["coco,yolo,csv"], Path(mkdtemp(dir=".")))
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    # Caches and the interpreter's own tables grow only once.
    assert min(peak(16), peak(16)) < peak(6) + 10 * 70_000  # an entry takes over 140 kB
