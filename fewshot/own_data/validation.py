"""How `adapt` learns how good its model is, and which threshold suits it."""

import itertools
import logging
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from dape_d2.data.dataset import Dataset, Record
from dape_d2.data.formats import read_validation
from dape_d2.data.loader import COMPLETE, NEGATIVE, annotated
from dape_d2.data.memory import is_path, read_examples
from dape_d2.data.origins import is_among
from dape_d2.evaluation.matching import match
from dape_d2.evaluation.report import Report, some
from dape_d2.evaluation.scoring import to_detections
from dape_d2.predict.assessment import Finding, find_all, find_in, to_report
from dape_d2.predict.predictor import Predictor
from dape_d2.predict.tiling import Tiling
from dape_d2.utils.errors import DapeError, explain
from dape_d2.utils.files import hash_values, set_aside
from dape_d2.utils.progress import track

from ..methods.class_maps.bank import image_key

# Images, each of which costs a prediction; and the same for their tiles.
MAX_HELD_OUT, MAX_REHEARSED = 100, 10
MAX_HELD_OUT_TILES, MAX_REHEARSED_TILES = 300, 100
CHOSEN = "The threshold was chosen on these images, which flatters the scores a little."
UNSURE = (
    "An unlabelled object would look like a false alarm, so precision, F1 and AP are not known, "
    "and the threshold is not fitted. For those, give --val images with every object labelled."
)
REHEARSED = (
    "No labelled image was left over, so these are not the finished model's scores. Each image "
    "was searched with the other images' boxes as examples, by the model before its training, "
    "which is usually much weaker."
)
TOO_FEW = (
    "Nothing can be measured: that needs boxes of a class on two images that are new to the base "
    "model, or --val."
)

logger = logging.getLogger(__name__)


class HeldOut(NamedTuple):
    """
    Attributes:
        complete: whether every object is labelled.
        origin: what the images are, for the report.
    """

    dataset: Dataset
    complete: bool
    origin: str


def given_validation(
    data: Any, images: str | Path | None, classes: Collection[str], seen: Collection[int]
) -> HeldOut:
    """The user's `Data`, without the images whose marks are `seen`."""
    whole = read_validation(data, images, named=True) if is_path(data) else read_examples(data)
    if not (dataset := whole and unseen(whole, classes, seen)):
        raise DapeError(
            f"{data if is_path(data) else 'The validation data'} has no object of the model's "
            "classes on an image that is neither for training nor for testing."
        )
    return HeldOut(dataset, True, "validation images")


def own_validation(
    data: Any, images: str | Path | None, classes: Collection[str], seen: Collection[int]
) -> HeldOut | None:
    """Likewise from the validation part of the training `Data`, if it has one."""
    try:
        whole = read_validation(data, images, named=False) if is_path(data) else None
    except DapeError as error:  # the training part is all that was asked for
        logger.warning("The validation part is not used. %s", error)
        return None
    dataset = whole and unseen(whole, classes, seen)
    return HeldOut(dataset, True, "images of the validation part") if dataset else None


def left_over(
    pool: Dataset, examples: Dataset, complete: bool, seen: Collection[int]
) -> HeldOut | None:
    """The images that gave no shot, if they hold at least as many boxes as those that did."""
    dataset = unseen(pool, examples.classes, seen)
    if not dataset or sum(dataset.counts().values()) < sum(examples.counts().values()):
        return None
    return HeldOut(dataset, complete, "images that gave no shot")


def unseen(
    dataset: Dataset, classes: Collection[str], seen: Collection[int], count: int = MAX_HELD_OUT
) -> Dataset | None:
    """Up to `count` labelled images whose marks are not `seen`; None if none shows `classes`."""
    dataset = dataset.select([name for name in dataset.classes if name in classes])
    # YOLO's images without a label file may be background, or merely not labelled yet.
    labelled = [record for record in dataset.records if not record.get("unlabelled")]
    fresh = (record for record in _by_turns(labelled) if _is_new(record, seen))
    records = [*itertools.islice(fresh, count)]
    return replace(dataset, records=records) if annotated(records) else None


def _is_new(record: Record, seen: Collection[int]) -> bool:
    try:
        return not is_among(seen, record)
    except DapeError as error:
        logger.warning("%s It is left out.", error)
        return False


def _by_turns(records: list[Record]) -> list[Record]:
    """In a fixed random order, but first an image of each class."""
    shuffled = sorted(records, key=lambda record: hash_values(record["image_id"]))
    firsts: dict[int, int] = {}
    for index, record in enumerate(shuffled):
        for box in record["annotations"]:
            firsts.setdefault(box["category_id"], index)
    return [shuffled[i] for i in dict.fromkeys([*firsts.values(), *range(len(shuffled))])]


def _affordable(model: Predictor, dataset: Dataset, tiles: int) -> list[Record]:
    """The first images, until they have this many tiles."""
    tiling = Tiling.for_training(model.cfg)
    costs = (len(tiling.windows(r["height"], r["width"])) for r in dataset.records)
    spent = itertools.accumulate(costs, initial=0)
    return [record for record, before in zip(dataset.records, spent) if before < tiles]


def validate(model: Predictor, held: HeldOut, fit_threshold: bool) -> Report:
    """With `fit_threshold`, complete labels also give the model the threshold of its best F1."""
    dataset = replace(held.dataset, records=_affordable(model, held.dataset, MAX_HELD_OUT_TILES))
    notes = [f"From {len(dataset.records)} {held.origin}."]
    findings, old = find_all(model, dataset), model.threshold()
    if unnamed := [name for name in model.classes if name not in dataset.classes]:
        notes.append(f"Their labels do not name {some(unnamed)}, whose detections do not count.")
    if not held.complete:
        notes.append(UNSURE)
    elif fit_threshold:
        firsts = to_detections(dataset, [row for row, runner_up in findings if not runner_up])
        new = model.cfg.TEST.SCORE_THRESH = match(dataset, firsts).best_threshold(old)
        # A runner-up's score is a share of the threshold.
        findings = [
            Finding(
                (image, name, score * new / (old or 1) if runner_up else score, *box), runner_up
            )
            for (image, name, score, *box), runner_up in findings
        ]
        notes.append(CHOSEN)
    return to_report(dataset, findings, model.threshold(), complete=held.complete, notes=notes)


def rehearse(untrained: Predictor, examples: Dataset, seen: Collection[int]) -> Report:
    """Find each of a few images' objects from the supports of all other images.

    Args:
        untrained: it has the examples' supports, and has taken no step on them.
        seen: the marks of what it learned from before.
    """
    count = max(MAX_REHEARSED, len(examples.classes))
    chosen = unseen(examples, examples.classes, seen, min(count, MAX_HELD_OUT))
    bank, labels = untrained.model.bank, [*map(untrained.classes.index, examples.classes)]
    records, findings = list[Record](), list[Finding]()
    for record in track(
        _affordable(untrained, chosen, MAX_REHEARSED_TILES) if chosen else [], "Checking"
    ):
        with bank.without(image_key(record["image_id"])):
            known = bank.filled[labels].tolist()
            boxes = [box for box in record["annotations"] if known[box["category_id"]]]
            if boxes or record.get(NEGATIVE):
                findings += find_in(untrained, record, len(records))
                records.append(record | {"annotations": boxes})
    complete = all(record.get(COMPLETE) or record.get(NEGATIVE) for record in examples.records)
    notes = [REHEARSED] if complete else [REHEARSED, UNSURE]
    if not annotated(records):
        complete, notes = False, [TOO_FEW]
    dataset, threshold = Dataset(examples.classes, records), untrained.threshold()
    return to_report(dataset, findings, threshold, complete=complete, notes=notes)


def publish(report: Report, model: Path) -> None:
    """Beside the model's folder: it shows the user's images, and the model may be passed on."""
    logger.info("How good it is:\n%s", report)
    page = (folder := model.resolve()).with_name(f"{folder.name}.report.html")
    try:
        if page.exists():
            set_aside(page)
        report.save(page)
    except (DapeError, OSError) as error:
        logger.warning("The model is saved, but not its report. %s", explain(error))
    else:
        logger.info("With pictures of its mistakes: %s", page)
