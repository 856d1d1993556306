"""A user's annotations, in whichever format their path shows."""

import logging
from dataclasses import replace
from functools import partial
from pathlib import Path

from ...utils.errors import DapeError
from ..dataset import Dataset, read_bytes, read_lines
from ..problems import Problem, find_problems, fit_to_images, log_problems
from .coco import read_coco
from .locate import PART_WORDS, ImageFinder, list_files, part_named, subfolders
from .voc import image_set_file, read_voc_files
from .yolo_layouts import WHOLE, YAML_SUFFIXES, Parts, folder_parts, yaml_parts

# What stands in for a part that the data lacks. Never the other side of training and testing.
STAND_INS = {"train": "trainval", "test": "val"}

logger = logging.getLogger(__name__)


def read_data(path: Path, images: Path | None = None, *, part: str | None = None) -> Dataset:
    """Read COCO, VOC or YOLO annotations. What is wrong with them is logged.

    Args:
        images: the images' folder, if that is not in a usual place.
        part: "train", "val" or "test", for data that has several. "test" takes val if need be.
    """
    parts = find_parts(path, images)
    dataset, problems = _inspect(parts, _choose(path, parts, part))
    log_problems(problems)
    if not dataset.records:
        hint = f": {problems[0].message} Name their folder with --images." if problems else "."
        raise DapeError(f"{path} has no images{hint}")
    return dataset


def inspect_data(
    path: Path, images: Path | None = None, part: str | None = None
) -> dict[str, tuple[Dataset, list[Problem]]]:
    """Each part, or only `part`, with what is wrong in it."""
    parts = find_parts(path, images)
    names = [_choose(path, parts, part)] if part or WHOLE in parts else parts
    return {name: _inspect(parts, name) for name in names}


def find_parts(path: Path, images: Path | None = None) -> Parts:
    if not path.exists():
        raise DapeError(f"{path}: no such file or folder.")
    if images and not images.exists():
        logger.warning("%s: no such folder of images.", images)
    if path.is_dir():
        if parts := _folder_parts(path, images):
            return parts
    elif path.suffix.lower() == ".json":
        return {WHOLE: partial(_read_coco, path, images)}
    elif path.suffix.lower() in YAML_SUFFIXES:
        return yaml_parts(path, images)
    elif (whole := path.absolute()).parts[-3:-1] == ("ImageSets", "Main"):
        root = path.parents[2] if len(path.parents) > 2 else whole.parents[2]
        return {WHOLE: partial(_read_voc, root / "Annotations", path, images)}
    raise DapeError(
        f"{path} is not a COCO .json file, a folder of VOC .xml files, a list in its "
        "ImageSets/Main/, a YOLO data.yaml, or a folder of YOLO labels with their class names "
        "(classes.txt or obj.names)."
    )


def _choose(path: Path, parts: Parts, wanted: str | None) -> str:
    wanted = PART_WORDS.get(wanted or "", wanted) or WHOLE
    choices = [wanted, STAND_INS.get(wanted), *(parts if len(parts) == 1 else ())]
    if not (name := next((name for name in choices if name in parts), None)):
        raise DapeError(f"{path} has the parts {', '.join(parts)}. Choose one with --part.")
    if name != WHOLE:
        logger.info("%s: reading its %s part.", path, name)
    return name


def _inspect(parts: Parts, name: str) -> tuple[Dataset, list[Problem]]:
    dataset, problems = fit_to_images(parts[name]())
    return dataset, problems + find_problems(dataset)


def _folder_parts(folder: Path, images: Path | None) -> Parts:
    homes = (folder / "Annotations", folder / "annotations", folder)
    for home in homes:
        if list_files(home, [".xml"], nested=home != folder):
            lists = {name: image_set_file(folder, name) for name in PART_WORDS}
            parts: Parts = {
                PART_WORDS[name]: partial(_read_voc, home, file, images)
                for name, file in lists.items()
                if file.is_file() and read_lines(file)
            }
            whole: Parts = {WHOLE: partial(_read_voc, home, None, images)}
            return whole | parts if len(parts) > 1 else whole
    for home in homes:
        if files := [file for file in list_files(home, [".json"]) if _is_coco(file)]:
            names = [WHOLE] if len(files) == 1 else [part_named(file.stem) for file in files]
            if None in names or len(set(names)) < len(names):
                listed = ", ".join(file.name for file in files)
                raise DapeError(f"{home} holds several COCO files: {listed}. Name one.")
            return {str(n): partial(_read_coco, file, images) for n, file in zip(names, files)}
    if parts := folder_parts(folder, images):
        return parts
    # Roboflow's layout: each part is a data set in a folder of its own.
    for child in subfolders(folder):
        if (name := PART_WORDS.get(child.name.lower())) is not None:
            own = images / child.name if images and (images / child.name).is_dir() else images
            if read := _folder_parts(child, own).get(WHOLE):
                parts[name] = read
    return parts


def _is_coco(file: Path) -> bool:
    content = read_bytes(file).replace(b"\0", b"")  # which makes ASCII of UTF-16's keys
    return b'"images"' in content and b'"categories"' in content


def _read_coco(file: Path, images: Path | None) -> Dataset:
    find = ImageFinder.near(file.parent, images, file.stem.removeprefix("instances_"))
    dataset = read_coco(file, Path())
    return replace(
        dataset, records=[r | {"file_name": find(r["file_name"])} for r in dataset.records]
    )


def _read_voc(folder: Path, image_list: Path | None, images: Path | None) -> Dataset:
    if image_list:
        files = {name: folder / f"{name}.xml" for name in read_lines(image_list)}
    else:
        nested = folder.name.lower() == "annotations"
        found = list_files(folder, [".xml"], nested)
        files = dict(sorted((f.relative_to(folder).with_suffix("").as_posix(), f) for f in found))
    return read_voc_files(files.items(), None, ImageFinder.near(folder, images, folder.name))
