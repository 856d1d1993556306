"""Data sets by their name in Detectron2's catalogs."""

from pathlib import Path

from detectron2.data import DatasetCatalog, MetadataCatalog

from ..errors import DapeError
from .coco import read_coco
from .dataset import Dataset
from .voc import read_voc


def is_voc(name: str) -> bool:
    return MetadataCatalog.get(name).get("evaluator_type") == "pascal_voc"


def load_registered(name: str) -> Dataset:
    """VOC and COCO sets go through our readers: Detectron2 0.6's VOC reader fails on NumPy 2."""
    if name not in DatasetCatalog:
        raise DapeError(f"No data set is registered as {name!r}.")
    metadata = MetadataCatalog.get(name)
    if is_voc(name):
        return read_voc(Path(metadata.dirname), metadata.split, metadata.thing_classes)
    if metadata.get("evaluator_type") == "coco" and metadata.get("json_file"):
        return read_coco(Path(metadata.json_file), Path(metadata.image_root))
    records = [{"annotations": []} | record for record in DatasetCatalog.get(name)]
    if not metadata.get("thing_classes"):
        raise DapeError(f"The data set {name!r} has no thing_classes in MetadataCatalog.")
    return Dataset(tuple(metadata.thing_classes), records)
