import json
import random
from collections import Counter
from pathlib import Path

import pytest
from builders import benchmark_of, config, write_coco, write_voc
from detectron2.data import DatasetCatalog, MetadataCatalog
from hypothesis import given
from hypothesis import strategies as st

import fewshot
from dape_d2 import DapeError
from dape_d2.data.catalog import load_dataset
from dape_d2.data.dataset import Dataset, data_root, make_annotation
from dape_d2.data.formats.coco import read_coco
from dape_d2.data.formats.voc import VOC_CLASSES
from fewshot.pipeline.sweep import Sweep
from fewshot.protocol import coco
from fewshot.protocol.published_shots import PublishedShots
from fewshot.protocol.registry import load_benchmark
from fewshot.protocol.shots import Request
from fewshot.protocol.tfa_sampler import TfaSampler

CLASSES = ("cat", "couch")


def pool(counts, family, **flags):
    """Image i shows `counts[i]` objects of each class."""
    records = [
        {"file_name": f"/data/{image}.jpg", "image_id": image, "height": 50, "width": 50}
        | {
            "annotations": [
                make_annotation([x, 0, 9, 9], c, **flags) for c in (0, 1) for x in range(n)
            ]
        }
        for image, n in enumerate(counts)
    ]
    return benchmark_of(Dataset(CLASSES, records), novel=("couch",), family=family)


def counted(content):
    names = {category["id"]: category["name"] for category in content["categories"]}
    return Counter(names[a["category_id"]] for a in content["annotations"])


def test_voc_lists_follow_one_stream_through_classes_and_steps():
    rng, lists = random.Random(3), TfaSampler(pool([2] * 40, "voc", difficult=1)).image_lists(3)
    for name in CLASSES:
        steps = [rng.sample(range(40), size) for size in (1, 1, 1, 2, 5)]
        # With two boxes an image, the steps of two and five stop after one and three.
        expected = [*steps[0], *steps[1], *steps[2], steps[3][0], *steps[4][:3]]
        assert [lists[name][k] for k in (1, 2, 3, 5, 10)] == [expected[:n] for n in (1, 2, 3, 4, 7)]


@given(st.lists(st.integers(0, 4), max_size=20), st.integers(1, 29))
def test_tfas_shots_are_k_boxes_from_nested_lists(counts, seed):
    counts = [*counts, *[1] * 40]
    for family in ("voc", "coco"):
        sampler, smaller = TfaSampler(pool(counts, family)), []
        for shots in (1, 2, 3, 5, 10):
            content = sampler.draw(Request(1, ["couch"], shots, seed))
            images = sampler.image_lists(seed)["couch"][shots]
            assert counted(content) == {"couch": shots}
            assert {i["file_name"] for i in content["images"]} <= {f"{i}.jpg" for i in images}
            assert images[: len(smaller)] == smaller
            assert family == "voc" or sum(counts[image] for image in set(images)) == shots
            smaller = images


def test_cocos_pools_follow_the_order_of_the_annotations(tmp_path):
    content = write_coco(
        file := tmp_path / "a.json", {f"{i}.jpg": [1] for i in range(40)}, {1: "a"}
    )
    file.write_text(json.dumps(content | {"annotations": content["annotations"][::-1]}))
    sampler = TfaSampler(benchmark_of(read_coco(file, Path()), family="coco"))
    assert sampler.image_lists(1)["a"][1] == random.Random(1).sample(range(39, -1, -1), 1)


@pytest.mark.parametrize(
    ("counts", "family", "shots", "seed", "cause"),
    [
        ([1] * 9, "voc", 1, 0, "--shots-from"),
        ([1] * 9, "voc", 4, 1, "not 4"),
        ([1] * 4, "voc", 1, 1, "needs 5 images of 'cat'"),
        ([2] * 40, "coco", 1, 1, "exactly 1 of 'cat'"),
    ],
)
def test_what_tfas_sampler_cannot_draw_is_refused(counts, family, shots, seed, cause):
    with pytest.raises(DapeError, match=cause):
        TfaSampler(pool(counts, family)).draw(Request(1, CLASSES, shots, seed))


def write(file, text):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text, encoding="utf-8-sig", newline="")


@pytest.mark.parametrize(
    ("family", "file", "seed", "given_folder"),
    [
        ("voc", "vocsplit/box_2shot_couch_train.txt", 0, ""),
        ("voc", "vocsplit/seed0/box_2shot_couch_train.txt", 0, "vocsplit"),
        ("voc", "vocsplit/seed7/box_2shot_couch_train.txt", 7, "vocsplit/seed7"),
        ("coco", "cocosplit/full_box_2shot_sofa_trainval.txt", 0, ""),
    ],
)
def test_lists_are_read_as_published(tmp_path, family, file, seed, given_folder):
    write(tmp_path / file, "/their/machine/3.jpg\r\nC:\\images\\1.jpg\r\n\r\n")
    sampler = PublishedShots(pool([1] * 5, family), tmp_path / given_folder)
    content = sampler.draw(Request(1, ["couch"], 2, seed))
    assert [image["file_name"] for image in content["images"]] == ["1.jpg", "3.jpg"]
    assert sampler.default_seeds(1) == [seed]


def test_a_folder_with_two_published_sets_is_ambiguous(tmp_path):
    for name in ("vocsplit", "voc_fewshot_split1"):
        (tmp_path / name).mkdir()
    with pytest.raises(DapeError, match="name one"):
        PublishedShots(pool([1], "voc"), tmp_path)


def test_a_repeated_image_is_kept_with_a_warning(tmp_path, caplog):
    write(tmp_path / "box_2shot_cat_train.txt", "3.jpg\n3.jpg\n")
    content = PublishedShots(pool([1] * 5, "voc"), tmp_path).draw(Request(1, ["cat"], 2, 0))
    assert [image["file_name"] for image in content["images"]] == ["3.jpg"] * 2
    assert [a["image_id"] for a in content["annotations"]] == [1, 2]
    assert "repeats an image" in caplog.text


@pytest.mark.parametrize(
    ("text", "classes", "seed", "cause"),
    [
        ("1.jpg", CLASSES, 0, r"box_1shot_couch_train\.txt is missing.*--shots-from"),
        ("1.jpg", ["cat"], 4, r"no seed 4, only \[0\]"),
        ("99.jpg", ["cat"], 0, "99 is not a training image"),
        ("0.jpg", ["cat"], 0, "none of its images shows a 'cat'"),
    ],
)
def test_bad_lists_are_named_with_the_cause(tmp_path, text, classes, seed, cause):
    write(tmp_path / "box_1shot_cat_train.txt", text)
    with pytest.raises(DapeError, match=cause):
        PublishedShots(pool([0, 1], "voc"), tmp_path).draw(Request(1, classes, 1, seed))


def test_tfas_coco_files_are_cut_to_k_and_joined_by_image(tmp_path):
    names = {17: "cat", 63: "couch"}
    for id_, name in names.items():
        write_coco(
            tmp_path / f"seed1/full_box_1shot_{name}_trainval.json", {"2.jpg": [id_] * 2}, names
        )
    content = PublishedShots(pool([3] * 5, "coco"), tmp_path).draw(Request(1, CLASSES, 1, 1))
    assert (len(content["images"]), counted(content)) == (1, {"cat": 1, "couch": 1})
    assert content["info"]["unlabelled_objects"] == 4


def test_meta_detrs_files_keep_their_counts_but_not_another_splits(tmp_path):
    images, names = {"1.jpg": [1, 1, 1], "2.jpg": [2]}, {1: "cat", 2: "couch"}
    write_coco(file := tmp_path / "voc_fewshot_split1/seed1/1shot.json", images, names)
    sampler = PublishedShots(pool([3] * 5, "voc"), tmp_path)
    assert counted(sampler.draw(Request(1, CLASSES, 1, 1))) == {"cat": 3, "couch": 1}
    assert len(sampler.draw(Request(1, ["couch"], 1, 1))["images"]) == 1
    write_coco(file, images, {1: "couch", 2: "cat"})
    with pytest.raises(DapeError, match="3 boxes of 'couch'"):
        sampler.draw(Request(1, CLASSES, 1, 1))


def test_a_sweep_refuses_shots_from_outside_its_training_images(tmp_path):
    folder, everything = data_root() / "coco", list(coco.NAMES)
    for part in ("train2017", "val2017"):
        file = folder / f"annotations/instances_{part}.json"
        write_coco(file, {f"{part}.jpg": everything}, coco.NAMES, folder / part)
    write_coco(tmp_path / "seed1/1shot.json", {"val2017.jpg": everything}, coco.NAMES)
    options = {"splits": [1], "shots": [1], "methods": ["finetune"], "preset": "tiny"}
    sweep = Sweep(benchmark=load_benchmark("coco17"), shots_from=tmp_path, out=tmp_path, **options)
    with pytest.raises(DapeError, match=r"val2017\.jpg, which is not a training image"):
        sweep.run()


@pytest.fixture
def named(request):
    """Loads a data set by TFA's name, from a small VOC and COCO."""
    objects = [(name, 0, 1, 1, 9, 9) for name in VOC_CLASSES]
    for year, part, count in ((2007, "trainval", 3), (2012, "trainval", 4), (2007, "test", 1)):
        images = {f"{year}{part}{i}": objects for i in range(count)}
        write_voc(data_root() / f"VOC{year}", part, images)
    write_coco(data_root() / "cocosplit/datasplit/5k.json", {"a.jpg": [1, 8, 9]}, coco.NAMES)

    def load(name, *overrides):
        fewshot.register_datasets(config("DATASETS.TRAIN", [name], *overrides))
        for catalog in (DatasetCatalog, MetadataCatalog):
            request.addfinalizer(lambda catalog=catalog: catalog.remove(name))
        return load_dataset(name)

    return load


@pytest.mark.parametrize(
    ("name", "last_class", "boxes"),
    [
        ("voc_2012_trainval_base1", "tvmonitor", 4 * 15),
        ("voc_2007_test_all2", "sofa", 20),
        ("voc_2007_trainval_all1_10shot_seed3", "sofa", 200),
        ("voc_2007_trainval_novel3_2shot_seed1", "sofa", 10),
        ("coco_test_novel", "tv", 2),
        ("coco14_test_all", "toothbrush", 3),
    ],
)
def test_tfas_data_set_names(named, name, last_class, boxes):
    dataset = named(name)
    assert dataset.classes[-1] == last_class
    assert sum(len(record["annotations"]) for record in dataset.records) == boxes


def test_seed_0_by_name_needs_the_published_files(named):
    with pytest.raises(DapeError, match="vocsplit"):
        named("voc_2007_trainval_novel1_1shot")
    for name in VOC_CLASSES:
        write(data_root() / f"vocsplit/box_1shot_{name}_train.txt", "2012trainval1.jpg")
    assert len(named("voc_2007_trainval_novel1_1shot").records) == 1
    assert (
        len(named("voc_2007_trainval_novel1_1shot_seed0", "ADAPT.RECORD_PER_BOX", True).records)
        == 5
    )


def test_folders_of_one_name_are_one_sampler_only_if_they_hold_the_same(tmp_path):
    for place, image in zip("abc", (1, 1, 2)):
        (folder := tmp_path / place / "shots").mkdir(parents=True)
        (folder / "box_1shot_cat_train.txt").write_text(f"{image}.jpg")
    a, b, c = (PublishedShots(pool([1] * 3, "voc"), tmp_path / p / "shots").name for p in "abc")
    assert a == b != c
