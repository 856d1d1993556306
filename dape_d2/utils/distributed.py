"""What makes several processes compute exactly what one would on their joint batch.

Process r of W holds the images r, r + W, r + 2W, ... of that batch, and all draw from the same
random stream. Every process must make each of these calls; alone, they cost nothing.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from detectron2.utils import comm
from torch import Tensor, nn
from torch.nn import functional as F

from .precision import widen


def largest(*sizes: int) -> list[int]:
    """Each size's maximum over the processes."""
    return [max(column) for column in zip(*comm.all_gather(sizes))]


def pad_like_others(maps: Tensor) -> Tensor:
    """Pad (B, C, H, W) maps to the joint batch's height and width: norms see the padding too."""
    height, width = (n - own for n, own in zip(largest(*maps.shape[2:]), maps.shape[2:]))
    return F.pad(maps, (0, width, 0, height)) if height or width else maps


def joint_index(index: int) -> int:
    """Where this process's image stands in the joint batch."""
    return index * comm.get_world_size() + comm.get_rank()


def rand_by_image(shape: Sequence[int], like: Tensor) -> Tensor:
    """Uniform (B, ...) noise: this process's rows of the joint batch's."""
    count = comm.get_world_size()
    noise = torch.rand(shape[0] * count, *shape[1:], dtype=like.dtype, device=like.device)
    return noise[comm.get_rank() :: count]


def seeded_by_image[T](images: Iterable[T]) -> Iterator[T]:
    """Give each image a random stream of its own, for draws whose number depends on the image."""
    seed = int(torch.randint(2**31, ()))
    for index, image in enumerate(images):
        torch.manual_seed(seed + 1 + joint_index(index))
        yield image
    torch.manual_seed(seed)


def gather_rows(rows: Tensor) -> Tensor:
    """All processes' (n, ...) rows, for a loss that each of them then computes in full."""
    if (count := comm.get_world_size()) == 1:
        return rows
    parts = [part.to(rows.device) for part in comm.all_gather(rows.detach().cpu())]
    # Gradients are averaged over processes, and only this one has these rows'.
    parts[comm.get_rank()] = rows.detach() + count * (rows - rows.detach())
    return torch.cat(parts)


class _Total(torch.autograd.Function):
    """The sum over the processes. So is its gradient."""

    @staticmethod
    def forward(_: Any, x: Tensor) -> Tensor:
        torch.distributed.all_reduce(total := x.clone(memory_format=torch.contiguous_format))
        return total

    @staticmethod
    def backward(_: Any, *grads: Tensor) -> Tensor:
        return _Total.apply(*grads)


class JointBatchNorm(nn.BatchNorm2d):
    """Trains on the joint batch's statistics. PyTorch's `SyncBatchNorm` needs GPUs."""

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return super().forward(x)
        wide, count = widen(x), x[:, 0].numel() * comm.get_world_size()
        mean = _Total.apply(wide.sum((0, 2, 3))) / count
        centred = wide - mean[:, None, None]
        variance = _Total.apply(centred.square().sum((0, 2, 3))) / count
        with torch.no_grad():
            self.get_buffer("num_batches_tracked").add_(1)
            for name, value in (("mean", mean), ("var", variance * count / (count - 1))):
                self.get_buffer(f"running_{name}").lerp_(value, self.momentum or 0.0)
        scale = self.weight * (variance + self.eps).rsqrt()
        return (centred * scale[:, None, None] + self.bias[:, None, None]).to(x.dtype)


def share_batch_norms(model: nn.Module) -> None:
    """With several processes, turn the model's batch norms into `JointBatchNorm`s."""
    if comm.get_world_size() == 1:
        return
    for name, norm in list(model.named_modules()):
        if type(norm) is nn.BatchNorm2d:
            joint = JointBatchNorm(norm.num_features, norm.eps, norm.momentum)
            for key, tensor in norm.state_dict(keep_vars=True).items():
                setattr(joint, key, tensor)
            model.set_submodule(name, joint)
