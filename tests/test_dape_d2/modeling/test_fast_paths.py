import copy

import pytest
import timm
import torch
from timm.layers import freeze_batch_norm_2d
from torch.testing import assert_close
from torchvision.ops import FrozenBatchNorm2d

from dape_d2.modeling import layers
from dape_d2.modeling.folded_norm import fold_frozen_norms


def value_and_gradients(module, x):
    out = module(x)
    return out, *torch.autograd.grad(out.sin().sum(), list(module.parameters()))


@pytest.mark.parametrize("name", ["resnet18", "test_resnet"])
def test_folded_norms_equal_plain_ones(name):
    plain = freeze_batch_norm_2d(timm.create_model(name)).double()
    folded = fold_frozen_norms(copy.deepcopy(plain)).double()
    assert sum(type(module) is FrozenBatchNorm2d for module in folded.modules()) <= 1
    for buffer in plain.buffers():
        buffer.uniform_(0.5, 1.5)
    folded.load_state_dict(plain.state_dict())
    x = torch.randn(2, 3, 32, 32, dtype=torch.float64)
    assert_close(value_and_gradients(folded, x), value_and_gradients(plain, x))


def test_chunked_mlp_equals_the_whole_one(monkeypatch):
    mlp, x = layers.MLP(4, 10, 3).double(), torch.randn(2, 7, 4, dtype=torch.float64)
    expected, rows = value_and_gradients(mlp, x), []
    monkeypatch.setattr(layers, "MAX_CPU_ACTIVATIONS", 50)
    mlp.layers[0].register_forward_pre_hook(lambda _, args: rows.append(len(args[0])))
    assert_close(value_and_gradients(mlp, x), expected)
    assert rows == [5, 5, 4]
