"""Seeded, nested sampling of exactly K boxes a class."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dape_d2.data.coco import to_coco
from dape_d2.data.dataset import Dataset, Record, xyxy
from dape_d2.errors import DapeError
from dape_d2.files import hash_values, to_json, write_json

FORMAT_VERSION = 1
SAMPLER = "exact"


def _is_usable(annotation: Record, record: Record) -> bool:
    """Whether a box can be a shot: a plain object with some area inside its image."""
    x0, y0, x1, y1 = xyxy(annotation)
    visible = max(x0, 0) < min(x1, record["width"]) and max(y0, 0) < min(y1, record["height"])
    return visible and not (annotation.get("difficult") or annotation.get("iscrowd"))


class ShotSampler:
    """A seed puts each class's boxes in a fixed order, image by image; the shots are the first K.

    The order comes from hashes of the seed, class name and image id. So it does not depend on K,
    the other classes, the order of the images, the machine or a library's random generator.
    """

    def __init__(self, pool: Dataset, root: Path) -> None:
        self.pool = pool
        self.root = root
        # class name -> record index -> indices of its usable annotations
        self._boxes: dict[str, dict[int, list[int]]] = {n: defaultdict(list) for n in pool.classes}
        for image, record in enumerate(pool.records):
            for index, annotation in enumerate(record["annotations"]):
                if _is_usable(annotation, record):
                    self._boxes[pool.classes[annotation["category_id"]]][image].append(index)

    def _choose(self, name: str, shots: int, seed: int) -> list[tuple[int, int]]:
        def rank(image: int, *more: int) -> str:
            return hash_values(seed, name, self.pool.records[image]["image_id"], *more)

        chosen = [
            (image, index)
            for image in sorted(self._boxes[name], key=rank)[:shots]
            for _, index in sorted((rank(image, i), i) for i in self._boxes[name][image])
        ]
        if len(chosen) < shots:
            raise DapeError(f"Cannot draw {shots} shots: {name!r} has {len(chosen)} usable boxes.")
        return chosen[:shots]

    def draw(self, classes: Sequence[str], shots: int, seed: int) -> dict[str, Any]:
        """The content of a shot file: COCO JSON with file names relative to `root`.

        Its `info` counts the objects of `classes` that the chosen images show without a label.
        """
        by_image = defaultdict(list)
        for image, index in sorted(
            pair for name in classes for pair in self._choose(name, shots, seed)
        ):
            by_image[image].append(self.pool.records[image]["annotations"][index])
        whole = [self.pool.records[image] for image in by_image]
        labelled = [r | {"annotations": kept} for r, kept in zip(whole, by_image.values())]
        content = to_coco(Dataset(self.pool.classes, labelled).select(classes), self.root)
        shown = Dataset(self.pool.classes, whole).select(classes).records
        content["info"] = {
            "format_version": FORMAT_VERSION,
            "sampler": SAMPLER,
            "shots": shots,
            "seed": seed,
            "unlabelled_objects": sum(len(r["annotations"]) for r in shown) - shots * len(classes),
        }
        return content


def write_shots(content: dict[str, Any], path: Path) -> None:
    """Write a shot file, but never over a file with other content."""
    if path.exists() and path.read_bytes() != to_json(content).encode():
        raise DapeError(
            f"{path} exists and holds something else. Remove it or choose another name."
        )
    write_json(path, content)
