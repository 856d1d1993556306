"""Against the published files themselves, which are not in this repository.

$DAPE_TEST_SHOTS names a data root with the annotations of VOC 2007 and 2012 and of some of COCO
2017, TFA's `vocsplit`, and Meta-DETR's `coco_fewshot` and `voc_fewshot_split*`.
"""

import json
import os
from collections import Counter
from itertools import product
from pathlib import Path

import pytest

from fewshot.protocol.published_shots import PublishedShots
from fewshot.protocol.registry import load_benchmark
from fewshot.protocol.shots import Request
from fewshot.protocol.tfa_sampler import SHOTS, TfaSampler


@pytest.fixture
def root(monkeypatch):
    if not (folder := os.environ.get("DAPE_TEST_SHOTS")):
        pytest.skip("set DAPE_TEST_SHOTS to test against the published shot files")
    monkeypatch.setenv("DETECTRON2_DATASETS", folder)
    return Path(folder)


def test_tfas_voc_lists_are_regenerated(root):
    sampler = TfaSampler(load_benchmark("voc"))
    for seed, name, shots in product(range(1, 30), sampler.pool.classes, SHOTS["voc"]):
        lines = (root / f"vocsplit/seed{seed}/box_{shots}shot_{name}_train.txt").read_text().split()
        drawn = [
            sampler.pool.records[i]["image_id"] for i in sampler.image_lists(seed)[name][shots]
        ]
        assert drawn == [Path(line).stem for line in lines]


def boxes(content):
    names = {category["id"]: category["name"] for category in content["categories"]}
    images = {image["id"]: Path(image["file_name"]).name for image in content["images"]}
    return Counter(
        (names[a["category_id"]], images[a["image_id"]], *a["bbox"]) for a in content["annotations"]
    )


@pytest.mark.parametrize(
    ("name", "pattern", "count"), [("voc", "voc_fewshot_*", 150), ("coco17", "coco_fewshot", 25)]
)
def test_meta_detrs_files_keep_every_box(root, name, pattern, count):
    files, benchmark = list(root.glob(f"{pattern}/seed*/*shot.json")), load_benchmark(name)
    assert len(files) == count
    for file in files:
        sampler = PublishedShots(benchmark, file.parents[1])
        folder, seed = file.parts[-3], int(file.parts[-2].removeprefix("seed"))
        split = int(folder[-1]) if name == "voc" else 1
        request = Request(split, benchmark.train.classes, int(file.stem.removesuffix("shot")), seed)
        assert boxes(sampler.draw(request)) == boxes(json.loads(file.read_bytes()))
