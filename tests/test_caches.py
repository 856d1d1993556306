"""A cache that is damaged, or has no room, changes no result."""

import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import huggingface_hub.constants
import pytest
import timm
import torch
from builders import SMALL_VIT, config
from safetensors.torch import save_file

from dape_d2 import DapeError
from dape_d2.data.mapper import Mapper
from dape_d2.modeling.backbones import create_timm_model
from dape_d2.utils.files import cache_root
from fewshot.protocol import demo

KERNEL = """
import torch
from dape_d2.ops.deform_attn_cpu import forward
value, centre = torch.arange(4.0).view(1, 4, 1, 1), torch.full((1, 1, 1, 1, 1, 2), 0.5)
print(forward(value, [2, 2], centre, torch.ones(1, 1, 1, 1, 1)).item())
"""


@pytest.mark.parametrize("name", ["train.json", "test/0001.jpg", "test.sha256"])
def test_damaged_demo_images_are_drawn_again(name, monkeypatch):
    monkeypatch.setattr(demo, "NUM_IMAGES", {"train": 3, "test": 2})
    file = demo.load_demo().root / name
    content = file.read_bytes()
    os.truncate(file, len(content) // 2)
    demo.load_demo()
    assert file.read_bytes() == content


@pytest.mark.slow
def test_a_truncated_kernel_is_compiled_again(tmp_path):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}

    def run():
        return subprocess.check_output([sys.executable, "-c", KERNEL], env=environment, text=True)

    assert run() == "1.5\n"
    (compiled,) = tmp_path.rglob("*forward*.nbc")
    os.truncate(compiled, compiled.stat().st_size // 2)
    assert run() == "1.5\n"


def test_features_leave_the_last_of_a_disk_alone(shapes, monkeypatch):
    def features():
        mapper = Mapper.from_config(config(*SMALL_VIT, name="lite.yaml"), is_train=False)
        return mapper(shapes.records[0])["features"]

    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**8))
        uncached = features()
    assert not any(cache_root().glob("features/*"))
    assert features().equal(uncached)
    assert any(cache_root().glob("features/*"))


def test_dinov2_is_asked_for_at_the_revision_that_models_were_trained_on(tmp_path, monkeypatch):
    def download(*_, revision=None, **__):
        raise ConnectionError(f"no {revision}")

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(timm.models._hub, "hf_hub_download", download)
    with pytest.raises(DapeError, match="no 4610ca14"):
        create_timm_model("vit_small_patch14_dinov2.lvd142m", pretrained=True, file="", depth=1)


def test_downloaded_weights_load_without_asking_the_hub(tmp_path, monkeypatch):
    source, repository = (
        timm.create_model("test_vit"),
        tmp_path / "models--timm--test_vit.r160_in1k",
    )
    for folder in ("refs", "snapshots/abc"):
        (repository / folder).mkdir(parents=True)
    (repository / "refs/main").write_text("abc")
    save_file(source.state_dict(), repository / "snapshots/abc/model.safetensors")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(timm.models._hub, "hf_hub_download", None)
    loaded = create_timm_model("test_vit.r160_in1k", pretrained=True, file="")
    torch.testing.assert_close(loaded.state_dict(), source.state_dict())
    save_file(own := timm.create_model("test_vit").state_dict(), file := tmp_path / "a.safetensors")
    loaded = create_timm_model(
        "test_vit.r160_in1k", True, "", pretrained_cfg_overlay={"file": str(file)}
    )
    torch.testing.assert_close(loaded.state_dict(), own)
