"""Building blocks for reading other projects' checkpoints."""

import re
from collections.abc import Sequence

from detectron2.data import MetadataCatalog
from torch import Tensor

Renames = Sequence[tuple[str, str]]

# Detectron2's ResNet with FPN -> `TimmFPN`.
RESNET_FPN: Renames = [
    (r"\.stem\.conv1\.", ".trunk.conv1."),
    *((rf"\.res{stage + 1}\.", f".trunk.layer{stage}.") for stage in range(1, 5)),
    (r"\.conv(\d)\.norm\.", r".bn\1."),
    (r"\.shortcut\.norm\.", ".downsample.1."),
    (r"\.shortcut\.", ".downsample.0."),
]
# Detectron2 stored these constants for a while, and batch norms count their steps.
NO_WEIGHTS = r"^pixel_(mean|std)$|\.cell_anchors\.|num_batches_tracked$"


def coco_classes(count: int) -> list[str]:
    """For a file that names no classes: eighty are COCO's, and any others are taken in order."""
    coco = MetadataCatalog.get("coco_2017_train").thing_classes
    return list(coco) if count == len(coco) else []


def rename(tensors: dict[str, Tensor], renames: Renames, unused: str = "$^") -> dict[str, Tensor]:
    """Drop the keys that match `unused`, and apply each rename to the result of the one before.

    The packed projections of a `self_attn` become those of our `self_attention`.
    """
    result = {}
    for key, tensor in tensors.items():
        if re.search(f"{unused}|{NO_WEIGHTS}", key):
            continue
        for pattern, replacement in renames:
            key = re.sub(pattern, replacement, key)
        key = key.replace(".self_attn.out_proj.", ".self_attention.output.")
        if packed := re.fullmatch(r"(.+)\.self_attn\.in_proj_(weight|bias)", key):
            for name, part in zip(("query_key", "value"), tensor.split(len(tensor) * 2 // 3)):
                result[f"{packed[1]}.self_attention.{name}.{packed[2]}"] = part
        else:
            result[key] = tensor
    return result
