"""A data set's boxes by class, and the data set of a choice among them."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

from dape_d2.data.dataset import Dataset, Record

# Class name -> record index -> indices into its annotations.
Index = dict[str, dict[int, list[int]]]


class Box(NamedTuple):
    """An annotation of a data set. `repeat` counts earlier mentions of its image in a list."""

    image: int
    repeat: int
    annotation: int


def index_boxes(pool: Dataset, accept: Callable[[Record, Record], bool]) -> Index:
    """Those for which `accept(annotation, record)` holds."""
    index: Index = defaultdict(lambda: defaultdict(list))
    for image, record in enumerate(pool.records):
        for place, annotation in enumerate(record["annotations"]):
            if accept(annotation, record):
                index[pool.classes[annotation["category_id"]]][image].append(place)
    return index


def collect(pool: Dataset, boxes: Iterable[Box]) -> Dataset:
    """One record for each image with its boxes, and one more for each repeat."""
    by_image = defaultdict(list)
    for image, repeat, place in sorted(boxes):
        by_image[image, repeat].append(pool.records[image]["annotations"][place])
    records = [pool.records[i] | {"annotations": a} for (i, _), a in by_image.items()]
    return Dataset(pool.classes, records, pool.class_ids)
