"""TFA's published seeds, drawn again from the annotations.

One stream of Python's `random` serves all classes and every K in turn, so a seed is drawn whole.
"""

import logging
import random
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import pairwise

from dape_d2.data.dataset import Dataset
from dape_d2.utils.errors import DapeError
from dape_d2.utils.files import hash_values

from .benchmark import Benchmark
from .boxes import Box, Index, collect, index_boxes
from .shots import Request, Sampler

SHOTS = {"voc": (1, 2, 3, 5, 10), "coco": (1, 2, 3, 5, 10, 30)}
# TFA's own script never stops if no choice of whole images adds up to K.
MAX_DRAWS = 10_000

logger = logging.getLogger(__name__)


class ListSampler(Sampler):
    """Shots from lists of images, which may hold more than K boxes of their class."""

    @cached_property
    def candidates(self) -> Index:
        return index_boxes(self.pool, lambda annotation, _: not annotation.get("iscrowd"))

    def cut_to_k(self, name: str, images: Sequence[int], request: Request) -> list[Box]:
        """A seeded choice of K among the class's boxes in the listed images."""
        seen: Counter[int] = Counter()
        boxes = []
        for image in images:
            boxes += [Box(image, seen[image], i) for i in self.candidates[name].get(image, ())]
            seen[image] += 1
        which = f"The {request.shots}-shot list of {name!r} for seed {request.seed}"
        if len(seen) < len(images):
            logger.warning("%s repeats an image; it is used as published.", which)
        if 0 < len(boxes) < request.shots:
            logger.warning("%s holds only %d boxes.", which, len(boxes))

        def rank(box: Box) -> str:
            image_id = self.pool.records[box.image]["image_id"]
            return hash_values(request.seed, name, image_id, box.repeat, box.annotation)

        return sorted(boxes, key=rank)[: request.shots]


class TfaSampler(ListSampler):
    name = "tfa"

    def __init__(self, benchmark: Benchmark) -> None:
        if benchmark.family not in SHOTS:
            raise DapeError(f"TFA has samplers for VOC and COCO only, not for {benchmark.name}.")
        super().__init__(benchmark)
        self._lists: dict[int, dict[str, dict[int, list[int]]]] = {}

    def default_seeds(self, split: int) -> Sequence[int]:
        return range(1, self.benchmark.num_seeds + 1)

    def choose(self, request: Request) -> Dataset:
        if request.shots not in (counts := SHOTS[self.benchmark.family]):
            raise DapeError(f"TFA's sampler draws {counts} shots, not {request.shots}.")
        lists = self.image_lists(request.seed)
        boxes = (
            box
            for name in request.classes
            for box in self.cut_to_k(name, lists[name][request.shots], request)
        )
        return collect(self.pool, boxes)

    def image_lists(self, seed: int) -> dict[str, dict[int, list[int]]]:
        """Class name -> K -> indices of its images, in the order of TFA's file."""
        if seed == 0:
            raise DapeError(
                "TFA's seed 0 is Meta-YOLO's fixed selection, and cannot be regenerated. Read its "
                "files with --shots-from DIR, or use seeds from 1 on."
            )
        if seed not in self._lists:
            rng, voc = random.Random(seed), self.benchmark.family == "voc"
            self._lists[seed] = {
                name: (_draw_voc if voc else _draw_coco)(name, self._counts(name), rng)
                for name in self.pool.classes
            }
        return self._lists[seed]

    def _counts(self, name: str) -> dict[int, int]:
        """Each image's number of boxes, in the order in which the annotations first name it."""
        boxes, records = self.candidates[name], self.pool.records

        def position(image: int) -> int:
            return records[image]["annotations"][boxes[image][0]].get("position", image)

        return {image: len(boxes[image]) for image in sorted(boxes, key=position)}


def _sample(name: str, images: list[int], size: int, rng: random.Random) -> list[int]:
    if len(images) < size:
        raise DapeError(f"TFA's sampler needs {size} images of {name!r}; there are {len(images)}.")
    return rng.sample(images, size)


def _draw_voc(name: str, counts: Mapping[int, int], rng: random.Random) -> dict[int, list[int]]:
    """Each step adds images until it has added enough boxes. It may overshoot, or repeat one."""
    images, lists = list(counts), {0: list[int]()}
    for before, shots in pairwise((0, *SHOTS["voc"])):
        chosen, missing = lists[before].copy(), shots - before
        for image in _sample(name, images, missing, rng):
            if missing > 0:
                chosen.append(image)
                missing -= counts[image]
        lists[shots] = chosen
    return lists


def _draw_coco(name: str, counts: Mapping[int, int], rng: random.Random) -> dict[int, list[int]]:
    """Whole images, each once, that add up to exactly K boxes."""
    images, chosen, total, lists = list(counts), list[int](), 0, {}
    for shots in SHOTS["coco"]:
        for _ in range(MAX_DRAWS):
            for image in _sample(name, images, shots, rng):
                if image not in chosen and total + counts[image] <= shots:
                    chosen.append(image)
                    total += counts[image]
            if total == shots:
                break
        else:
            raise DapeError(f"TFA's sampler finds no images with exactly {shots} of {name!r}.")
        lists[shots] = chosen.copy()
    return lists
