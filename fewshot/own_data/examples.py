"""Which of a user's images and boxes `adapt` learns from. What it leaves out, it names."""

import logging
from dataclasses import replace
from pathlib import Path

from dape_d2.data.dataset import Dataset, Record
from dape_d2.data.images import check_decodes
from dape_d2.data.loader import COMPLETE, NEGATIVE, annotated
from dape_d2.utils.errors import DapeError
from dape_d2.utils.files import hash_values

from ..protocol.exact_sampler import SeededOrder

# Past this many, and past the number of images with a box, empty ones would crowd the objects out.
MIN_NEGATIVES_KEPT = 50

logger = logging.getLogger(__name__)


def choose_examples(
    dataset: Dataset, data: str | Path, shots: int | None, seed: int, complete: bool = False
) -> Dataset:
    """The images with the boxes to learn, then those that the annotations call empty.

    Args:
        complete: whether every object of the data's classes is labelled.
    """
    empty = [r for r in dataset.records if not (r["annotations"] or r.get("unlabelled"))]
    dataset = _with_lone_difficult_boxes(dataset)
    candidates = SeededOrder(dataset).candidates
    if not (usable := [name for name in dataset.classes if name in candidates]):
        only_empty = len(empty) == len(dataset.records)
        hint = (
            "Empty images teach only beside some boxes"
            if only_empty
            else "`dape data check` tells why"
        )
        raise DapeError(f"{data} has no usable box. {hint}.")
    if unusable := [name for name in dataset.classes if name not in usable]:
        logger.warning("Not learned, for want of a usable box: %s", ", ".join(unusable))
    if unlabelled := sum(bool(record.get("unlabelled")) for record in dataset.records):
        logger.info("%d images were never labelled, and are not used", unlabelled)
    dataset = dataset.select(usable)
    dataset = replace(dataset, records=annotated(dataset.records))
    labelled = {record["image_id"]: len(record["annotations"]) for record in dataset.records}
    if shots is not None:
        dataset = SeededOrder(dataset).take_at_most(shots, seed)
    if complete:
        # A crowd, or a box that was not drawn as a shot, is no background.
        flags = (
            sum(not box.get("iscrowd") for box in r["annotations"]) == labelled[r["image_id"]]
            for r in dataset.records
        )
        records = [record | {COMPLETE: flag} for record, flag in zip(dataset.records, flags)]
        dataset = replace(dataset, records=records)
    counts = ", ".join(f"{name} {count}" for name, count in dataset.counts().items())
    logger.info("Boxes to learn from: %s", counts)

    order = sorted(range(len(empty)), key=lambda i: hash_values(seed, empty[i]["image_id"]))
    negatives = [empty[i] for i in sorted(order[: max(len(dataset.records), MIN_NEGATIVES_KEPT)])]
    negatives = [*filter(_is_readable, negatives)]
    if empty:
        logger.info("Empty images to learn as background: %d of %d", len(negatives), len(empty))
    if len(empty) > len(labelled):
        logger.warning(
            "Most images are listed as empty. Remove any that are merely not labelled yet."
        )
    return replace(dataset, records=[*dataset.records, *(r | {NEGATIVE: True} for r in negatives)])


def _is_readable(record: Record) -> bool:
    try:
        if "pixels" not in record:
            check_decodes(record["file_name"])
    except DapeError as error:
        logger.warning("%s It has no box, and is left out.", error)
        return False
    return True


def _with_lone_difficult_boxes(dataset: Dataset) -> Dataset:
    """A class whose every box is marked as difficult is learned from those."""
    plain = {dataset.classes.index(name) for name in SeededOrder(dataset).candidates}
    records = [
        record
        | {
            "annotations": [
                box if box["category_id"] in plain else box | {"difficult": 0}
                for box in record["annotations"]
            ]
        }
        for record in dataset.records
    ]
    return replace(dataset, records=records)
