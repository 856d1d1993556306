"""The inputs that every system is measured on."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from detectron2.structures import BitMasks, Boxes, Instances

from ...data.dataset import Record
from ...modeling.pyramid import Pyramid
from ...utils.precision import resolve_precision

NUM_CLASSES = 80
# One repetition of the thing measured.
Job = Callable[[], object]


@dataclass(frozen=True, kw_only=True)
class Workload:
    height: int
    width: int
    batch: int
    objects: int
    device: str

    def precisions(self, task: str) -> list[str]:
        faster = [] if task == "attention" else [resolve_precision("auto", self.device)]
        return [*dict.fromkeys(["fp32", *faster])]

    def inputs(self, masks: bool = False) -> list[Record]:
        """A batch of random images and boxes in Detectron2's format, the same on every call."""
        rng, size = torch.Generator().manual_seed(0), (self.height, self.width)
        inputs = []
        for index in range(self.batch):
            corner, sides = 0.5 * torch.rand(2, self.objects, 2, generator=rng)
            boxes = Boxes(torch.cat([corner, corner + sides.clamp(min=0.02)], dim=1))
            boxes.scale(self.width, self.height)
            classes = torch.randint(NUM_CLASSES, (self.objects,), generator=rng)
            instances = Instances(size, gt_boxes=boxes, gt_classes=classes)
            if masks:
                instances.gt_masks = BitMasks(torch.zeros(self.objects, *size))
                for mask, (x0, y0, x1, y1) in zip(instances.gt_masks.tensor, boxes.tensor.long()):
                    mask[y0:y1, x0:x1] = True
            inputs.append(
                {
                    "file_name": f"random image {index}",
                    "image": torch.randint(256, (3, *size), generator=rng, dtype=torch.uint8),
                    "instances": instances,
                }
            )
        return inputs

    def attention(self, op: Callable[..., torch.Tensor]) -> Job:
        """Forward and backward of one encoder layer's `op(value, shapes, locations, weights)`."""
        torch.manual_seed(0)
        shapes = [(-(-self.height // s), -(-self.width // s)) for s in (8, 16, 32, 64)]
        like = torch.zeros((), device=self.device)
        pyramid = Pyramid.of(shapes, [(1, 1)] * self.batch, (1, 1), like)
        layout = (*pyramid.centres.shape[:2], 8, len(shapes), 4)
        # Samples lie a few pixels from their token, as in a real encoder.
        pixel = 1 / like.new_tensor(shapes).flip(-1)[:, None]
        offsets = 3 * pixel * torch.randn(*layout, 2, device=self.device)
        locations = (pyramid.centres[:, :, None, None, None] + offsets).requires_grad_()
        value = torch.randn(*layout[:3], 32, device=self.device, requires_grad=True)
        weights = torch.rand(layout, device=self.device, requires_grad=True)
        inputs = (value, locations, weights)
        return lambda: torch.autograd.grad(op(value, shapes, locations, weights).sum(), inputs)
