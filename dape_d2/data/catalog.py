"""Data sets by their name in Detectron2's catalogs, or by the path of a COCO file."""

from pathlib import Path

from detectron2.data import DatasetCatalog, MetadataCatalog

from ..utils.errors import DapeError
from .dataset import Dataset
from .formats import read_data
from .formats.coco import read_coco
from .formats.discovery import Purpose
from .formats.voc import read_voc


def is_voc(name: str) -> bool:
    return MetadataCatalog.get(name).get("evaluator_type") == "pascal_voc"


def load_dataset(name: str, images: str = "", purpose: Purpose | None = None) -> Dataset:
    """A COCO file's images are in the folder `images`, or by default in a usual place.

    If they lie in folders such as train and test, `purpose` chooses among them.
    VOC and COCO sets go through our readers: Detectron2 0.6's VOC reader fails on NumPy 2.
    """
    if name not in DatasetCatalog:
        if name.lower().endswith(".json"):
            return read_data(Path(name), images or None, purpose=purpose)
        raise DapeError(f"No data set is registered as {name!r}, and it is not a .json file.")
    metadata = MetadataCatalog.get(name)
    if is_voc(name) and metadata.get("dirname"):
        return read_voc(Path(metadata.dirname), metadata.split, metadata.thing_classes)
    if metadata.get("evaluator_type") == "coco" and metadata.get("json_file"):
        return read_coco(Path(metadata.json_file), Path(metadata.image_root))
    try:
        records = [{"annotations": []} | record for record in DatasetCatalog.get(name)]
    except ModuleNotFoundError as error:
        raise DapeError(f"The data set {name!r} needs the package {error.name}.") from error
    if not metadata.get("thing_classes"):
        raise DapeError(f"The data set {name!r} has no thing_classes in MetadataCatalog.")
    return Dataset(tuple(metadata.thing_classes), records)
