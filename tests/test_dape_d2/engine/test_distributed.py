from functools import partial

import numpy as np
import pytest
import torch
from joint_training import CASES, train_and_detect

from dape_d2 import DapeError
from dape_d2.data.dataset import Dataset
from dape_d2.engine.launch import Cluster, launch


def with_triangle(annotation):
    x0, y0, x1, y1 = annotation["bbox"]
    return annotation | {"segmentation": [[x0, y0, x1, y0, x1, y1]]}


@pytest.fixture(scope="module")
def outcomes(shapes, tmp_path_factory):
    """Of one process and of two."""
    records = [r | {"annotations": [*map(with_triangle, r["annotations"])]} for r in shapes.records]
    folders = [tmp_path_factory.mktemp("processes") for _ in range(2)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DAPE_CACHE", str(folders[0]))
        for count, folder in enumerate(folders, start=1):
            work = partial(train_and_detect, Dataset(shapes.classes, records[:16]), folder)
            launch(work, Cluster(device="cpu", processes=count))
    return [torch.load(folder / "outcomes.pth", weights_only=False) for folder in folders]


@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
def test_two_processes_give_the_weights_and_detections_of_one(outcomes, case):
    (changes, found), (joint_changes, joint_found) = (outcome[case] for outcome in outcomes)
    tolerance = 1e-6 if case == "tfa" else 1e-10
    assert changes.keys() == joint_changes.keys()
    assert sum(change.any() for change in changes.values()) > len(changes) / 2
    for key, change in changes.items():
        torch.testing.assert_close(joint_changes[key], change, atol=tolerance, rtol=0, msg=key)
    assert np.array_equal(joint_found[0], found[0])
    assert set(found[0]) == {0, 1, 2}
    assert np.allclose(joint_found[2], found[2], atol=1e-4)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"machines": 2}, "--dist-url"),
        ({"machine_rank": 1}, "--machine-rank"),
        ({"device": "cuda", "processes": 99}, "99 GPUs wanted"),
    ],
)
def test_impossible_clusters_are_refused(options, cause):
    with pytest.raises(DapeError, match=cause):
        launch(print, Cluster(**{"device": "cpu"} | options))
