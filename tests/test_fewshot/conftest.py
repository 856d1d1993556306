from pathlib import Path

import pytest
from builders import BRIEF, benchmark_of

from dape_d2.data.dataset import Dataset
from fewshot.pipeline.sweep import Sweep
from fewshot.protocol.demo import NOVEL


@pytest.fixture
def sweep(shapes, tmp_path):
    train, test = (Dataset(shapes.classes, r) for r in (shapes.records[2:], shapes.records[:2]))
    benchmark = benchmark_of(train, test, NOVEL, Path(shapes.records[0]["file_name"]).parent)
    options = {"splits": [1], "shots": [2], "seeds": [0, 1], "methods": ["finetune"]}
    return Sweep(benchmark=benchmark, preset="tiny", out=tmp_path / "a", overrides=BRIEF, **options)
