"""From a model folder to the file."""

import copy
import importlib.util
import io
import json
import warnings
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from dape_d2.modeling import DAPE, FrozenViT
from dape_d2.modeling.int8 import quantise
from dape_d2.predict.predictor import Predictor
from dape_d2.predict.tiling import Tiling
from dape_d2.utils.errors import DapeError
from dape_d2.utils.files import require_new, write_bytes

from ..config import load_model_config
from ..methods.class_maps import ClassMaps
from .graph import Graph
from .operators import ExportedInt8Linear

OPSET = 18
PLAIN = ("MODEL.DEVICE", "cpu", "MODEL.PRECISION", "fp32", "MODEL.TIMM.INT8", "False")
# Each value's type and shape, for one image.
INPUT: dict[str, tuple[str, list]] = {"image": ("UINT8", ["height", "width", 3])}
OUTPUTS: dict[str, tuple[str, list]] = {
    "boxes": ("FLOAT", ["detections", 4]),
    "scores": ("FLOAT", ["detections"]),
    "classes": ("INT64", ["detections"]),
}


def export_onnx(folder: Path, out: Path, int8: bool = False, batch: bool = False) -> None:
    """
    Args:
        int8: whether a frozen ViT's linear layers are to be in 8-bit integers.
        batch: whether the input and outputs get a first axis, of any length.
    """
    require_new(out)
    if importlib.util.find_spec("onnx") is None:
        raise DapeError("Export needs one more package: pip install onnx")
    import onnx

    predictor = Predictor(load_model_config(folder, PLAIN))
    cfg, model = predictor.cfg, predictor.model
    if type(model) not in (ClassMaps, DAPE):
        raise DapeError(
            f"{folder} is a {cfg.MODEL.META_ARCHITECTURE}. Only DAPE and the models of "
            "`dape adapt` and of class-maps can be exported."
        )
    if int8 and not isinstance(model.backbone, FrozenViT):
        raise DapeError(f"--int8 is for a frozen ViT, and {folder} has another backbone.")
    if int8:  # other models share its trunk
        model.backbone.use_trunk(quantise(copy.deepcopy(model.backbone.trunk), ExportedInt8Linear))
    proto = onnx.load_from_string(_trace(Graph(model, cfg).eval().requires_grad_(False)))
    if batch:
        _repeat_over_batch(proto.graph)
    _declare(proto.graph, ["batch"] * batch)
    metadata = {
        "classes": predictor.classes,
        "class_ids": predictor.class_ids,
        "short_side": cfg.INPUT.MIN_SIZE_TEST,
        "max_side": cfg.INPUT.MAX_SIZE_TEST,
        "threshold": cfg.TEST.SCORE_THRESH,
        "tiles": asdict(Tiling.from_config(cfg)),
    }
    onnx.helper.set_model_props(proto, {key: json.dumps(v) for key, v in metadata.items()})
    write_bytes(out, proto.SerializeToString())


@torch.no_grad()
def _trace(graph: Graph) -> bytes:
    """By TorchScript's tracer. `torch.export` reasons about every size, for ten times as long."""
    # Of no special shape, or the tracer would build that in. A narrow one is quick.
    example = torch.zeros(277, 817, 3, dtype=torch.uint8)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            graph,
            (example,),
            file := io.BytesIO(),  # type: ignore[arg-type]
            input_names=[*INPUT],
            output_names=[*OUTPUTS],
            dynamic_axes={"image": {0: "height", 1: "width"}},
            opset_version=OPSET,
            dynamo=False,
        )
    return file.getvalue()


def _declare(graph: Any, first_axes: list[str]) -> None:
    from onnx import TensorProto, helper

    for values, kinds in ((graph.input, INPUT), (graph.output, OUTPUTS)):
        for value, (kind, shape) in zip(values, kinds.values()):
            value.type.CopyFrom(
                helper.make_tensor_type_proto(getattr(TensorProto, kind), [*first_axes, *shape])
            )


def _repeat_over_batch(graph: Any) -> None:
    """Make the graph the body of a Scan, which keeps the names."""
    from onnx import compose, helper

    _declare(graph, [])
    body = compose.add_prefix_graph(graph, "one/", inplace=False)
    scan = helper.make_node("Scan", [*INPUT], [*OUTPUTS], body=body, num_scan_inputs=1)
    graph.CopyFrom(helper.make_graph([scan], graph.name, graph.input, graph.output))
