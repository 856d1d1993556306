"""A user's annotations, in whichever format their path shows."""

from pathlib import Path

from ..errors import DapeError
from .coco import read_coco
from .dataset import Dataset
from .voc import read_voc


def read_data(path: Path, images: Path | None = None) -> Dataset:
    """Read a COCO file, a VOC folder, or the part of one that an `ImageSets/Main` file lists.

    `images` is their folder: by default the COCO file's own, or VOC's `JPEGImages`.
    """
    if not path.exists():
        raise DapeError(f"{path}: no such file or folder.")
    if path.suffix.lower() == ".json":
        return read_coco(path, images or path.parent)
    if path.suffix == ".txt" and path.parts[-3:-1] == ("ImageSets", "Main"):
        return read_voc(path.parents[2], path.stem, None, images)
    if (path / "Annotations").is_dir():
        return read_voc(path, None, None, images)
    raise DapeError(
        f"{path} is not a COCO .json file, a VOC folder (with Annotations/) or a list in its "
        "ImageSets/Main/."
    )
