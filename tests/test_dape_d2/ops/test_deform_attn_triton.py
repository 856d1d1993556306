"""On a GPU these run the real kernels; elsewhere, Triton's interpreter (see conftest.py)."""

import os
import subprocess
import sys

import pytest
import torch
from builders import DEVICE
from torch.testing import assert_close

from dape_d2.ops import deform_attn, deform_attn_reference
from dape_d2.ops.deform_attn import KERNELS, _triton_kernels

pytest.importorskip("triton")
pytestmark = pytest.mark.device
SHAPES = [(5, 7), (1, 3)]

COMPILE = """
import torch, triton
from triton.backends.compiler import GPUTarget
from dape_d2.ops.deform_attn_triton import _constants, _kernel

for dtype, backward in [("fp32", False), ("bf16", True), ("fp16", False)]:
    constants = _constants(torch.empty(1, 1, 8, 32), torch.empty(1, 1, 8, 4, 4), backward)
    special = {"value": "*" + dtype, "levels": "*i64", "queries": "i32", "tokens": "i32"}
    special |= dict.fromkeys(constants, "constexpr")
    signature = {name: special.get(name, "*fp32") for name in _kernel.arg_names}
    source = triton.compiler.ASTSource(_kernel, signature, constants)
    ptx = triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["ptx"]
    print("atom.global" in ptx or "red.global" in ptx)
"""


@pytest.mark.parametrize(
    ("dtype", "dim", "queries"),
    [
        (torch.float32, 32, 40),
        (torch.float32, 5, 1),
        (torch.float32, 256, 9),
        (torch.bfloat16, 8, 9),
        (torch.float16, 8, 9),
    ],
)
def test_kernels_match_the_reference_in_value_and_gradient(dtype, dim, queries, monkeypatch):
    monkeypatch.setitem(KERNELS, DEVICE, _triton_kernels)
    layout = (2, queries, 2, len(SHAPES), 2)
    value = torch.randn(2, 38, 2, dim).to(dtype)
    inputs = [value, 1.6 * torch.rand(*layout, 2) - 0.3, torch.rand(layout)]
    upstream = torch.randn(2, queries, 2 * dim)

    ours = [x.to(DEVICE, copy=True).requires_grad_() for x in inputs]
    out = torch.ops.dape.deform_attn(ours[0], [5, 7, 1, 3], *ours[1:])
    actual = (out, *torch.autograd.grad(out, ours, upstream.to(DEVICE)))
    exact = [x.double().requires_grad_() for x in inputs]
    out = deform_attn_reference(exact[0], SHAPES, *exact[1:])
    expected = (out, *torch.autograd.grad(out, exact, upstream.double()))

    assert actual[1].dtype == dtype
    for a, b in zip(actual, expected):
        tolerance = max(1e-4, torch.finfo(a.dtype).eps)
        assert_close(a.cpu().double(), b, rtol=tolerance, atol=1e-4)


def test_wild_locations_read_as_zero(monkeypatch):
    monkeypatch.setitem(KERNELS, DEVICE, _triton_kernels)
    locations = torch.tensor([torch.nan, torch.inf, -torch.inf, 1e30, 0.5], device=DEVICE)
    locations = locations.view(1, 5, 1, 1, 1, 1).expand(1, 5, 1, 1, 1, 2)
    value, weights = torch.ones(1, 4, 1, 2, device=DEVICE), torch.ones(1, 5, 1, 1, 1, device=DEVICE)
    assert deform_attn(value, [(2, 2)], locations, weights)[0, :, 0].tolist() == [0, 0, 0, 0, 1]


def test_kernels_compile_for_an_h100_and_only_backward_needs_atomics(tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    result = subprocess.run(
        [sys.executable, "-c", COMPILE], env=environment, capture_output=True, text=True
    )
    assert result.stdout.split() == ["False", "True", "False"], result.stderr
