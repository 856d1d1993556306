import json
from pathlib import Path

import numpy as np
import pytest
import torch
from builders import SMALL_MAPS, SMALL_VIT, config, random_model
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.testing import assert_close

import fewshot
from dape_d2 import DapeError
from dape_d2.data.formats.coco import to_coco
from dape_d2.modeling.int8 import AFTER_GELU, SIGNED, Int8Linear, has_int8
from fewshot.export.operators import ExportedInt8Linear, resize
from fewshot.own_data.model import Model

onnx, runtime = map(pytest.importorskip, ("onnx", "onnxruntime"))

SIZES = [(128, 128), (200, 117), (75, 460), (640, 480), (40, 30)]
# TensorRT 11 lists each of these as supported.
ACCEPTED = """Abs Add And AveragePool BatchNormalization Cast Clip Concat Constant ConstantOfShape
Conv Cos DequantizeLinear Div Einsum Equal Erf Exp Expand EyeLike Flatten Floor Gather
GatherElements Gemm Greater GreaterOrEqual GridSample Identity If InstanceNormalization
LayerNormalization Less LessOrEqual Log LogSoftmax MatMul Max MaxPool Min Mod Mul Neg
NonMaxSuppression Not OneHot Or Pad Pow QuantizeLinear Range Reciprocal ReduceMax ReduceMean
ReduceMin ReduceProd ReduceSum Relu Reshape Resize ScatterElements Shape Sigmoid Sin Slice Softmax
Split Sqrt Squeeze Sub Tile TopK Transpose Trilu Unsqueeze Where Xor"""


@pytest.fixture(scope="module")
def adapted(shapes, options, tmp_path_factory):
    file = tmp_path_factory.mktemp("export") / "data.json"
    file.write_text(json.dumps(to_coco(shapes.select(shapes.classes[2:5]), file.parent)))
    plain = ["CLASS_MAPS.CROWDED_SHARE", "1", "MODEL.TIMM.INT8", "False"]
    return fewshot.adapt(file, shots=2, overrides=[*options, *plain])


def random(*overrides, **options):
    torch.manual_seed(0)
    cfg = config(*overrides, **options)
    return Model(cfg, random_model(cfg))


def exported(model, file, **options):
    model.export(file, **options)
    assert str(Path(fewshot.__file__).parent).encode() not in file.read_bytes()
    onnx.checker.check_model(proto := onnx.load(file))
    nodes = [] if options.get("batch") else proto.graph.node
    assert {node.op_type for node in nodes} <= {*ACCEPTED.split()}
    for node in nodes:  # TensorRT refuses these too
        assert not any(item.name == "antialias" and item.i for item in node.attribute)
        assert "image" not in node.input or node.op_type in ("Cast", "Shape")
    return runtime.InferenceSession(file)


def photo(shapes, size, index=0):
    return np.array(Image.open(shapes.records[index]["file_name"]).resize(size))


def check_same(model, session, shapes):
    """Bit for bit, the file's resizing is not Pillow's. So `predict` gets the file's."""
    options = model.cfg.INPUT
    for width, height in SIZES:
        image = photo(shapes, (width, height))
        boxes, scores, classes = map(torch.tensor, session.run(None, {"image": image}))
        sides = np.array([height, width])
        zoom = min(options.MIN_SIZE_TEST / sides.min(), options.MAX_SIZE_TEST / sides.max())
        size = (zoom * sides + 0.5).astype(int).tolist()
        shown = (resize(torch.tensor(image).float(), size, 0) + 0.5).byte().numpy()
        expected = model.predict(shown, 0, tiles=False)
        assert len(expected) == (scores > 0).sum() > 2
        scale = torch.tensor([width / size[1], height / size[0]] * 2)
        assert_close(scores[: len(expected)], expected.scores, atol=2e-3, rtol=0)
        # Nearly equal scores may change places.
        apart = (boxes[:, None] / scale - expected.pred_boxes.tensor[:3]).abs().amax(-1)
        assert (apart + (classes[:, None] != expected.pred_classes[:3])).amin(0).max() < 0.5


def test_an_adapted_model_detects_the_same_at_any_size(adapted, shapes, tmp_path):
    session = exported(adapted, tmp_path / "model.onnx")
    metadata = {k: json.loads(v) for k, v in session.get_modelmeta().custom_metadata_map.items()}
    assert tuple(metadata["classes"]) == adapted.classes
    assert metadata["tiles"]["size"] == adapted.cfg.TEST.TILE_SIZE
    check_same(adapted, session, shapes)


def test_no_count_comes_from_the_example_that_is_traced(shapes, tmp_path):
    parts = ["CLASS_MAPS.REFINER", True, "CLASS_MAPS.REFINED_BOXES", 8, "TEST.NMS_THRESH", 1.0]
    many = ["MODEL.DAPE.NUM_QUERIES", 90, "INPUT.MIN_SIZE_TEST", 160, "INPUT.MAX_SIZE_TEST", 160]
    model = random(*SMALL_MAPS, *parts, *many, name="adapt/general.yaml", classes=["a"])
    model.model.bank.add(torch.randn(1, 64), torch.zeros(1, 2), torch.tensor([0]), 0)
    session = exported(model, tmp_path / "model.onnx")
    assert len(session.run(None, {"image": photo(shapes, (160, 160))})[1]) == 90


@pytest.mark.parametrize(
    ("name", "overrides"),
    [("tiny.yaml", []), ("lite.yaml", [*SMALL_VIT, "MODEL.DAPE.NMS_THRESH", 0.6])],
)
def test_dape_detects_the_same_at_any_size(name, overrides, shapes, tmp_path):
    model = random(*overrides, name=name)
    check_same(model, exported(model, tmp_path / "model.onnx"), shapes)


def test_a_batch_in_int8_gives_each_image_nearly_its_own_scores(adapted, shapes, tmp_path):
    session = exported(adapted, tmp_path / "model.onnx", int8=True, batch=True)
    images = np.stack([photo(shapes, (150, 96), index) for index in range(3)])
    _, scores, _ = session.run(None, {"image": images})
    for image, own in zip(images, scores, strict=True):
        assert (session.run(None, {"image": image[None]})[1] == own).all()
        assert own[0] == pytest.approx(adapted.predict(image, 0).scores[0].item(), abs=0.03)


@pytest.mark.skipif(not has_int8("cpu"), reason="for x86")
@pytest.mark.parametrize("zero", [SIGNED, AFTER_GELU])
def test_the_files_int8_layer_is_the_models(zero):
    layer, x = torch.nn.Linear(32, 20), torch.randn(2, 9, 32)
    assert_close(*(kind(layer, zero)(x) for kind in (Int8Linear, ExportedInt8Linear)))


@given(*[st.integers(1, 90)] * 4, st.booleans())
def test_resizing_is_pillows(height, width, new_height, new_width, cubic):
    x = torch.rand(height, width)
    kind = Image.Resampling.BICUBIC if cubic else Image.Resampling.BILINEAR
    expected = np.array(Image.fromarray(x.numpy()).resize((new_width, new_height), kind))
    assert_close(resize(x, (new_height, new_width), 0, cubic).numpy(), expected, atol=1e-4, rtol=0)


def test_what_cannot_be_exported_is_named(tmp_path):
    with pytest.raises(DapeError, match="for a frozen ViT"):
        random().export(tmp_path / "a.onnx", int8=True)
    with pytest.raises(DapeError, match="is a SparseRCNN"):
        random(name="fewshot/sparse-rcnn_tiny.yaml").export(tmp_path / "a.onnx")
    assert not [*tmp_path.iterdir()]
