import pickle

import pytest
import torch
from builders import config, image_input, random_model
from detectron2.config import get_cfg
from detectron2.modeling import build_model
from torch.testing import assert_close

from dape_d2 import DapeError
from dape_d2.data.dataset import Dataset
from dape_d2.engine.solver import build_optimizer
from dape_d2.engine.trainer import Trainer
from dape_d2.weights import load_weights, read_weights, save_model
from fewshot.methods import tfa
from fewshot.methods.method import adaptation_config, adapted_architecture
from fewshot.methods.tfa.method import _with_novel_rows
from fewshot.methods.tfa.model import PREDICTOR, CosineClassifier

TINY = "fewshot/tfa_tiny.yaml"


@pytest.fixture
def base(shapes, tmp_path):
    cfg = config(name=TINY, classes=shapes.classes[3:])
    save_model(random_model(cfg), cfg, tmp_path / "base")
    return tmp_path / "base"


@pytest.mark.parametrize("architecture", ["FasterRCNN", "CosineFasterRCNN"])
def test_surgery_moves_class_rows_and_keeps_the_background_last(architecture, tmp_path):
    cfg = config(name=TINY, classes=("cat", "dog"))
    save_model(source := random_model(cfg), cfg, tmp_path)
    cfg = config("ADAPT.META_ARCHITECTURE", architecture, name=TINY, classes=("dog", "cow", "cat"))
    load_weights(grown := build_model(adapted_architecture(cfg)), tmp_path, for_training=True)
    old, new = source.roi_heads.box_predictor, grown.roi_heads.box_predictor
    assert torch.equal(new.cls_score.weight[[2, 0, 3]], old.cls_score.weight)
    assert torch.equal(new.bbox_pred.weight[[8, 9, 10, 11, 0, 1, 2, 3]], old.bbox_pred.weight)
    assert new.cls_score.weight[1].std().item() == pytest.approx(0.01, rel=0.2)
    assert (new.cls_score.bias is None) == (architecture == "CosineFasterRCNN")


@pytest.mark.parametrize("training", [False, True])
def test_cosine_classifier(training):
    classifier, x = CosineClassifier(64, 3, 20).train(training), torch.randn(5, 64)
    expected = 20 * torch.cosine_similarity(x[:, None], classifier.weight[None], dim=-1)
    assert_close(classifier(x), expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize("novel_first", [0, 2])
def test_only_the_last_layers_are_trained(base, shapes, tmp_path, novel_first):
    overrides = ("TFA.NOVEL_FIRST_ITER", novel_first, "ADAPT.MAX_ITER", 2)
    tfa.METHOD.adapt(config(*overrides, "OUTPUT_DIR", tmp_path / "run", name=TINY), base, shapes)
    before, after = (read_weights(folder).tensors for folder in (base, tmp_path / "run/model"))
    changed = {key for key in after if not torch.equal(before[key], after[key])}
    assert changed == {
        PREDICTOR + k for k in ("cls_score.weight", "bbox_pred.weight", "bbox_pred.bias")
    }


def test_combined_head_has_the_novel_models_rows_and_the_base_models(base, shapes, tmp_path):
    cfg = config("TFA.NOVEL_FIRST_ITER", 2, name=TINY)
    combined = _with_novel_rows(cfg, base, shapes, tmp_path / "novel")
    novel, old, new = (
        read_weights(folder).tensors[PREDICTOR + "cls_score.weight"]
        for folder in (tmp_path / "novel/model", base, combined)
    )
    assert torch.equal(new, torch.cat([novel[:3], old]))


@pytest.mark.parametrize(("boxes", "steps"), [(20, 4_000), (200, 40_000), (2_400, 240_000)])
def test_published_schedules(boxes, steps):
    shots = Dataset(("a",), [{"annotations": [{}] * boxes}])
    solver = adaptation_config(config(name="fewshot/tfa_paper.yaml"), shots).SOLVER
    assert (steps, (steps * 7 // 8,), 0.001) == (solver.MAX_ITER, solver.STEPS, solver.BASE_LR)


@torch.no_grad()
@pytest.mark.parametrize("suffix", ["pth", "pkl"])
def test_a_checkpoint_of_detectron2s_faster_rcnn_gives_its_detections(tmp_path, suffix):
    """TFA's base model is that network: MSRA's strides, and BGR pixels that are only centred."""
    small = ["MODEL.RPN.POST_NMS_TOPK_TEST", 10, "MODEL.TIMM.NAME", "resnet50"]
    ours = config(*small, "MODEL.TIMM.PRETRAINED", False, name="fewshot/tfa_paper.yaml")
    theirs = get_cfg()
    for key in ("ANCHOR_GENERATOR", "RPN", "ROI_HEADS", "ROI_BOX_HEAD", "DEVICE"):
        theirs.MODEL[key] = ours.clone().MODEL[key]
    theirs.MODEL.ROI_HEADS.NUM_CLASSES = 3
    theirs.MODEL.BACKBONE.NAME = "build_resnet_fpn_backbone"
    theirs.MODEL.RESNETS.OUT_FEATURES = theirs.MODEL.FPN.IN_FEATURES = [
        "res2",
        "res3",
        "res4",
        "res5",
    ]
    source = build_model(theirs).eval()
    for name, buffer in source.named_buffers():
        if name.endswith("norm.weight"):
            buffer.uniform_(0.3, 0.6)
    torch.save({"model": source.state_dict()}, file := tmp_path / f"model_final.{suffix}")
    if suffix == "pkl":
        arrays = {key: tensor.numpy() for key, tensor in source.state_dict().items()}
        file.write_bytes(pickle.dumps({"model": arrays, "__author__": "a model zoo"}, protocol=2))

    with pytest.raises(DapeError, match="stride_in_1x1"):
        load_weights(build_model(ours), file)
    ours.MODEL.TIMM.STRIDE_IN_1X1 = True
    load_weights(model := build_model(ours).eval(), file)
    image = image_input(96, 128)["image"]
    expected = source([{"image": image.flip(0)}])[0]["instances"]
    actual = model([{"image": image}])[0]["instances"]
    assert len(expected) > 5
    assert_close(actual.scores, expected.scores, atol=1e-4, rtol=0)
    assert_close(actual.pred_boxes.tensor, expected.pred_boxes.tensor, atol=1e-2, rtol=0)


def test_a_run_of_no_steps_saves_no_untrained_class(base, shapes, tmp_path):
    overrides = ("MODEL.WEIGHTS", base, "SOLVER.MAX_ITER", 0, "OUTPUT_DIR", tmp_path / "run")
    with pytest.raises(DapeError, match="not trained on the classes"):
        Trainer(config(*overrides, name=TINY), shapes)


def test_sgd_survives_an_overflow_in_its_first_fp16_step():
    layer, scaler = torch.nn.Linear(50, 50, bias=False), torch.GradScaler("cpu")
    optimizer = build_optimizer(config("SOLVER.OPTIMIZER", "sgd", name=TINY), layer)
    start = layer.weight.detach().clone()
    for factor in (torch.inf, 1):
        optimizer.zero_grad()
        scaler.scale(factor * layer.weight.sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    assert_close(optimizer.state[layer.weight]["momentum_buffer"], 1 + 1e-4 * start)
