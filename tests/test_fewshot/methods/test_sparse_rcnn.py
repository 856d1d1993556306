import pytest
import torch
from builders import config, image_input, random_boxes
from detectron2.modeling import build_model
from detectron2.modeling.box_regression import Box2BoxTransform
from torch.testing import assert_close

from dape_d2.utils.structures import cxcywh_to_xyxy
from fewshot.methods import finetune, load_method
from fewshot.methods.sparse_rcnn import checkpoints
from fewshot.methods.sparse_rcnn.head import apply_deltas


@pytest.fixture(scope="module")
def r50():
    cfg = config(
        "MODEL.TIMM.PRETRAINED", False, name="coco/sparse_rcnn_r50_300_3x.yaml", classes=()
    )
    cfg.MODEL.NUM_CLASSES = 80
    with torch.device("meta"):
        cfg.MODEL.DEVICE = "meta"
        return build_model(cfg)


def test_r50_has_the_published_size(r50):
    assert sum(p.numel() for p in r50.parameters()) == pytest.approx(106.2e6, rel=0.002)


def test_deltas_are_those_of_r_cnn():
    boxes, deltas = random_boxes(9, dtype=torch.float32), torch.randn(9, 4)
    expected = Box2BoxTransform((2, 2, 1, 1)).apply_deltas(deltas, cxcywh_to_xyxy(boxes))
    assert_close(cxcywh_to_xyxy(apply_deltas(boxes, deltas)), expected)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("init_proposal_boxes.weight", "proposal_boxes"),
        ("head.head_series.5.norm1.bias", "heads.5.self_attention.norm.bias"),
        ("head.head_series.5.norm2.bias", "heads.5.interaction_norm.bias"),
        ("head.head_series.5.inst_interact.norm2.bias", "heads.5.interaction.second_norm.bias"),
        ("head.head_series.5.reg_module.7.bias", "heads.5.box_tower.7.bias"),
        ("backbone.bottom_up.stem.conv1.norm.bias", "backbone.bottom_up.trunk.bn1.bias"),
        (
            "backbone.bottom_up.res4.2.conv3.weight",
            "backbone.bottom_up.trunk.layer3.2.conv3.weight",
        ),
    ],
)
def test_released_keys(r50, theirs, ours):
    assert list(checkpoints.convert({theirs: torch.zeros(1)})) == [ours]
    assert ours in r50.state_dict()


def test_eighty_rows_are_cocos_classes():
    assert checkpoints.class_names({checkpoints.CLASS_BIAS: torch.zeros(80)})[14] == "bird"
    assert checkpoints.class_names({checkpoints.CLASS_BIAS: torch.zeros(60)}) == []


@pytest.mark.parametrize("key", ["SPARSE_RCNN.DEEP_SUPERVISION", "ADAPT.DEEP_SUPERVISION"])
def test_without_deep_supervision_early_heads_learn_boxes_but_no_classes(key, shapes, monkeypatch):
    cfg = config(key, False, name="fewshot/sparse-rcnn_tiny.yaml")
    configs = []
    monkeypatch.setattr(finetune, "train", lambda cfg, *_: configs.append(cfg))
    load_method("sparse-rcnn").adapt(cfg, "", shapes)
    model = build_model(*configs)
    sum(model([image_input(64, 64)]).values()).backward()
    assert model.heads[0].box_head.weight.grad.any()
    assert not model.heads[0].class_head.weight.grad.any()
