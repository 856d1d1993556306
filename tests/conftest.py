import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

# Triton reads this when it is first imported, which the project's imports may cause.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
# fp32 is to mean fp32 in comparisons, on a GPU too.
torch.backends.cudnn.allow_tf32 = False

settings.register_profile("quick", max_examples=30, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """xdist cannot send a log that holds a file name which is not UTF-8."""
    report = yield
    report.sections = [(k, v.encode(errors="replace").decode()) for k, v in report.sections]
    return report


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """No test sees the user's cache or data, or another test's random state."""
    monkeypatch.setenv("DAPE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("DETECTRON2_DATASETS", str(tmp_path / "datasets"))
    monkeypatch.delenv("PYTHONWARNINGS", raising=False)  # an earlier command may have set it
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """Forty generated images of the demo's nine classes."""
    from fewshot.protocol import demo

    return demo.generate(tmp_path_factory.mktemp("shapes"), count=40, seed=5)


@pytest.fixture
def sweep(shapes, tmp_path):
    from builders import BRIEF, benchmark_of

    from dape_d2.data.dataset import Dataset
    from fewshot.pipeline.sweep import Sweep
    from fewshot.protocol.demo import NOVEL

    train, test = (Dataset(shapes.classes, r) for r in (shapes.records[2:], shapes.records[:2]))
    benchmark = benchmark_of(train, test, NOVEL, Path(shapes.records[0]["file_name"]).parent)
    options = {"splits": [1], "shots": [2], "seeds": [0, 1], "methods": ["finetune"]}
    return Sweep(benchmark=benchmark, preset="tiny", out=tmp_path / "a", overrides=BRIEF, **options)


@pytest.fixture
def real_data():
    if not (folder := os.environ.get("DAPE_TEST_DATA")):
        pytest.skip("set DAPE_TEST_DATA to run the tests on real images")
    return folder
