"""Attention that a trained vision transformer can switch to without further training.

A token attends to all tokens near it, and to a regular sample of the rest, each of which stands for
its neighbours. Each block takes another sample, so that their errors average out.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ..utils.tracing import is_exporting
from .layers import attention

# The keys reach this many tokens past a window. One in STRIDE x STRIDE of the others is sampled.
HALO, STRIDE = 2, 3
# On a CPU, the keys of this many windows stay in the cache.
WINDOWS_AT_ONCE = 3


class Windows(NamedTuple):
    """A grid of tokens, row by row, behind `prefix` tokens that see and are seen by all."""

    height: int
    width: int
    side: int
    prefix: int

    def attend(self, query: Tensor, key: Tensor, value: Tensor, block: int) -> Tensor:
        """On (B, T, heads, C) tensors."""
        images = zip(query.unbind(), key.unbind(), value.unbind())
        return torch.stack([self._attend(*image, block) for image in images])

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, block: int) -> Tensor:
        parts = [self._plan(block, query.device)]
        if query.is_cpu and not is_exporting():
            parts = [*zip(*(x.split(WINDOWS_AT_ONCE) for x in parts[0]))]
        windows = []
        for queries, keys, bias in parts:
            own = _gathered(query, queries), _gathered(key, keys), _gathered(value, keys)
            mixed = attention(*own, bias.to(query)[:, None, None])
            windows.append(mixed.transpose(1, 2).flatten(0, 1))
        columns = (self.width + self.side - 1) // self.side
        y, x = (torch.arange(n, device=query.device) for n in (self.height, self.width))
        window = y[:, None] // self.side * columns + x // self.side
        place = (window * self.side + y[:, None] % self.side) * self.side + x % self.side
        # The fused kernel rounds a lone query differently with each number of threads.
        logits = (query[: self.prefix, None] * key).sum(-1, keepdim=True) * key.shape[-1] ** -0.5
        first = (logits.softmax(1) * value).sum(1).to(windows[0])
        rest = torch.cat(windows).index_select(0, place.flatten())
        return torch.cat([first, rest])

    def _plan(self, block: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
        """Each window's (n, Q) queries and (n, K) keys, and the log of each key's weight."""
        rows = self._along(self.height, block % STRIDE, device)
        columns = self._along(self.width, block // STRIDE % STRIDE, device)

        pairs = [(y[:, None, :, None], x[None, :, None]) for y, x in zip(rows, columns)]
        queries, near, far = (_by_window(self.prefix + y * self.width + x) for y, x in pairs[:3])
        is_near, is_far, is_both = (_by_window(y & x) for y, x in pairs[3:])
        prefix = torch.arange(self.prefix, device=device).expand(near.shape[0], -1)
        weights = (
            torch.where(is_near, 0.0, -torch.inf),
            torch.where(is_far & ~is_both, 2 * math.log(STRIDE), -torch.inf),
        )
        bias = F.pad(torch.cat(weights, dim=1), (self.prefix, 0))
        return queries, torch.cat([prefix, near, far], dim=1), bias

    def _along(self, size: int, phase: int, device: torch.device) -> list[Tensor]:
        """On one axis, a row a window: its queries, near keys and sampled keys; whether each near
        and each sampled key exists; and whether a sampled one is also near.
        """
        starts = self.side * torch.arange((size + self.side - 1) // self.side, device=device)
        near = starts[:, None] + torch.arange(-HALO, self.side + HALO, device=device)
        far = phase + STRIDE * torch.arange((size + STRIDE - 1) // STRIDE, device=device)
        far = far.expand(near.shape[0], -1)
        places = [x.clamp(0, size - 1) for x in (near[:, HALO:-HALO], near, far)]
        both = (far >= near[:, :1]) & (far <= near[:, -1:])
        return [*places, places[1] == near, places[2] == far, both]


def _by_window(x: Tensor) -> Tensor:
    """(windows down, windows across, rows, columns) -> (n, K)."""
    return x.flatten(2).flatten(0, 1)


def _gathered(x: Tensor, index: Tensor) -> Tensor:
    """(T, heads, C) and (n, K) -> (n, heads, K, C)."""
    return x.index_select(0, index.flatten()).unflatten(0, index.shape).transpose(1, 2)
