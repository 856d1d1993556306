"""From the backbone's maps to levels of one width."""

from collections.abc import Sequence

from torch import Tensor, nn


class Neck(nn.Module):
    """Projects backbone maps to a common width and adds coarser levels by strided convolutions."""

    def __init__(self, in_channels: Sequence[int], dim: int, num_levels: int) -> None:
        super().__init__()
        extra_channels = [in_channels[-1], *[dim] * num_levels][: num_levels - len(in_channels)]
        self.lateral = nn.ModuleList(conv_norm(c, dim, kernel=1, stride=1) for c in in_channels)
        self.extra = nn.ModuleList(conv_norm(c, dim, kernel=3, stride=2) for c in extra_channels)

    def forward(self, maps: Sequence[Tensor]) -> list[Tensor]:
        levels = [project(x) for project, x in zip(self.lateral, maps)]
        x = maps[-1]
        for project in self.extra:
            x = project(x)
            levels.append(x)
        return levels


def conv_norm(in_channels: int, dim: int, kernel: int, stride: int) -> nn.Module:
    conv = nn.Conv2d(in_channels, dim, kernel, stride, padding=kernel // 2, bias=False)
    nn.init.xavier_uniform_(conv.weight)
    return nn.Sequential(conv, nn.GroupNorm(dim // 8, dim))
