"""The shot files that TFA, DeFRCN, Meta-YOLO and Meta-DETR published, read as they are."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path, PureWindowsPath

from dape_d2.data.dataset import Dataset, Record, read_bytes
from dape_d2.data.formats.coco import read_coco
from dape_d2.utils.errors import DapeError
from dape_d2.utils.files import hash_files, hash_values

from .benchmark import Benchmark
from .boxes import collect
from .shots import Request
from .tfa_sampler import ListSampler

# The folders that `--shots-from` may name, or hold.
FOLDERS = {"voc": ("vocsplit", "voc_fewshot_split{}"), "coco": ("cocosplit", "coco_fewshot")}
# A class's file in TFA's VOC and COCO layouts and Meta-YOLO's COCO one. Meta-DETR has one for all.
CLASS_FILES = (
    "box_{}shot_{}_train.txt",
    "full_box_{}shot_{}_trainval.json",
    "full_box_{}shot_{}_trainval.txt",
)
WHOLE_FILE = "{}shot.json"
SEED_FOLDER = re.compile(r"seed(\d+)")
DARKNET_NAMES = {
    "airplane": "aeroplane",
    "couch": "sofa",
    "dining table": "diningtable",
    "motorcycle": "motorbike",
    "potted plant": "pottedplant",
    "tv": "tvmonitor",
}
# An image and one of its annotations.
Shot = tuple[Record, Record]


class PublishedShots(ListSampler):
    """Each seed has a folder `seed<S>`; seed 0 may also lie directly in the folder above."""

    def __init__(self, benchmark: Benchmark, folder: Path) -> None:
        if not folder.is_dir():
            raise DapeError(f"{folder}: no such folder of shot files.")
        super().__init__(benchmark)
        self.folder = folder
        top = self._folder(1).resolve()
        name = (top.parent if SEED_FOLDER.fullmatch(top.name) else top).name
        # Without its number, so that all splits make one line of a table.
        self.name = f"from {re.sub(r'split\d$', 'split', name)} {self._content_hash()[:8]}"

    def default_seeds(self, split: int) -> Sequence[int]:
        return sorted(self._seed_folders(split))[: self.benchmark.num_seeds]

    def choose(self, request: Request) -> Dataset:
        folders = self._seed_folders(request.split)
        if request.seed not in folders:
            raise DapeError(
                f"{self._folder(request.split)} has no seed {request.seed}, only {sorted(folders)}."
            )
        folder = folders[request.seed]
        if any(folder.glob(WHOLE_FILE.format("*"))):
            return self._read_whole(_existing(folder / WHOLE_FILE.format(request.shots)), request)
        files = {name: _class_file(folder, name, request.shots) for name in request.classes}
        if all(file.suffix == ".json" for file in files.values()):
            return self._read_by_class(files, request)
        boxes = []
        for name, file in files.items():
            boxes += (found := self.cut_to_k(name, self._read_list(file), request))
            if not found:
                raise DapeError(f"{file}: none of its images shows a {name!r}.")
        return collect(self.pool, boxes)

    def _content_hash(self) -> str:
        """It tells folders of one name apart. One seed's folder counts as the set that it is in."""
        tops = [self._folder(split).resolve() for split in self.benchmark.splits]
        tops = [top.parent if SEED_FOLDER.fullmatch(top.name) else top for top in tops]
        found = {f for top in tops for g in ("*shot*.*", "seed*/*shot*.*") for f in top.glob(g)}
        files = sorted(str(file) for file in found if file.is_file())
        return hash_values(hash_files(files))

    def _folder(self, split: int) -> Path:
        names = (name.format(split) for name in FOLDERS.get(self.benchmark.family, ()))
        found = [self.folder / name for name in names if (self.folder / name).is_dir()]
        if len(found) > 1:
            raise DapeError(f"{found[0]} and {found[1]} both hold shots; name one of them.")
        return found[0] if found else self.folder

    def _seed_folders(self, split: int) -> dict[int, Path]:
        top = self._folder(split)
        if own := SEED_FOLDER.fullmatch(top.resolve().name):
            return {int(own[1]): top}
        folders = {int(p.name[4:]): p for p in top.iterdir() if SEED_FOLDER.fullmatch(p.name)}
        folders = ({0: top} if _holds_shots(top) else {}) | folders
        if not folders:
            raise DapeError(f"{top} holds neither shot files nor folders named seed<S>.")
        return folders

    @cached_property
    def _by_stem(self) -> dict[str, int]:
        return {Path(r["file_name"]).stem: index for index, r in enumerate(self.pool.records)}

    def _find(self, name: str, file: Path) -> int:
        """The pool's image of that name. Published paths are those of their authors' machines."""
        if (stem := PureWindowsPath(name).stem) not in self._by_stem:
            raise DapeError(f"{file}: {stem} is not a training image of {self.benchmark.name}.")
        return self._by_stem[stem]

    def _read_list(self, file: Path) -> list[int]:
        lines = read_bytes(file).decode("utf-8-sig", errors="replace").splitlines()
        return [self._find(line.strip(), file) for line in lines if line.strip()]

    def _locate(self, name: str, file: Path) -> str:
        if self.benchmark.image_folder:
            return str(self.benchmark.image_folder / Path(name).name)
        return self.pool.records[self._find(name, file)]["file_name"]

    def _read_boxes(self, file: Path, names: Sequence[str], request: Request) -> list[Shot]:
        """A COCO file's own boxes of the classes `names`, labelled by `request.classes`."""
        part = read_coco(file, Path(), masks=False).including(request.classes)
        shots = [
            (record | {"file_name": self._locate(record["file_name"], file)}, box)
            for record in part.select(request.classes).records
            for box in record["annotations"]
            if request.classes[box["category_id"]] in names
        ]
        found = {request.classes[box["category_id"]] for _, box in shots}
        if missing := [name for name in names if name not in found]:
            raise DapeError(f"{file} has no box of {missing[0]!r}.")
        return shots

    def _read_by_class(self, files: dict[str, Path], request: Request) -> Dataset:
        def rank(shot: Shot) -> str:
            return hash_values(request.seed, shot[0]["image_id"], shot[1]["position"])

        per_class = (self._read_boxes(file, [name], request) for name, file in files.items())
        chosen = [shot for shots in per_class for shot in sorted(shots, key=rank)[: request.shots]]
        return _by_image(chosen, request.classes)

    def _read_whole(self, file: Path, request: Request) -> Dataset:
        """Meta-DETR's files have K boxes of each novel class, and more of the base classes."""
        shots = self._read_boxes(file, request.classes, request)
        counts = Counter(request.classes[box["category_id"]] for _, box in shots)
        for name in self.benchmark.split(request.split).novel:
            if counts[name] > request.shots:
                raise DapeError(
                    f"{file} has {counts[name]} boxes of {name!r}, so it does not hold "
                    f"{request.shots} shots for split{request.split} of {self.benchmark.name}."
                )
        return _by_image(shots, request.classes)


def _by_image(shots: Sequence[Shot], classes: Sequence[str]) -> Dataset:
    images: dict[str, Record] = {}
    for image, box in shots:
        record = images.setdefault(image["file_name"], image | {"annotations": []})
        record["annotations"].append(box)
    return Dataset(tuple(classes), list(images.values()))


def _holds_shots(folder: Path) -> bool:
    return any(any(folder.glob(name.format("*", "*"))) for name in (*CLASS_FILES, WHOLE_FILE))


def _class_file(folder: Path, name: str, shots: int) -> Path:
    layout = next((n for n in CLASS_FILES if any(folder.glob(n.format("*", "*")))), CLASS_FILES[0])
    alias = folder / layout.format(shots, DARKNET_NAMES.get(name, name))
    return alias if alias.is_file() else _existing(folder / layout.format(shots, name))


def _existing(file: Path) -> Path:
    if not file.is_file():
        raise DapeError(
            f"{file} is missing. Copy it from the published set, or drop --shots-from to draw "
            "shots here."
        )
    return file
