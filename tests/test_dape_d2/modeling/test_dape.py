import itertools

import pytest
import timm
import torch
from builders import SMALL_VIT, check_trains_and_predicts, config, image_input, random_model
from detectron2.modeling import build_model
from detectron2.structures import pairwise_iou
from safetensors.torch import save_file
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from dape_d2 import DapeError, load_config
from dape_d2.modeling import deformable_attention, query_sampler
from dape_d2.modeling.selection import Selector
from dape_d2.ops import deform_attn_reference


@pytest.mark.parametrize(
    ("sqs", "encoder", "one_to_many"),
    list(itertools.product([False, True], ["none", "lrpe", "relation"], [False, True])),
)
def test_ablation_switches(sqs, encoder, one_to_many):
    switches = {"SQS": sqs, "POSITION_ENCODER": encoder, "ONE_TO_MANY": one_to_many}
    model = build_model(config(*(x for k, v in switches.items() for x in (f"MODEL.DAPE.{k}", v))))
    names = " ".join(model.state_dict())
    assert ("level_projection" in names) == sqs
    assert ("row_factor" in names) == (encoder == "lrpe")
    assert ("position_encoder" in names) == (encoder != "none")
    assert (model.first_stage.nms_thresh < 1) == one_to_many
    check_trains_and_predicts(model, [image_input(64, 96), image_input(80, 64, 5)])


@pytest.mark.parametrize("counts", [(0, 0), (0, 3), (40, 1)])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_empty_and_crowded_images(counts, precision):
    model = build_model(config("MODEL.PRECISION", precision))
    check_trains_and_predicts(model, [image_input(64, 64, count) for count in counts])


def test_r50_has_the_published_size():
    cfg = load_config("coco/dape_r50_1x.yaml", ["MODEL.TIMM.PRETRAINED", "False"])
    model = build_model(cfg).eval()
    assert sum(p.numel() for p in model.parameters()) == pytest.approx(48.7e6, rel=0.03)
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        model.predict([{"image": torch.zeros(3, 800, 1333)}])
    assert counter.get_total_flops() / 2 == pytest.approx(303e9, rel=0.03)


def test_lite_head_is_small_and_holds_no_backbone():
    model = build_model(config("MODEL.TIMM.PRETRAINED", False, name="lite.yaml"))
    assert sum(tensor.numel() for tensor in model.state_dict().values()) < 4e6


def test_model_runs_on_the_fused_kernel_and_agrees_with_the_reference(monkeypatch):
    model, batch = random_model(config()).double(), [image_input(64, 96), image_input(90, 70)]
    with torch.profiler.profile(acc_events=True) as profile:
        fused = model.predict(batch)
    assert [event.name for event in profile.events()].count("dape::deform_attn") == 4
    for module in (deformable_attention, query_sampler):
        monkeypatch.setattr(module, "deform_attn", deform_attn_reference)
    assert_close(model.predict(batch), fused)


def test_nms_removes_only_duplicates_of_the_same_class():
    model, image = random_model(config()), image_input(64, 96)
    every = model([image])[0]["instances"]
    model.selector, kept = Selector(30, nms_thresh=0.3), []
    overlaps = pairwise_iou(every.pred_boxes, every.pred_boxes)
    for index, label in enumerate(every.pred_classes):
        if not any(every.pred_classes[k] == label and overlaps[k, index] > 0.3 for k in kept):
            kept.append(index)
    assert 1 < len(kept) < len(every)
    assert torch.equal(model([image])[0]["instances"].scores, every.scores[kept])


def test_boxes_are_scaled_to_the_requested_size():
    model, image = random_model(config()), image_input(64, 96)
    plain, scaled = (
        model([x])[0]["instances"] for x in (image, image | {"height": 192, "width": 48})
    )
    assert_close(scaled.pred_boxes.tensor, plain.pred_boxes.tensor * torch.tensor([0.5, 3] * 2))


@pytest.mark.parametrize(("name", "overrides"), [("tiny.yaml", []), ("lite.yaml", SMALL_VIT)])
def test_bf16_stays_close_to_fp32(name, overrides):
    models = [
        random_model(config(*overrides, "MODEL.PRECISION", p, name=name)) for p in ("fp32", "bf16")
    ]
    models[1].load_state_dict(models[0].state_dict())
    image, dense = image_input(96, 128), []
    for model in models:
        model.first_stage.register_forward_hook(lambda _, args, out: dense.append(out))
        model.predict([image])
    assert not torch.equal(dense[0].logits, dense[1].logits)
    assert_close(dense[0].logits, dense[1].logits, atol=0.15, rtol=0)


def test_frozen_vit_gives_timms_features_from_a_local_file(tmp_path):
    trunk = timm.create_model("test_vit", dynamic_img_size=True).eval()
    save_file(trunk.state_dict(), file := tmp_path / "vit.safetensors")
    backbone = build_model(config(*SMALL_VIT, "MODEL.TIMM.FILE", file, name="lite.yaml")).backbone
    image = image_input(64, 96)["image"]
    mean, std = (torch.tensor(trunk.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))
    expected = trunk.forward_features(((image / 255 - mean) / std)[None])[0, 1:].view(4, 6, -1)
    assert_close(backbone.extract(image), expected.half(), atol=3e-3, rtol=3e-3)


def test_resnet_from_a_local_file_freezes_norms_stem_and_res2(tmp_path):
    source = timm.create_model("resnet18").state_dict()
    save_file(source, file := tmp_path / "resnet.safetensors")
    cfg = config("MODEL.TIMM.NAME", "resnet18", "MODEL.TIMM.FILE", file, name="base.yaml")
    trunk = build_model(cfg).backbone.trunk
    assert torch.equal(trunk.layer4[1].conv2.weight, source["layer4.1.conv2.weight"])
    trained = [name for name, parameter in trunk.named_parameters() if parameter.requires_grad]
    assert {name.split(".")[0] for name in trained} == {"layer2", "layer3", "layer4"}
    assert not [name for name in trained if "bn" in name]


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("MODEL.DAPE.POSITION_ENCODER", "rope"),
        ("MODEL.PRECISION", "int3"),
        ("MODEL.TIMM.NAME", "no_such_net"),
        ("MODEL.TIMM.FILE", "absent.safetensors"),
        ("MODEL.DAPE.NUM_QUERIES", "many"),
        ("MODEL.DAPE.NUM_HEADS", "3"),
        ("MODEL.DAPE.NUM_LEVELS", "1"),
        ("MODEL.DEVICE", "gpu"),
        ("TEST.IMS_PER_BATCH", "0"),
    ],
)
def test_bad_settings_are_named(key, value):
    with pytest.raises(DapeError, match=value):
        build_model(config(key, value))
