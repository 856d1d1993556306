"""Augmentation, batching and the feature cache."""

import itertools
import shutil
import signal
import sys

import numpy as np
import pytest
import torch
from builders import SMALL_VIT, config, random_model
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.testing import assert_close

from dape_d2 import DapeError
from dape_d2.data.dataset import make_annotation
from dape_d2.data.feature_cache import FeatureCache
from dape_d2.data.loader import TrainBatches, inference_batches, train_batches
from dape_d2.data.mapper import Mapper
from dape_d2.modeling import FrozenViT
from dape_d2.utils.files import cache_root


@pytest.fixture(scope="module")
def white_box(tmp_path_factory):
    pixels = np.zeros((90, 140, 3), np.uint8)
    pixels[20:60, 30:80] = 255
    Image.fromarray(pixels).save(file := tmp_path_factory.mktemp("image") / "box.png")
    annotations = [
        make_annotation([30, 20, 80, 60], 0),
        make_annotation([0, 0, 9, 9], 0, iscrowd=1),
    ]
    return {"file_name": str(file), "height": 90, "width": 140, "annotations": annotations}


@given(seed=st.integers(0, 10_000))
def test_boxes_follow_pixels_through_augmentation(white_box, seed):
    options = {"flip": True, "crop_sides": (70, 100), "sizes_before_crop": (100, 120)}
    mapper = Mapper(is_train=True, min_sizes=(60, 100), max_size=130, **options)
    result = mapper(white_box, seed)
    assert torch.equal(result["image"], mapper(white_box, seed)["image"])
    assert result["instances"].image_size == result["image"].shape[1:]
    ys, xs = (result["image"][0] > 127).nonzero().T
    expected = [[xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]] if len(xs) else []
    expected = torch.tensor(expected).float().view(-1, 4)
    assert_close(result["instances"].gt_boxes.tensor, expected, atol=1.5, rtol=0)


def test_unreadable_and_mismatched_images_are_named(white_box, tmp_path):
    mapper = Mapper(is_train=False, min_sizes=[50], max_size=99)
    with pytest.raises(DapeError, match=r"box\.png is 140x90 pixels"):
        mapper(white_box | {"width": 90, "height": 140})
    (broken := tmp_path / "broken.jpg").write_text("not an image")
    with pytest.raises(DapeError, match=r"broken\.jpg"):
        mapper(white_box | {"file_name": str(broken)})


@given(st.lists(st.booleans(), min_size=1, max_size=20), st.integers(0, 9), st.integers(0, 99))
def test_batches_resume_anywhere_and_divide_among_processes(groups, start, seed):
    def take(count, **options):
        batches = TrainBatches(groups=groups, batch_size=4, seed=seed, **options)
        return list(itertools.islice(batches, count))

    whole = take(60)
    assert take(5, start=start) == whole[start : start + 5]
    assert all(len({groups[index] for index, _ in batch}) == 1 for batch in whole)
    assert {index for batch in whole for index, _ in batch} == set(range(len(groups)))
    halves = [take(60, rank=rank, world_size=2) for rank in (0, 1)]
    assert [sorted(a + b) for a, b in zip(*halves)] == [sorted(batch) for batch in whole]


@pytest.fixture
def trunk_calls(monkeypatch):
    calls, extract = [], FrozenViT.extract
    monkeypatch.setattr(FrozenViT, "extract", lambda *args: calls.append(1) or extract(*args))
    return calls


def lite(*overrides):
    return config(*SMALL_VIT, *overrides, name="lite.yaml")


def logits(model, cfg, records):
    return torch.cat([model.predict(batch).logits for batch in inference_batches(cfg, records)])


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_results_are_the_same_with_and_without_the_cache(shapes, trunk_calls, precision):
    cfg, records = lite("MODEL.PRECISION", precision), shapes.records[:5]
    model = random_model(cfg)
    cold, warm = logits(model, cfg, records), logits(model, cfg, records)
    assert len(trunk_calls) == 5
    cfg.DATALOADER.FEATURE_CACHE_GB = 0.0
    assert torch.equal(cold, warm)
    assert torch.equal(cold, logits(model, cfg, records))


def test_trunk_sees_each_view_once(shapes, trunk_calls):
    cfg = lite("INPUT.MIN_SIZE_TRAIN", [64, 96], "INPUT.RANDOM_FLIP", "horizontal")
    mapper = Mapper.from_config(cfg, is_train=True)
    mapper.fill_cache(shapes.records[:3])
    assert len(trunk_calls) == 3 * 4
    for record, seed in itertools.product(shapes.records[:3], range(20)):
        mapper(record, seed)
    assert len(trunk_calls) == 3 * 4


def test_jobs_that_test_side_by_side_begin_on_different_images(shapes, monkeypatch):
    keys, records = [], shapes.records[:16]
    monkeypatch.setattr(FeatureCache, "get", lambda _, key, __: keys.append(key) or torch.ones(1))
    orders = []
    for _ in range(2):
        list(inference_batches(lite(), records))
        orders.append(keys[: len(records)])
        keys.clear()
    assert orders[0] != orders[1] and sorted(orders[0]) == sorted(orders[1])


def test_cache_respects_its_limit(shapes):
    cfg = lite("DATALOADER.FEATURE_CACHE_GB", 1e-5)
    for _ in range(2):
        assert sum(map(len, inference_batches(cfg, shapes.records[:6]))) == 6
    assert 0 < sum(file.stat().st_size for file in cache_root().rglob("*.*")) <= 1e4


def test_training_images_that_overflow_the_cache_leave_room_for_test_images(shapes, trunk_calls):
    Mapper.from_config(lite(), is_train=False)(shapes.records[0])
    (entry,) = cache_root().rglob("*.safetensors")
    cfg = lite("DATALOADER.FEATURE_CACHE_GB", 10.5 * entry.stat().st_size / 1e9)
    Mapper.from_config(cfg, is_train=True).fill_cache(shapes.records[5:])
    trunk_calls.clear()
    for _ in range(2):
        list(inference_batches(cfg, shapes.records[1:5]))
    assert len(trunk_calls) == 4


def test_cache_never_serves_damaged_or_stale_features(shapes, tmp_path):
    first, second = shapes.records[:2]
    record = first | {"file_name": shutil.copy(first["file_name"], tmp_path)}
    mapper = Mapper.from_config(lite(), is_train=False)
    expected = mapper(record)["features"]
    (entry,) = cache_root().rglob("*.safetensors")
    entry.write_bytes(entry.read_bytes()[:-10])
    assert torch.equal(mapper(record)["features"], expected)

    other_layer = Mapper.from_config(lite("MODEL.TIMM.OUT_INDICES", [0]), is_train=False)
    assert not torch.equal(other_layer(record)["features"], expected)
    shutil.copy(second["file_name"], record["file_name"])
    assert not torch.equal(mapper(record)["features"], expected)


@pytest.mark.skipif(sys.platform != "linux", reason="only there are workers forked")
def test_workers_leave_a_slurm_jobs_signal_to_their_parent(shapes, monkeypatch):
    monkeypatch.setattr(Mapper, "__call__", lambda *_: signal.getsignal(signal.SIGUSR2))
    batch = next(train_batches(config("DATALOADER.NUM_WORKERS", 1), shapes.records, seed=0))
    assert {*batch} == {signal.SIG_IGN}
