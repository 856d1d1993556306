import os
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from dape_d2.ops import deform_attn, deform_attn_reference


def make_inputs(shapes, batch=2, queries=5, heads=2, dim=32, points=3, dtype=torch.float64):
    layout = (batch, queries, heads, len(shapes), points)
    value = torch.randn(batch, sum(h * w for h, w in shapes), heads, dim, dtype=dtype)
    locations = 1.6 * torch.rand(*layout, 2, dtype=dtype) - 0.3  # some fall outside
    return [x.requires_grad_() for x in (value, locations, torch.rand(layout, dtype=dtype))]


def value_and_gradients(function, shapes, inputs):
    value, locations, weights = inputs
    out = function(value, shapes, locations, weights)
    upstream = torch.arange(out.numel(), dtype=torch.float64).sin().view(out.shape).to(out)
    return out, *torch.autograd.grad(out, inputs, upstream)


@given(
    shapes=st.lists(st.tuples(st.integers(1, 9), st.integers(1, 9)), min_size=1, max_size=4),
    batch=st.integers(1, 3),
    queries=st.integers(1, 7),
    heads=st.integers(1, 3),
    dim=st.sampled_from([5, 32]),
    points=st.integers(1, 4),
)
def test_kernel_matches_reference_in_value_and_gradient(shapes, batch, queries, heads, dim, points):
    inputs = make_inputs(shapes, batch, queries, heads, dim, points)
    expected = value_and_gradients(deform_attn_reference, shapes, inputs)
    assert_close(value_and_gradients(deform_attn, shapes, inputs), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_kernel_is_close_to_float64_reference(dtype):
    shapes = [(20, 30), (10, 15)]
    inputs = make_inputs(shapes, queries=200, dtype=torch.float32)
    inputs[0] = inputs[0].detach().to(dtype).requires_grad_()
    exact = [x.detach().double().requires_grad_() for x in inputs]
    expected = value_and_gradients(deform_attn_reference, shapes, exact)
    actual = value_and_gradients(deform_attn, shapes, inputs)
    assert actual[1].dtype == dtype
    for a, b in zip(actual, expected):
        assert_close(a.double(), b, rtol=max(1e-3, torch.finfo(a.dtype).eps), atol=1e-3)


@pytest.mark.parametrize("function", [deform_attn, deform_attn_reference])
@pytest.mark.parametrize(
    ("x", "y", "expected"),
    [(0.25, 0.25, 1), (0.75, 0.25, 2), (0.5, 0.5, 2.5), (1, 0.75, 2), (2, 2, 0)],
)
def test_pixel_centres_and_zero_padding(function, x, y, expected):
    value = torch.tensor([1.0, 2, 3, 4]).view(1, 4, 1, 1).expand(1, 4, 1, 32)
    location = torch.tensor([x, y], dtype=torch.float32).view(1, 1, 1, 1, 1, 2)
    assert function(value, [(2, 2)], location, torch.ones(1, 1, 1, 1, 1))[0, 0, 0] == expected


@pytest.mark.parametrize("bad", [float("nan"), float("inf"), -float("inf"), 1e30])
def test_wild_locations_read_and_write_nothing_out_of_bounds(bad):
    shapes = [(3, 4)]
    inputs = make_inputs(shapes, dtype=torch.float32)
    inputs[1].data[0] = bad
    actual = value_and_gradients(deform_attn, shapes, inputs)
    expected = value_and_gradients(deform_attn_reference, shapes, inputs)
    assert_close([x[1] for x in actual], [x[1] for x in expected], rtol=1e-4, atol=1e-4)


def test_result_does_not_depend_on_the_thread_count():
    shapes, threads = [(6, 7)], torch.get_num_threads()
    inputs = make_inputs(shapes, queries=50, dtype=torch.float32)
    expected = value_and_gradients(deform_attn, shapes, inputs)
    try:
        torch.set_num_threads(1)
        assert_close(value_and_gradients(deform_attn, shapes, inputs), expected, rtol=0, atol=0)
        assert torch.get_num_threads() == 1
    finally:
        torch.set_num_threads(threads)


def test_shapes_that_do_not_fit_are_refused():
    value, locations, weights = make_inputs([(3, 4)])
    with pytest.raises(ValueError, match="do not fit"):
        deform_attn(value, [(30, 4)], locations, weights)


def test_op_is_registered_correctly():
    value, locations, weights = make_inputs([(3, 4)], dtype=torch.float32)
    report = torch.library.opcheck(torch.ops.dape.deform_attn, (value, [3, 4], locations, weights))
    assert set(report.values()) == {"SUCCESS"}


DIGEST = """
import hashlib, torch
from dape_d2.ops import deform_attn

torch.manual_seed(0)
shapes = [(1, 48, 2, 32), (1, 99, 2, 1, 4, 2), (1, 99, 2, 1, 4)]
value, locations, weights = inputs = [torch.rand(shape, requires_grad=True) for shape in shapes]
out = deform_attn(value.bfloat16(), [(6, 8)], locations, weights)
for x in (out, *torch.autograd.grad(out.sin().sum(), inputs)):
    print(hashlib.sha256(x.detach().numpy()).hexdigest())
"""


@pytest.mark.slow
def test_first_run_equals_later_ones_that_load_the_compiled_kernel(tmp_path):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    fresh, cached = (
        subprocess.check_output([sys.executable, "-c", DIGEST], env=environment) for _ in range(2)
    )
    assert len(list(tmp_path.rglob("*.nbc"))) == 2
    assert fresh == cached
