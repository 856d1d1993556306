import pickle

import pytest
import torch
from builders import SMALL_VIT, config
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from dape_d2 import DapeError
from dape_d2.modeling import FrozenViT
from dape_d2.modeling.int8 import AFTER_GELU, SIGNED, Int8Linear, has_int8
from dape_d2.modeling.window_attention import Windows

on_x86 = pytest.mark.skipif(not has_int8("cpu"), reason="for x86")


def backbone(*overrides):
    return FrozenViT(config(*SMALL_VIT, *overrides, name="lite.yaml"))


@given(*[st.integers(1, 13)] * 2, st.integers(1, 6), st.integers(0, 3), st.integers(0, 11))
def test_windows_weigh_each_pair_as_described(height, width, side, prefix, block):
    cells = [(y, x) for y in range(height) for x in range(width)]
    weights = torch.ones(prefix + len(cells), prefix + len(cells)).double()
    for i, own in enumerate(cells, prefix):
        for j, (y, x) in enumerate(cells, prefix):
            if not all(-2 <= b - a // side * side < side + 2 for a, b in zip(own, (y, x))):
                weights[i, j] = 9 * ((y % 3, x % 3) == (block % 3, block // 3 % 3))
    query, key, value = torch.randn(3, 2, len(weights), 2, 4).double()
    shares = weights * (torch.einsum("bqhc,bkhc->bhqk", query, key) / 2).exp()
    expected = torch.einsum("bhqk,bkhc->bqhc", shares / shares.sum(-1, keepdim=True), value)
    found = Windows(height, width, side, prefix).attend(query, key, value, block)
    assert_close(found, expected, atol=1e-6, rtol=0)


def test_a_window_that_holds_the_image_changes_nothing():
    image = torch.rand(3, 70, 100) * 255
    whole, small = (backbone("MODEL.TIMM.WINDOW", side).extract(image) for side in (8, 1))
    assert_close(whole, plain := backbone().extract(image), atol=5e-3, rtol=0)
    assert not torch.equal(small, plain)


@on_x86
@pytest.mark.parametrize("zero", [SIGNED, AFTER_GELU])
def test_int8_is_near_float_for_tokens_of_any_size(zero):
    layer, sizes = torch.nn.Linear(96, 40, bias=False), torch.logspace(-4, 4, 9)[:, None]
    x = torch.randn(2, 9, 96) * sizes
    x = x.relu() if zero == AFTER_GELU else x
    assert_close(Int8Linear(layer, zero)(x) / sizes, layer(x) / sizes, atol=0.04, rtol=0)
    assert not Int8Linear(layer, zero)(torch.zeros(1, 96)).any()


@on_x86
def test_the_largest_products_do_not_overflow():
    torch.nn.init.ones_((layer := torch.nn.Linear(64, 16)).weight)
    assert_close(Int8Linear(layer, SIGNED)(x := torch.ones(4, 64)), layer(x))


@on_x86
def test_int8_features_are_the_same_on_any_number_of_threads():
    fast, before = (
        backbone("MODEL.TIMM.INT8", True, "MODEL.TIMM.WINDOW", 4),
        torch.get_num_threads(),
    )
    image, found = torch.rand(3, 150, 233) * 255, []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            found.append(fast.extract(image))
    finally:
        torch.set_num_threads(before)
    assert torch.equal(*found)


@on_x86
def test_an_int8_backbone_can_be_pickled():
    fast, image = backbone("MODEL.TIMM.INT8", True), torch.rand(3, 50, 60) * 255
    assert torch.equal(pickle.loads(pickle.dumps(fast)).extract(image), fast.extract(image))


@pytest.mark.parametrize("side", [-1, 448])
def test_an_impossible_window_is_refused(side):
    with pytest.raises(DapeError, match="WINDOW"):
        backbone("MODEL.TIMM.WINDOW", side)


@on_x86
def test_each_mode_has_its_own_cached_features():
    modes = [[], ["MODEL.TIMM.INT8", True], ["MODEL.TIMM.WINDOW", 4]]
    assert len({backbone(*mode).fingerprint for mode in modes}) == 3
