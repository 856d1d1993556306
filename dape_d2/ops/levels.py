import functools

import torch
from torch import Tensor


@functools.lru_cache(maxsize=1024)
def level_table(sides: tuple[int, ...], device: torch.device) -> Tensor:
    """(L, 3): each level's height, width and first token, from (h0, w0, h1, w1, ...).

    Cached, since a copy to a GPU would stall every layer.
    """
    shapes = torch.tensor(sides).view(-1, 2)
    areas = shapes.prod(1, keepdim=True)
    return torch.cat([shapes, areas.cumsum(0) - areas], dim=1).to(device)
