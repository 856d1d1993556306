"""A model as one ONNX file, with its backbone and its prototypes."""

import importlib.util
import json
from pathlib import Path

import torch
from torch import Tensor, nn

from dape_d2.utils.errors import DapeError
from dape_d2.utils.files import atomic_path, require_new

from ..methods.class_maps import ClassMaps
from .adaptation import load

OPSET = 18


class _Graph(nn.Module):
    def __init__(self, model: ClassMaps) -> None:
        super().__init__()
        self.model = model
        # The exporter takes weights only from submodules.
        self.trunk = model.backbone.trunk

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """(H, W, 3) uint8 RGB -> (D, 4) xyxy boxes in its pixels, and (D,) scores and classes."""
        features = self.model.backbone.extract(image.permute(2, 0, 1))
        (boxes,), (scores,), (classes,) = self.model.find([features])
        sides = [boxes[:, i] * image.shape[1 - i % 2] for i in range(4)]
        return torch.stack(sides, dim=1), scores, classes


def export_onnx(folder: Path, out: Path) -> None:
    """The graph takes an image of any size as it is. Its metadata gives the size to resize to."""
    require_new(out)
    if importlib.util.find_spec("onnxscript") is None:
        raise DapeError("Export needs two more packages: pip install onnxscript onnxruntime")
    predictor = load(folder, ["MODEL.DEVICE", "cpu", "MODEL.PRECISION", "fp32"])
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
            _Graph(model).eval(),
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
