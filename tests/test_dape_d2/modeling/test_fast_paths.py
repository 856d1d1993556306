import copy

import pytest
import timm
import torch
from builders import SMALL_VIT, config, image_input, random_model
from timm.layers import freeze_batch_norm_2d
from torch.testing import assert_close
from torchvision.ops import FrozenBatchNorm2d

from dape_d2.modeling import chunking, pooled_classifier
from dape_d2.modeling.deformable_attention import _softmax
from dape_d2.modeling.folded_norm import fold_frozen_norms
from dape_d2.modeling.layers import LayerNorm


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


def test_chunked_and_recomputed_model_equals_the_whole_one(monkeypatch):
    cfg = config(*SMALL_VIT, name="lite.yaml")
    model, batch = random_model(cfg).double().train(), [image_input(64, 96), image_input(80, 48)]

    def losses_and_gradients():
        torch.manual_seed(0)
        losses = model(batch)
        return losses, torch.autograd.grad(sum(losses.values()), list(model.parameters()))

    expected, rows = losses_and_gradients(), []
    monkeypatch.setattr(chunking, "MAX_CPU_ACTIVATIONS", 7 * cfg.MODEL.DAPE.FFN_DIM)
    monkeypatch.setattr(pooled_classifier, "PIECE_SIZE", 200)
    ffn = model.encoder.layers[0].ffn
    ffn.register_forward_pre_hook(lambda _, args: rows.append(len(args[0])))
    assert_close(losses_and_gradients(), expected)
    # 2 images of 30 + 9 + 4 tokens, in the forward pass and again in the backward one.
    assert sorted(rows) == [2] * 2 + [7] * 24


def test_layer_norm_sums_gradients_in_32_bits():
    norm = LayerNorm(8)
    norm(torch.randn(5000, 8).bfloat16()).sum().backward()
    assert norm.bias.grad.tolist() == [5000] * 8


@pytest.mark.parametrize("width", [1, 12, 16])
def test_softmax_of_short_rows(width):
    logits = (300 * torch.randn(5, width, dtype=torch.float64)).requires_grad_()
    assert_close(_softmax(logits), logits.softmax(-1))
    assert torch.autograd.gradcheck(_softmax, logits / 300)
