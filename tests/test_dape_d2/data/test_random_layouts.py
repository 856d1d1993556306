"""One data set, laid out in random ordinary ways, is always read as the same parts and boxes."""

import random
import shutil
from pathlib import Path, PurePosixPath

import exports
import pytest
from exports import CLASSES, IMAGE, boxes, write

from dape_d2 import DapeError
from dape_d2.data.check import check_data
from dape_d2.data.formats import read_data

PER_IMAGE = {"voc": ".xml", "yolo": ".txt", "labelme": ".json"}
PER_SET = {
    "coco": ".json", "label_studio": ".json", "cvat": ".xml", "tensorflow_csv": ".csv",
    "retinanet_csv": ".csv",
}  # fmt: skip
SPELLINGS = {
    "train": ["train", "training", "train2024", "train_set", "TrainImages"],
    "val": ["val", "valid", "validation", "val2024"],
    "test": ["test", "testing", "test2024", "test_data", "testset"],
}
NOISE = {
    ".DS_Store": "", "README.md": "# Data", "README.roboflow.txt": "Exported", "LICENSE": "MIT",
    "Thumbs.db": "", "convert.py": "", "._a.xml": "", "scene.tif.aux.xml": "<PAMDataset/>",
    "__MACOSX/a.xml": "", "args.yaml": "val: true\nsplit: val",
}  # fmt: skip
STRAYS = {
    "todo.txt": "Relabel the bolts", "meta.json": '{"camera": 3}', "sites.csv": "site,town\n1,Ulm",
    "settings.xml": "<settings/>", "clip.mp4": "", "old.zip": "", "plots/logo.png": IMAGE,
}  # fmt: skip


class Layout:
    """`files` for `write`, and for each part the boxes of its images by their path."""

    def __init__(self, seed):
        rng = self.rng = random.Random(seed)
        self.format = rng.choice([*PER_IMAGE, *PER_IMAGE, *PER_SET])
        self.case = rng.choice([str, str, str.capitalize, str.upper])
        parts = rng.choice([["train", "test"], ["train", "val"], ["train", "val", "test"]])
        self.names = {part: self.case(rng.choice(SPELLINGS[part])) for part in parts}
        self.marks = rng.choice(["folders", "folders", "lists", "files"])
        if self.marks == "files" and self.format in PER_IMAGE:
            self.marks = "lists"
        self.images = self.case(rng.choice(["images", "JPEGImages", "imgs", "photos", ""]))
        self.labels = self.case(rng.choice(["annotations", "labels", "annots", "gt", ""]))
        self.inside = rng.random() < 0.5
        self.files = {}
        self.truth = {part: self.draw_images(part) for part in parts}
        self.add_per_image() if self.format in PER_IMAGE else self.add_per_set()
        if self.marks == "lists":
            self.add_lists()
        if self.format == "yolo":
            self.add_names()

    def folder(self, kind, part):
        name = self.names[part] if self.marks == "folders" else ""
        return PurePosixPath(*((name, kind) if self.inside else (kind, name)))

    def draw_images(self, part):
        rng, images = self.rng, {}
        # Parts in folders of their own often number their images alike.
        prefix = rng.choice(["", "IMG ", "é.v2_"]) + part[:2] * (self.marks != "folders")
        for number in range(rng.randint(1, 3)):
            name = f"{prefix}{number}{rng.choice(['.jpg', '.JPG', '.png', '.jpeg'])}"
            corners = rng.sample(range(1, 30), rng.randint(0 if number else 1, 3))
            objects = [(rng.choice(CLASSES), x, x // 2 + 1, x + 20, 40) for x in corners]
            images[self.folder(self.images, part) / name] = objects
        self.files |= dict.fromkeys(images, IMAGE)
        return images

    def add_per_image(self):
        for part, images in self.truth.items():
            for image, objects in images.items():
                name = image.stem + self.case(PER_IMAGE[self.format])
                more = [image.name] * (self.format == "labelme")
                content = getattr(exports, self.format)(objects, *more)
                self.files[self.folder(self.labels, part) / name] = content

    def add_per_set(self):
        rng, suffix, dump = self.rng, PER_SET[self.format], getattr(exports, self.format)
        if self.marks == "lists" or (self.marks == "folders" and rng.random() < 0.3):
            images = {str(k): v for own in self.truth.values() for k, v in own.items()}
            self.files[PurePosixPath(self.labels, f"export{suffix}")] = dump(images)
            return
        pattern = rng.choice(["{}", "instances_{}", "{}_labels", "birds_{}"])
        beside = self.marks == "folders" and rng.random() < 0.5
        spell = rng.choice([lambda path: path.name, str, lambda path: f"/home/me/{path}"])
        for part, images in self.truth.items():
            file = PurePosixPath(self.labels, pattern.format(self.names[part]) + suffix)
            file = self.folder(self.labels, part) / f"_annotations{suffix}" if beside else file
            self.files[file] = dump({spell(image): objects for image, objects in images.items()})

    def add_lists(self):
        rng = self.rng
        folder = self.case(rng.choice(["ImageSets/Main", "ImageSets", "splits", ""]))
        line = rng.choice(["{0.stem}", "{0.name}", "./{0}", "C:\\me\\data/{0}", "{0.name} 1"])
        lists = {self.names[p]: [line.format(i) for i in own] for p, own in self.truth.items()}
        if line == "{0.name}" and rng.random() < 0.5:
            rows = [f"{image.name},{part}" for part, own in self.truth.items() for image in own]
            self.files[PurePosixPath(folder, "split.csv")] = "\n".join(["image,split", *rows])
            return
        for name, lines in lists.items():
            name = f"nut_{name.partition('_')[0]}" if line.endswith(" 1") else name
            self.files[PurePosixPath(folder, f"{name}.txt")] = "\n".join(lines) + "\n"

    def add_names(self):
        rng = self.rng
        if rng.random() < 0.5:
            name = rng.choice(["classes.txt", "obj.names", "labels.txt"])
            self.files[PurePosixPath(rng.choice(["", self.labels]), name)] = "\n".join(CLASSES)
            return
        lines = [f"names: [{', '.join(CLASSES)}]", rng.choice(["", "path: /gone", "path: ."])]
        for part in self.truth if self.marks == "folders" else ():
            if part == "train" or rng.random() < 0.7:
                lines.append(f"{part}: {self.folder(self.images, part)}")
        self.files[PurePosixPath("data.yaml")] = "\n".join(lines)

    def save(self, folder):
        """Returns what a user would name, the top folder of the images, and the stray files."""
        rng = self.rng
        homes = sorted({file.parent for file in self.files})
        strays = [rng.choice(homes) / name for name in rng.sample([*STRAYS], 2)]
        files = {rng.choice(homes) / name: NOISE[name] for name in rng.sample([*NOISE], 3)}
        files |= self.files | {f: STRAYS.get(f.name, IMAGE) for f in strays}
        top = rng.choice(["", "", "export", "test_drive/v2"])
        options = rng.choice([{}, {"encoding": "utf-8-sig", "newline": "\r\n"}])
        write(folder / top, {str(file): content for file, content in files.items()}, **options)
        if rng.random() < 0.15:
            folder = Path(shutil.make_archive(str(folder), "zip", folder))
        return folder, top, strays


@pytest.mark.parametrize("seed", range(150))
def test_every_ordinary_layout_gives_the_same_parts_and_boxes(tmp_path, monkeypatch, seed):
    monkeypatch.setenv("DAPE_CACHE", str(tmp_path / "cache"))
    layout = Layout(seed)
    path, top, strays = layout.save(tmp_path / "data")

    def read(**which):
        dataset = read_data(path, **which)
        labelled = zip(dataset.records, boxes(dataset))
        return {relative(r["file_name"]): own for r, own in labelled if not r.get("unlabelled")}

    def relative(file):
        return PurePosixPath(file.rpartition("/data/")[2]).relative_to(top)

    truth = layout.truth
    assert read(purpose="train") == truth["train"]
    assert read(purpose="test") == truth.get("test", truth.get("val"))
    for part in ("val", "test"):
        if part in truth:
            assert read(part=part) == truth[part]
        else:
            with pytest.raises(DapeError, match=f"has no {part} part"):
                read(part=part)
    report = check_data(path)
    assert {relative(problem["file"]) for problem in report["problems"] if problem["file"]} == {
        *strays
    }
    assert report["instances"] == sum(len(own) for part in truth.values() for own in part.values())
