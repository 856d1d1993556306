import os
import pickle
import re
from collections import OrderedDict

import numpy as np
import pytest
import torch
from builders import config
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import get_cfg
from detectron2.modeling import build_backbone
from torch.testing import assert_close

from dape_d2 import DapeError
from dape_d2.weights import read_checkpoint, read_weights

CAFFE2_NAMES = [
    (r"^stem\.conv1\.norm", "res_conv1.norm"),
    (r"^stem\.", ""),
    (r"\.shortcut", "_branch1"),
    *((rf"\.conv{number}", f"_branch2{letter}") for number, letter in enumerate("abc", 1)),
    (r"\.norm\.weight", "_bn_s"),
    (r"\.norm\.bias", "_bn_b"),
    (r"\.weight", "_w"),
    (r"\.", "_"),
]


@pytest.mark.parametrize("protocol", range(6))
def test_arrays_keep_their_values_in_every_protocol_and_layout(tmp_path, protocol):
    values = np.random.default_rng(0).normal(size=(2, 3, 4))
    arrays = OrderedDict(a=values.astype("f4"), b=values.T, c=values.astype(">f4"), d=np.array(7))
    (file := tmp_path / "m.pkl").write_bytes(pickle.dumps({"model": arrays}, protocol))
    read = read_checkpoint(file)
    assert {k: x.tolist() for k, x in read.items()} == {k: x.tolist() for k, x in arrays.items()}


def test_a_pickle_cannot_run_code_or_hold_objects(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    for content in (Payload(), np.array([None])):
        (file := tmp_path / "bad.pkl").write_bytes(pickle.dumps({"model": {"w": content}}))
        with pytest.raises(DapeError, match=r"bad\.pkl.*more than tensors"):
            read_weights(file)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("msra", [True, False])
def test_an_imagenet_resnet_gives_detectron2s_features(tmp_path, msra):
    theirs = get_cfg()
    theirs.MODEL.RESNETS.OUT_FEATURES, theirs.MODEL.RESNETS.STRIDE_IN_1X1 = ["res5"], msra
    reference, arrays = build_backbone(theirs).eval(), {}
    for key, tensor in reference.state_dict().items():
        for pattern, replacement in CAFFE2_NAMES if msra else ():
            key = re.sub(pattern, replacement, key)
        if not (msra and "running" in key):
            arrays[key] = (
                tensor if tensor.ndim > 1 else 0.3 + 0.3 * torch.rand_like(tensor)
            ).numpy()
    content = {"model": arrays, "__author__": "torchvision", "matching_heuristics": True}
    content = {"blobs": arrays | {"fc1000_w": np.zeros(1, "f4")}} if msra else content
    (file := tmp_path / "R-50.pkl").write_bytes(pickle.dumps(content, protocol=2))
    DetectionCheckpointer(reference).load(str(file))

    cfg = config("MODEL.TIMM.FILE", file, name="coco/dape_r50_1x.yaml")
    if msra:
        with pytest.raises(DapeError, match="STRIDE_IN_1X1"):
            build_backbone(cfg)
        cfg.MODEL.TIMM.STRIDE_IN_1X1 = True
    pixels, std = torch.randn(1, 3, 64, 64), torch.tensor(cfg.MODEL.PIXEL_STD)[:, None, None]
    expected = reference((pixels * std).flip(1) if msra else pixels)["res5"]
    assert_close(build_backbone(cfg).eval()(pixels)["stride32"], expected, atol=1e-3, rtol=1e-3)
    with pytest.raises(DapeError, match=r"backbone alone.*MODEL\.TIMM\.FILE"):
        read_weights(file)
