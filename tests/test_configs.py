import pytest
from builders import check_trains_and_predicts, image_input
from detectron2.modeling import build_model

from dape_d2.config import packaged_configs
from fewshot.config import load_config, method_config
from fewshot.methods import load_method
from fewshot.methods.loading import method_files
from fewshot.methods.lora import add_adapters
from fewshot.methods.method import adapted_architecture

pytestmark = pytest.mark.device
CONFIGS = sorted(str(p.relative_to(packaged_configs())) for p in packaged_configs().rglob("*.yaml"))
TINY = [f"fewshot/{method}_tiny.yaml" for method, preset in method_files() if preset == "tiny"]


def shrunk(name):
    """Random backbones, and fewer layers and proposals; every other setting as shipped."""
    cfg = load_config(name, ["MODEL.TIMM.PRETRAINED", "False"])
    network = cfg.MODEL.TIMM
    if "swin" in network.NAME:
        network.KWARGS.update(embed_dim=24, depths=[2, 2, 2, 2])
    elif "vit" in network.NAME:
        network.KWARGS.update(depth=1)
    elif cfg.MODEL.TIMM.FREEZE_NORM:
        network.KWARGS.update(layers=[1, 1, 1, 1])
    dape = cfg.MODEL.DAPE
    dape.ENCODER_LAYERS, dape.DECODER_LAYERS = min(dape.ENCODER_LAYERS, 1), 2
    cfg.SPARSE_RCNN.NUM_HEADS = 2
    cfg.SPARSE_RCNN.NUM_PROPOSALS = min(cfg.SPARSE_RCNN.NUM_PROPOSALS, 20)
    cfg.MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE = cfg.MODEL.RPN.POST_NMS_TOPK_TEST = 32
    cfg.MODEL.MASK_DAPE.NUM_POINTS = min(cfg.MODEL.MASK_DAPE.NUM_POINTS, 500)
    cfg.MODEL.NUM_CLASSES = 7
    return cfg


@pytest.mark.parametrize("name", CONFIGS)
def test_every_config_trains_and_predicts(name):
    cfg = shrunk(name)
    model = build_model(adapted_architecture(cfg))
    if "lora" in name:
        add_adapters(model, cfg.LORA.TARGETS, cfg.LORA.RANK, cfg.LORA.ALPHA)
    check_trains_and_predicts(model, [image_input(70, 100), image_input(90, 50, 0)])


@pytest.mark.parametrize(
    "name",
    [
        "mask_lite.yaml",
        "adapt/cross-domain.yaml",
        *(name for name in TINY if "lora" not in name),
    ],
)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("counts", [(0, 0), (40, 1)])
def test_empty_and_crowded_images(name, precision, counts):
    cfg = adapted_architecture(shrunk(name))
    cfg.MODEL.PRECISION = precision
    check_trains_and_predicts(build_model(cfg), [image_input(64, 64, count) for count in counts])


@pytest.mark.parametrize(("method", "preset"), method_files())
def test_each_preset_has_its_backbone_and_its_method(method, preset):
    frozen = method_config(method, preset).MODEL.BACKBONE.NAME == "FrozenViT"
    assert frozen == (preset in ("lite", "large") or method == "class-maps")
    assert callable(load_method(method).adapt)


def test_a_whole_number_serves_where_a_float_is_wanted(tmp_path):
    (file := tmp_path / "c.yaml").write_text(
        f"_BASE_: {packaged_configs()}/tiny.yaml\nSOLVER:\n  BASE_LR: 1"
    )
    cfg = load_config(file, ["ADAPT.DOUBT_LEVEL", "0"])
    assert (repr(cfg.SOLVER.BASE_LR), repr(cfg.ADAPT.DOUBT_LEVEL)) == ("1.0", "0.0")
