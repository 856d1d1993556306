"""How the memory that one self-attention layer keeps for backward grows with the queries."""

from collections.abc import Sequence
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import nn

from ..modeling.decoder import SelfAttention
from ..modeling.denoising import PUBLIC
from ..modeling.position_encoder import LowRankPositionEncoder, RelationEncoder
from ..utils.files import write_figure

QUERIES = (300, 600, 900, 1500, 2100, 3000)
DIM, HEADS, RANK = 256, 8, 16


def stored_bytes(encoder: nn.Module, num_queries: int) -> int:
    """What a forward pass with denoising groups allocates, and holds while its output lives."""
    layer, x = SelfAttention(DIM, HEADS), torch.randn(1, num_queries, DIM)
    rows, columns = torch.rand(2, 1, num_queries, 4)
    groups = torch.arange(num_queries).clamp(max=3) + PUBLIC
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        out = layer(x, x, encoder(rows, columns), groups)
    del out
    return sum(event.self_cpu_memory_usage for event in profile.events())


def plot_stored_memory(path: Path, queries: Sequence[int] = QUERIES) -> dict[str, list[float]]:
    """Draw and return the MiB that LRPE and the full encoding keep, for each number of queries."""
    encoders = {
        "Full relation encoding": RelationEncoder(HEADS),
        "LRPE": LowRankPositionEncoder(HEADS, RANK),
    }
    curves = {
        name: [stored_bytes(encoder, count) / 2**20 for count in queries]
        for name, encoder in encoders.items()
    }
    figure = Figure(figsize=(5.5, 3.6), layout="constrained")
    axes = figure.subplots()
    for name, sizes in curves.items():
        axes.loglog(queries, sizes, "o-", label=name)
    axes.set(xlabel="Queries", ylabel="MiB kept for backward, one layer")
    axes.set_xticks(queries, map(str, queries))
    axes.set_xticks([], minor=True)
    axes.legend()
    write_figure(path, figure)
    return curves
