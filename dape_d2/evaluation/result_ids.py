"""The images and classes that a COCO results list means by its ids.

Tools number both in their own ways, and a wrong id is often a valid one. So the ids are also tried
on the boxes: a list is refused if it finds few objects as it stands, and many if read otherwise.
"""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from pycocotools import mask as mask_util

from ..data.dataset import Dataset, xywh
from ..data.formats.coco import plain_id

Id = int | str
# So many images' best detections are tried, no more of them than the image has objects.
MAX_IMAGES, MAX_BOXES = 500, 100
SAME_OBJECT_IOU = 0.5
# Another reading must find this many times the objects, so that a weak model is still scored.
CLEARLY = 4

logger = logging.getLogger(__name__)


def place_results(
    ids: Sequence[tuple[Any, Any]], numbers: Sequence[Sequence[float]], dataset: Dataset
) -> list[tuple[int, str] | None]:
    """Each result's index in the records and its class, or None if the data lacks the class.

    Args:
        ids: each result's image_id and category_id.
        numbers: its score, x, y, width and height.

    Raises:
        ValueError: if the results do not fit the data.
    """
    ids = [(plain_id(image), plain_id(category)) for image, category in ids]
    images = _indices([record["image_id"] for record in dataset.records])
    class_ids = dataset.class_ids or range(1, len(dataset.classes) + 1)
    names: dict[Id, str] = dict(zip(class_ids, dataset.classes))
    by_image: dict[Id, list[int]] = defaultdict(list)
    for result, (image, _) in enumerate(ids):
        if image not in images:
            known = ", ".join(repr(record["image_id"]) for record in dataset.records[:3])
            raise ValueError(f"the data has no image with the id {image!r}; its first are {known}")
        by_image[image].append(result)
    if ids:
        found = _check_places(by_image, np.array(numbers), images, dataset)
        pairs = Counter((ids[result][1], name) for result, name in found)
        _check_categories({category for _, category in ids}, pairs, names)
    return [(images[image], names[id_]) if id_ in names else None for image, id_ in ids]


def _indices(ids: Sequence[Any]) -> dict[Id, int]:
    indices = {plain_id(id_): index for index, id_ in enumerate(ids)}
    # Tools write 12 for the image 000012 of a VOC or YOLO folder.
    return {int(id_): index for id_, index in indices.items() if str(id_).isdecimal()} | indices


def _check_places(
    by_image: Mapping[Id, list[int]], table: np.ndarray, images: Mapping[Id, int], dataset: Dataset
) -> list[tuple[int, str]]:
    """Refuse results that fit other images, or as other boxes. Returns those that find objects."""
    scores, boxes = table[:, 0], table[:, 1:]
    tried = list(by_image.items())[:: -(-len(by_image) // MAX_IMAGES)]
    best = {id_: np.array(rows)[np.argsort(-scores[rows])[:MAX_BOXES]] for id_, rows in tried}
    found = _finds(best, boxes, images, dataset)
    objects = sum(min(len(dataset.records[images[id_]]["annotations"]), MAX_BOXES) for id_ in best)
    if CLEARLY * len(found) > objects:
        return found
    if not found and 0 < boxes.max() <= 1:
        raise ValueError("its boxes are fractions of the image, but must be in pixels")
    corners = np.hstack([boxes[:, :2], (boxes[:, 2:] - boxes[:, :2]).clip(0)])
    readings = [(corners, images, "its boxes are corners, but must be [x, y, width, height]")]
    readings += [(boxes, ids, f"its image_ids {how}") for ids, how in _image_readings(dataset)]
    for other_boxes, other_images, cause in readings:
        count = len(_finds(best, other_boxes, other_images, dataset))
        if count >= max(3, objects / 2) and count > CLEARLY * len(found):
            raise ValueError(f"{cause}: so read, it finds {count} objects, not {len(found)}")
    return found


def _image_readings(dataset: Dataset) -> Iterator[tuple[dict[Id, int], str]]:
    own = _indices([record["image_id"] for record in dataset.records])
    for shift, way in ((1, "higher"), (-1, "lower")):
        shifted: dict[Id, int] = {i + shift: at for i, at in own.items() if isinstance(i, int)}
        yield shifted, f"are 1 {way} than the data's"
    stems = [Path(record["file_name"]).stem for record in dataset.records]
    yield _indices(stems), "are the files' names, not the data's ids"
    for first in (0, 1):
        yield _indices(range(first, first + len(stems))), f"count the images from {first}"


def _finds(
    best: Mapping[Id, np.ndarray], boxes: np.ndarray, images: Mapping[Id, int], dataset: Dataset
) -> list[tuple[int, str]]:
    """For each object that a result covers, the best such result and the object's class."""
    found = []
    for id_, results in best.items():
        if id_ in images and (objects := dataset.records[images[id_]]["annotations"]):
            results, truth = results[: len(objects)], np.array([xywh(a) for a in objects])
            covers = mask_util.iou(boxes[results], truth, [0] * len(truth)) >= SAME_OBJECT_IOU
            found += [
                (int(results[column.argmax()]), dataset.classes[annotation["category_id"]])
                for annotation, column in zip(objects, covers.T)
                if column.any()
            ]
    return found


def _check_categories(used: set[Id], pairs: Counter[tuple[Id, str]], names: dict[Id, str]) -> None:
    """`pairs` counts the objects of each class that were found under each id."""

    def agreeing(reading: Mapping[Id, str]) -> list[int]:
        return [count for (id_, name), count in pairs.items() if reading.get(id_) == name]

    own, unknown = sum(agreeing(names)), sorted(used - names.keys(), key=str)
    remedy = f"Give the results the data's ids, {names}"
    for reading, how in _category_readings(names):
        counts = agreeing(reading)
        to_beat = max(own if unknown else CLEARLY * own, pairs.total() / 2)
        if sum(counts) > to_beat and used <= reading.keys():
            if unknown or len(counts) > 1:
                raise ValueError(f"its category_ids {how}. {remedy}")
            # A single class under another's id may be no more than a poor model.
            logger.warning("The results would fit if their category_ids %s. %s.", how, remedy)
            break
    if unknown:
        # As from a model with more classes than the data, if the boxes bear out the other ids.
        if own <= pairs.total() / 2:
            raise ValueError(f"the data has no category_id {unknown}. {remedy}")
        logger.warning("The data has no category_id %s. Those detections are not scored.", unknown)


def _category_readings(names: dict[Id, str]) -> Iterator[tuple[dict[Id, str], str]]:
    for shift, way in ((1, "higher"), (-1, "lower")):
        shifted: dict[Id, str] = {i + shift: n for i, n in names.items() if isinstance(i, int)}
        yield shifted, f"have an offset: they are 1 {way} than the data's"
    for order, how in ((names.values(), ""), (sorted(names.values()), " alphabetically")):
        for first in (0, 1):
            yield dict(enumerate(order, first)), f"count the classes{how} from {first}"
