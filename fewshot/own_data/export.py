"""A model as one ONNX file, with its backbone and its prototypes."""

import importlib.util
import json
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torchvision.ops import box_iou

from dape_d2.predict.duplicates import rival_classes
from dape_d2.predict.predictor import Predictor
from dape_d2.utils.errors import DapeError
from dape_d2.utils.files import atomic_path, require_new

from ..config import load_model_config
from ..methods.class_maps import ClassMaps
from ..methods.class_maps.encoder import survivors

OPSET = 18
# How long a chain of boxes of rival classes the graph resolves.
RIVAL_ROUNDS = 8


class _ResizeByProducts(TorchFunctionMode):
    """The backbone's position embedding without an antialiased Resize, which TensorRT lacks."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.interpolate and kwargs.get("antialias") and kwargs["mode"] == "bicubic":
            down, across = map(_cubic_weights, args[0].shape[2:], kwargs["size"])
            return down @ args[0] @ across.T
        return func(*args, **kwargs)


def _cubic_weights(old: int, new: int) -> Tensor:
    """(new, old): Keys' kernel with a = -1/2, widened where it shrinks."""
    step = old / torch.ones(new).sum()
    centres = (torch.arange(new)[:, None] + 0.5) * step
    x = (torch.arange(old) + 0.5 - centres).abs() / step.clamp(min=1)
    weights = torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2)
    weights = weights * (x < 2)
    return weights / weights.sum(1, keepdim=True)


class _Graph(nn.Module):
    def __init__(self, model: ClassMaps, cfg: CfgNode) -> None:
        super().__init__()
        self.rivals = rival_classes(cfg, model.class_names)
        self.rival_iou = cfg.TEST.CROSS_CLASS_NMS_THRESH
        self.model = model
        # The exporter takes weights only from submodules.
        self.trunk = model.backbone.trunk

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """(H, W, 3) uint8 RGB -> (D, 4) xyxy boxes in its pixels, and (D,) scores and classes."""
        # TensorRT has no Transpose on uint8.
        pixels = image.float().permute(2, 0, 1)
        with _ResizeByProducts():
            features = self.model.backbone.extract(pixels)
        found = self.model.find([features], pixels)
        overlaps = box_iou(found.boxes[0], found.boxes[0]).nan_to_num()
        overlaps = overlaps * self.rivals[found.classes[0, :, None], found.classes[0]]
        scores = found.scores * survivors(overlaps, self.rival_iou, RIVAL_ROUNDS)
        found = found._replace(scores=scores).best(self.model.max_detections)
        (boxes,), (scores,), (classes,) = found
        sides = [boxes[:, i] * image.shape[1 - i % 2] for i in range(4)]
        return torch.stack(sides, dim=1), scores, classes


def export_onnx(folder: Path, out: Path) -> None:
    """The graph takes an image of any size as it is. Its metadata gives the size to resize to."""
    require_new(out)
    if importlib.util.find_spec("onnxscript") is None:
        raise DapeError("Export needs two more packages: pip install onnxscript onnxruntime")
    predictor = Predictor(
        load_model_config(folder, ["MODEL.DEVICE", "cpu", "MODEL.PRECISION", "fp32"])
    )
    cfg, model = predictor.cfg, predictor.model
    if not isinstance(model, ClassMaps):
        raise DapeError(
            f"{folder} is a {cfg.MODEL.META_ARCHITECTURE}. Only the models of `dape adapt` and of "
            "class-maps can be exported."
        )
    # Of no special shape, or the exporter would build that in.
    example = torch.zeros(591, 817, 3, dtype=torch.uint8)
    with torch.no_grad():
        program = torch.onnx.export(
            _Graph(model, cfg).eval(),
            (example,),
            input_names=["image"],
            output_names=["boxes", "scores", "classes"],
            dynamic_shapes=[{0: "height", 1: "width"}],
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    metadata = {
        "classes": predictor.classes,
        "class_ids": predictor.class_ids,
        "short_side": cfg.INPUT.MIN_SIZE_TEST,
        "max_side": cfg.INPUT.MAX_SIZE_TEST,
        "threshold": cfg.TEST.SCORE_THRESH,
    }
    program.model.metadata_props.update({key: json.dumps(v) for key, v in metadata.items()})
    # They hold the exporting machine's paths.
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()
    with atomic_path(out) as temporary:
        temporary.write_bytes(program.model_proto.SerializeToString())
