"""A generated benchmark of coloured shapes. Its novel classes are unseen pairings of the two."""

from functools import partial
from pathlib import Path

import numpy as np
from filelock import FileLock
from PIL import Image, ImageDraw

from dape_d2.data.dataset import Dataset, Record, make_annotation
from dape_d2.data.formats.coco import read_coco, to_coco
from dape_d2.evaluation import voc07_average_precision
from dape_d2.utils.errors import DapeError
from dape_d2.utils.files import cache_root, hash_file, write_json, write_text

from .benchmark import Benchmark, Part, hold_out

COLOURS = {"red": (215, 50, 45), "green": (55, 185, 70), "blue": (55, 90, 225)}
SHAPES = ("disc", "square", "triangle")
CLASSES = tuple(f"{colour} {shape}" for colour in COLOURS for shape in SHAPES)
NOVEL = ("red triangle", "green disc", "blue square")
IMAGE_SIDE = 128
NUM_IMAGES = {"train": 1500, "test": 200}


def load_demo() -> Benchmark:
    # Named after this file, so that a changed generator never meets old images.
    root = cache_root() / f"demo-{hash_file(__file__)[:8]}"
    root.mkdir(parents=True, exist_ok=True)
    with FileLock(root / ".lock"):
        for seed, (part, count) in enumerate(NUM_IMAGES.items()):
            file, seal = root / f"{part}.json", root / f"{part}.sha256"
            if not _is_intact(file, seal):
                write_json(file, to_coco(generate(root / part, count, seed), root))
                write_text(seal, read_coco(file, root).fingerprint)
    return Benchmark(
        name="demo",
        root=root,
        train_part=Part(partial(read_coco, root / "train.json", root)),
        test_part=Part(partial(read_coco, root / "test.json", root)),
        splits={1: hold_out(CLASSES, NOVEL)},
        metric=voc07_average_precision,
        method="finetune",
        preset="tiny",
        num_seeds=3,
    )


def _is_intact(file: Path, seal: Path) -> bool:
    try:
        return seal.read_bytes() == read_coco(file, file.parent).fingerprint.encode()
    except (DapeError, OSError):
        return False


def generate(folder: Path, count: int, seed: int) -> Dataset:
    """Write `count` images of one to three shapes on a mottled background."""
    folder.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(seed)
    records = []
    for index in range(count):
        image, annotations = _draw_scene(rng)
        image.save(path := folder / f"{index:04}.jpg", quality=92)
        size = {"height": image.height, "width": image.width}
        records.append(
            {"file_name": str(path), "image_id": index, **size, "annotations": annotations}
        )
    return Dataset(CLASSES, records)


def _draw_scene(rng: np.random.Generator) -> tuple[Image.Image, list[Record]]:
    patches = rng.integers(70, 170, (6, 6, 1)) + rng.integers(-20, 20, (6, 6, 3))
    image = Image.fromarray(patches.astype(np.uint8)).resize((IMAGE_SIDE, IMAGE_SIDE))
    pen = ImageDraw.Draw(image)
    annotations: list[Record] = []
    for _ in range(3):
        width, height = (rng.integers(22, 52) * rng.uniform(0.85, 1.15, 2)).astype(int).tolist()
        x0, y0 = rng.integers((IMAGE_SIDE - width, IMAGE_SIDE - height)).tolist()
        x1, y1 = x0 + width, y0 + height
        boxes = (annotation["bbox"] for annotation in annotations)
        if any(
            x0 < right and left < x1 and y0 < low and top < y1 for left, top, right, low in boxes
        ):
            continue
        label = int(rng.integers(len(CLASSES)))
        colour, shape = CLASSES[label].split()
        fill = tuple((COLOURS[colour] + rng.integers(-25, 26, 3)).tolist())
        if shape == "triangle":
            pen.polygon([(x0, y1 - 1), (x1 - 1, y1 - 1), ((x0 + x1) // 2, y0)], fill)
        else:
            (pen.ellipse if shape == "disc" else pen.rectangle)((x0, y0, x1 - 1, y1 - 1), fill)
        annotations.append(make_annotation([x0, y0, x1, y1], label))
    return image, annotations
