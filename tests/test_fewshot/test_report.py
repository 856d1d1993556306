import json
from dataclasses import fields, replace

import numpy as np
import pytest

from dape_d2 import DapeError
from fewshot.report.record import Conditions, Result
from fewshot.report.table import aggregate, to_markdown

CONDITIONS = Conditions(**{field.name: "x" for field in fields(Conditions)} | {"overrides": ()})


def result(seed=0, novel=("b", "d"), **precision):
    rows = {name: np.full(10, float(value)) for name, value in precision.items()}
    return Result.of(CONDITIONS, seed=seed, base_checkpoint="0", precision=rows, novel=novel)


def test_interleaved_classes_land_in_their_groups():
    metrics = result(a=0, b=100, c=0, d=100, e=np.nan).metrics
    assert metrics == {"nAP": 100, "nAP50": 100, "nAP75": 100, "bAP": 0, "bAP50": 0, "bAP75": 0}


def test_interval_uses_the_population_deviation():
    rows = aggregate(result(seed, b=value) for seed, value in enumerate([40, 60, 40, 60]))
    assert rows[0]["nAP50"] == pytest.approx({"mean": 50, "ci95": 1.96 * 10 / 2})
    assert rows[0]["bAP"] == {"mean": None, "ci95": None}
    cells = [cell.strip() for cell in to_markdown(rows).splitlines()[2].split("|")[-8:-1]]
    assert cells == ["4", *["50.0 ± 9.8"] * 3, *["–"] * 3]


@pytest.mark.parametrize("name", ["sampler", "setting", "test_set", "config", "shots"])
def test_unlike_results_are_not_averaged(name):
    first, second = result(0, b=1), result(1, b=2)
    unlike = [
        replace(second, conditions=replace(CONDITIONS, **{name: "other"})),
        replace(second, base_checkpoint="1"),
    ]
    assert [row["runs"] for row in aggregate([first, second, *unlike])] == [2, 1, 1]


def test_records_round_trip_and_newer_ones_are_refused(tmp_path):
    original, file = result(a=np.nan, b=12.5), tmp_path / "result.json"
    original.write(file)
    assert Result.read(file) == original
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format_version": 99}))
    with pytest.raises(DapeError, match="newer release"):
        Result.read(file)
