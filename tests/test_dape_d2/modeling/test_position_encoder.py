import itertools
import math

import pytest
import torch
from builders import random_boxes, randomise
from torch.testing import assert_close

from dape_d2.modeling.decoder import SelfAttention
from dape_d2.modeling.denoising import PUBLIC
from dape_d2.modeling.position_encoder import (
    LowRankPositionEncoder,
    embed,
    frozen_term,
    relative_geometry,
)

FREQUENCIES = torch.tensor([100 / 10_000 ** (2 * k / 16) for k in range(8)], dtype=torch.float64)


def test_embedding_of_a_difference_factorises():
    """Equations 12-17."""
    a, b = random_boxes(6), random_boxes(7)
    e_a, e_b = embed(a).view(6, 4, 8, 2), embed(b).view(7, 4, 8, 2)
    angles = (a[:, None] - b[None])[..., None] * FREQUENCIES
    # The transpose of equation 18, which as printed gives -sin.
    rotation = torch.tensor([[0.0, 1], [-1, 0]], dtype=torch.float64)
    assert_close(torch.einsum("inkc,jnkc->ijnk", e_a, e_b), angles.cos())
    assert_close(torch.einsum("inkc,jnkc->ijnk", e_a @ rotation, e_b), angles.sin())


def test_low_rank_form_can_equal_any_dense_fourier_series():
    """Equation 19 at full rank against equation 11, with G = g_A(b_i) - g_B(b_j)."""
    heads = 3
    encoder = LowRankPositionEncoder(heads, rank=64, use_frozen_term=False).double()
    for side in (encoder.row_factor, encoder.column_factor):
        randomise(side.geometry)
    w_sin, w_cos = torch.randn(2, heads, 32, dtype=torch.float64)
    blocks = [
        torch.block_diag(*(torch.tensor([[c, -s], [s, c]]) for s, c in zip(sines, cosines)))
        for sines, cosines in zip(w_sin, w_cos)
    ]
    encoder.row_factor.projection.weight.data = torch.cat(blocks)
    encoder.column_factor.projection.weight.data = torch.eye(64).double().repeat(heads, 1)

    rows, columns = random_boxes(2, 5), random_boxes(2, 5)
    g_a, g_b = encoder.row_factor.geometry(rows), encoder.column_factor.geometry(columns)
    geometry = g_a.relu()[:, :, None] - g_b.relu()[:, None]
    angles = (geometry[..., None] * FREQUENCIES).flatten(3)
    dense = (angles.sin() @ w_sin.T + angles.cos() @ w_cos.T).permute(0, 3, 1, 2)
    row_factors, column_factors = encoder(rows, columns).factors
    assert_close(row_factors @ column_factors.mT, dense)


def test_frozen_term_is_the_channel_mean_of_the_full_encoding():
    rows, columns = random_boxes(1, 4), random_boxes(1, 4)
    expected = torch.zeros(1, 4, 4, dtype=torch.float64)
    for i, j in itertools.product(range(4), repeat=2):
        (x, y, w, h), (x2, y2, w2, h2) = rows[0, i].tolist(), columns[0, j].tolist()
        w, h, w2, h2 = (side + 1e-5 for side in (w, h, w2, h2))
        ratios = [1 + abs(x - x2) / w, 1 + abs(y - y2) / h, w / w2, h / h2]
        angles = [math.log(ratio) * f for ratio in ratios for f in FREQUENCIES.tolist()]
        expected[0, i, j] = sum(math.sin(a) + math.cos(a) for a in angles) / 64
    assert_close(frozen_term(rows, columns), expected)
    assert_close(embed(relative_geometry(rows, columns)).mean(-1), expected)


@pytest.mark.parametrize("masked", [False, True])
def test_attention_with_factors_equals_the_dense_form(masked):
    """Equations 9, 10 and 19, in value and gradient."""
    layer = randomise(SelfAttention(16, num_heads=2)).double()
    encoder = randomise(LowRankPositionEncoder(2, rank=4)).double()
    x, position = torch.randn(2, 2, 6, 16, dtype=torch.float64)
    bias = encoder(random_boxes(2, 6), random_boxes(2, 6))
    groups = torch.tensor([0, 0, PUBLIC, PUBLIC, PUBLIC, PUBLIC]) if masked else None

    query, key, value = (
        part.view(2, 6, 2, 8).transpose(1, 2)
        for part in (*layer.query_key(x + position).chunk(2, -1), layer.value(x))
    )
    logits = query @ key.mT / math.sqrt(8) + bias.factors[0] @ bias.factors[1].mT
    logits = logits + embed(relative_geometry(*bias.frozen)).mean(-1)[:, None]
    if masked:
        logits[..., 2:, :2] = -math.inf
    expected = layer.norm(x + layer.output((logits.softmax(-1) @ value).transpose(1, 2).flatten(2)))

    actual = layer(x, position, bias, groups)
    assert_close(actual, expected)
    parameters = [*layer.parameters(), *encoder.parameters()]
    ours, dense = (
        torch.autograd.grad(out.sin().sum(), parameters, retain_graph=True)
        for out in (actual, expected)
    )
    assert_close(ours, dense)
