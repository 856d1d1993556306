"""What is wrong with a data set."""

import logging
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from .dataset import Dataset, Record, xyxy

# Tools disagree by a pixel on where an image starts, and YOLO's fractions are rounded.
SLACK = 1.01

logger = logging.getLogger(__name__)


class Problem(NamedTuple):
    """`file` is the one concerned, if there is one. `message` names it too."""

    kind: str
    file: str | None
    message: str


def is_degenerate(annotation: Record) -> bool:
    """At most a pixel wide or high. In VOC's pixels, a stray click makes a box of one."""
    x0, y0, x1, y1 = xyxy(annotation)
    return min(x1 - x0, y1 - y0) <= SLACK


def find_problems(dataset: Dataset) -> list[Problem]:
    """Those that the annotations show by themselves."""
    problems = []
    for record in dataset.records:
        file = record["file_name"]
        for annotation in record["annotations"]:
            if is_degenerate(annotation):
                kind, fault = "degenerate_box", "is at most one pixel wide or high"
            elif not in_frame(annotation, record):
                kind, fault = "out_of_frame_box", f"leaves the {size_of(record)} image"
            else:
                continue
            box = describe_box(annotation, dataset.classes)
            problems.append(Problem(kind, file, f"{file}: {box} {fault}."))
        if record.get("unlabelled"):
            problems.append(Problem("unlabelled_image", file, f"{file} has no labels."))
    objects = [annotation for record in dataset.records for annotation in record["annotations"]]
    single = {annotation["category_id"] for annotation in objects if not annotation.get("iscrowd")}
    for label in sorted({annotation["category_id"] for annotation in objects} - single):
        text = f"The class {dataset.classes[label]} has only crowds, so is not learned or scored."
        problems.append(Problem("only_crowds", None, text))
    return problems + [
        Problem("repeated_image", file, f"{file} is listed {count} times.")
        for file, count in Counter(record["file_name"] for record in dataset.records).items()
        if count > 1
    ]


def log_problems(problems: Sequence[Problem]) -> None:
    for kind, count in Counter(problem.kind for problem in problems).items():
        first = next(problem.message for problem in problems if problem.kind == kind)
        more = f" `dape data check` lists {count - 1} more of the kind." if count > 1 else ""
        logger.warning("%s%s", first, more)


def size_of(record: Record) -> str:
    return f"{record['width']}x{record['height']}"


def in_frame(annotation: Record, record: Record) -> bool:
    x0, y0, x1, y1 = xyxy(annotation)
    return max(-x0, -y0, x1 - record["width"], y1 - record["height"]) <= SLACK


def describe_box(annotation: Record, classes: Sequence[str]) -> str:
    box = ", ".join(f"{value:g}" for value in xyxy(annotation))
    return f"the {classes[annotation['category_id']]} at ({box})"
