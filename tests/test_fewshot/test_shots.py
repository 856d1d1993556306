import hashlib
import json
from collections import Counter
from pathlib import Path

import pytest
from builders import benchmark_of
from hypothesis import given
from hypothesis import strategies as st

from dape_d2 import DapeError
from dape_d2.data.dataset import Dataset, make_annotation
from dape_d2.data.formats.coco import read_coco
from fewshot.protocol.exact_sampler import ExactSampler
from fewshot.protocol.shots import Request, write_shots

CLASSES = ("cat", "dog")


def pool(labels_by_image, **flags):
    records = [
        {
            "file_name": f"/data/{image}.jpg",
            "image_id": image,
            "height": 50,
            "width": 50,
            "annotations": [
                make_annotation([x, 0, x + 5, 5], label, **flags) for x, label in enumerate(labels)
            ],
        }
        for image, labels in enumerate(labels_by_image)
    ]
    return Dataset(CLASSES, records)


def draw(dataset, shots, seed, classes=CLASSES):
    return ExactSampler(benchmark_of(dataset)).draw(Request(1, classes, shots, seed))


def boxes(content):
    files = {image["id"]: image["file_name"] for image in content["images"]}
    names = {category["id"]: category["name"] for category in content["categories"]}
    return {
        (names[a["category_id"]], files[a["image_id"]], a["bbox"][0])
        for a in content["annotations"]
    }


@given(st.lists(st.lists(st.integers(0, 1), max_size=4), max_size=12), st.integers(0, 99))
def test_shots_are_exact_nested_and_independent_of_order_and_other_classes(labels, seed):
    dataset, smaller = pool([*labels, [0, 1] * 5]), set()
    for shots in (1, 2, 3, 5):
        chosen = boxes(draw(dataset, shots, seed))
        assert Counter(name for name, *_ in chosen) == {"cat": shots, "dog": shots}
        assert smaller < chosen
        smaller = chosen
    assert boxes(draw(Dataset(CLASSES, dataset.records[::-1]), 5, seed)) == chosen
    assert boxes(draw(dataset, 5, seed, ["dog"])) == {box for box in chosen if box[0] == "dog"}


def test_a_seed_means_the_same_shots_everywhere():
    dataset = pool([[0, 0, 0]] * 50)
    for seed in range(3):
        ranks = {
            image: hashlib.sha256(f'[{seed}, "cat", {image}]'.encode()).digest()
            for image in range(50)
        }
        ((_, file, x),) = boxes(draw(dataset, 1, seed, ["cat"]))
        first = min(ranks, key=ranks.get)
        assert file == f"{first}.jpg"
        texts = [f'[{seed}, "cat", {first}, {box}]'.encode() for box in range(3)]
        assert x == min(range(3), key=lambda box: hashlib.sha256(texts[box]).digest())


def test_objects_beyond_k_are_counted_but_not_stored(tmp_path):
    write_shots(draw(pool([[0, 0, 0]]), 2, 0, ["cat"]), file := tmp_path / "shots.json")
    assert json.loads(file.read_text())["info"]["unlabelled_objects"] == 1
    (record,) = read_coco(file, Path("/moved")).records
    assert (record["file_name"], len(record["annotations"])) == ("/moved/0.jpg", 2)


@pytest.mark.parametrize(("flags", "count"), [({}, 2), ({"difficult": 1}, 0), ({"iscrowd": 1}, 0)])
def test_too_few_boxes_names_the_class_and_its_count(flags, count):
    with pytest.raises(DapeError, match=f"'dog' has {count} usable"):
        draw(pool([[1, 0], [1]], **flags), 3, 0, ["dog"])


def test_a_different_shot_file_is_not_overwritten(tmp_path):
    dataset, file = pool([[0, 1]] * 9), tmp_path / "shots.json"
    for _ in range(2):
        write_shots(draw(dataset, 1, 0), file)
    with pytest.raises(DapeError, match="exists"):
        write_shots(draw(dataset, 2, 0), file)
    assert json.loads(file.read_text())["info"]["shots"] == 1
