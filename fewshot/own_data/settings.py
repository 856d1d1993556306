"""The settings that follow from a user's data: how large to show it, and how long to train."""

import math

import numpy as np

from dape_d2.data.dataset import Dataset, xyxy
from dape_d2.engine.tiling import MIN_TILES_ACROSS

PATCH = 14
# Images are shown so that the smallest class's usual object is this many tokens across...
OBJECT_TOKENS = 3.0
# ... but with a long side in this range. Time grows with its square, and more.
SIDES = (448, 784)
# Training shows the detector about this many tokens, whatever the images' size.
TOKEN_BUDGET = 4_000_000
# Queries for each class: at least this many, and this many for each object of a crowded image.
MIN_QUERIES, QUERIES_PER_OBJECT, MAX_QUERIES = 48, 2, 300


def settings_for(dataset: Dataset) -> list[str]:
    """Overrides of `adapt.yaml`."""
    sizes: dict[int, list[float]] = {}
    crowd = 1
    for record in dataset.records:
        labels = [annotation["category_id"] for annotation in record["annotations"]]
        crowd = max(crowd, *np.bincount(labels).tolist())
        for label, (x0, y0, x1, y1) in zip(labels, map(xyxy, record["annotations"])):
            side = math.sqrt(max(x1 - x0, 1) * max(y1 - y0, 1))
            sizes.setdefault(label, []).append(side / max(record["height"], record["width"]))
    wanted = OBJECT_TOKENS * PATCH / min(np.median(shares) for shares in sizes.values())
    side = PATCH * round(np.clip(wanted, *SIDES) / PATCH)
    shapes = np.sort([(record["height"], record["width"]) for record in dataset.records])
    # Only where objects would stay far too small do tiles repay their cost.
    tiles_across = wanted / side if wanted > MIN_TILES_ACROSS * side else 1
    tile = max(round(np.median(shapes[:, 1]) / tiles_across), SIDES[0])
    tokens = (side / PATCH) ** 2 * np.mean(shapes[:, 0] / shapes[:, 1])
    settings = {
        "INPUT.MIN_SIZE_TRAIN": [side],
        "INPUT.MAX_SIZE_TRAIN": side,
        "INPUT.MIN_SIZE_TEST": side,
        "INPUT.MAX_SIZE_TEST": side,
        "TEST.TILE_SIZE": tile,
        "MODEL.DAPE.NUM_QUERIES": min(max(QUERIES_PER_OBJECT * crowd, MIN_QUERIES), MAX_QUERIES),
        "ADAPT.MIN_ITER": round(TOKEN_BUDGET / tokens / 6),
    }
    return [str(part) for item in settings.items() for part in item]
