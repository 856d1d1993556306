import csv
import json
import re
import shutil
import subprocess
from dataclasses import fields, replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from scipy import stats
from typer.testing import CliRunner

from dape_d2 import DapeError
from dape_d2.utils.markdown import markdown_table
from dape_tools.cli import app
from fewshot.report.formats import to_csv, to_latex, to_markdown
from fewshot.report.layouts import build_table
from fewshot.report.plots import plot_seeds, plot_shots
from fewshot.report.published import published_rows
from fewshot.report.record import Conditions, Failure, Result, read_outcomes
from fewshot.report.rows import aggregate, differences

CONDITIONS = Conditions(
    **{field.name: "x" for field in fields(Conditions)}
    | {"overrides": (), "benchmark": "voc07", "metric": "voc07", "split": 1, "shots": 10}
    | {"dataset": None, "part": None, "test_images": 5}
)
AWKWARD = ["a_b & 50%", r"\input{x} $#^~<|>", "[1] *--", "=1+1"]


def result(seed=0, novel=("b", "d"), sizes=1, changes=(), **precision):
    rows = {name: np.full((sizes, 10), float(value)) for name, value in precision.items()}
    conditions = replace(CONDITIONS, **dict(changes))
    return Result.of(conditions, seed=seed, base_checkpoint="0", precision=rows, novel=novel)


def runs(*values, **changes):
    return [result(seed, changes=changes, b=v) for seed, v in enumerate(values) if v is not None]


def cells(rows, layout):
    """The Markdown table's lines, by their headings."""
    lines = [line for line in to_markdown([build_table(rows, layout)]).split("\n") if "|" in line]
    header, _, *body = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return [dict(zip(header, line)) for line in body]


def test_interleaved_classes_land_in_their_groups():
    metrics = result(a=0, b=100, c=0, d=100, e=np.nan).metrics
    assert metrics == {"nAP": 100, "nAP50": 100, "nAP75": 100, "bAP": 0, "bAP50": 0, "bAP75": 0}


def test_intervals_are_students_unless_tfas_is_asked_for():
    low, high = stats.ttest_1samp([40, 60, 40, 60], 0).confidence_interval()
    assert aggregate(runs(40, 60, 40, 60))[0]["nAP50"]["ci95"] == pytest.approx((high - low) / 2)
    rows = aggregate(runs(40, 60, 40, 60), "tfa")
    assert rows[0]["nAP50"] == pytest.approx({"mean": 50, "ci95": 1.96 * 10 / 2})
    assert rows[0]["bAP"] == {"mean": None, "ci95": None}
    (line,) = cells(rows, "metrics")
    assert [*line.values()][-7:] == ["4", *["50.0 ± 9.8"] * 3, *["–"] * 3]


@pytest.mark.parametrize("layout", ["grid", "metrics", "classes"])
@pytest.mark.parametrize("name", ["sampler", "setting", "test_set", "config", "backbone"])
def test_unlike_results_are_neither_averaged_nor_shown_alike(name, layout):
    rebased = replace(result(1, b=2), base_checkpoint="1")
    lines = cells(aggregate([*runs(1, 2), *runs(2, **{name: "other"}), rebased]), layout)
    assert [(line[name], line["base_checkpoint"], line["runs"]) for line in lines] == [
        ("x", "0", "2"),
        ("other", "0", "1"),
        ("x", "1", "1"),
    ]


def test_the_grid_shows_each_cells_runs_and_failures():
    failures = [
        Failure(conditions=replace(CONDITIONS, split=split), seed=5, error="Diverged.")
        for split in (1, 2)
    ]
    rows = aggregate([*runs(40, 60), *runs(7, shots=2), *failures])
    (line,) = cells(rows, None)
    assert [*line.items()][-4:] == [
        ("runs", "0–2 (2 failed)"),
        ("split 1 2-shot", "7.0 (n=1)"),
        ("split 1 10-shot", "50.0 ± 127.1 (n=2, 1 failed)"),
        ("split 2 10-shot", "failed"),
    ]
    assert "2 failed: Diverged." in to_latex([build_table(rows)])


def test_cocos_table_has_size_columns():
    (line,) = cells(aggregate([result(sizes=4, changes={"metric": "coco"}, a=1, b=2)]), None)
    assert [line[name] for name in ("nAPs", "nAPm", "nAPl", "bAPl")] == ["2.0", "2.0", "2.0", "1.0"]


def test_differences_are_paired_over_shared_seeds_of_one_protocol():
    first, second = runs(10, 50, 90, 0, method="a"), runs(11, 52, 94, None, 99, method="b")
    failure = Failure(conditions=second[0].conditions, seed=3, error="Diverged.")
    (row,) = differences([*first, *second, failure, *runs(1, 2, method="c", sampler="tfa")], first)
    low, high = stats.ttest_rel([11, 52, 94], [10, 50, 90]).confidence_interval()
    assert (row["method"], row["versus"]["method"], row["seeds"]) == ("b", "a", [0, 1, 2])
    assert row["nAP50"] == pytest.approx({"mean": 7 / 3, "ci95": (high - low) / 2})
    assert cells([row], "classes")[0]["b"] == "+2.3 ± 3.8"
    assert cells([row], "classes")[0]["runs"] == "3 (1 failed)"
    with pytest.raises(DapeError, match="No other run"):
        differences([replace(second[0], shots_hash="1")], [replace(first[0], shots_hash="2")])
    with pytest.raises(DapeError, match="one config"):
        differences(second, [*first, *runs(1, method="a", config="other", shots=1)])


def test_methods_on_different_test_sets_are_told_apart():
    rows = aggregate([*runs(1, method="a"), *runs(2, method="b", test_set="relabel")])
    assert [line["test_set"] for line in cells(rows, "grid")] == ["x", "relabel"]


def test_a_failure_outdates_the_result_beside_it(tmp_path):
    result(b=1).write(tmp_path / "result.json")
    (failure := Failure(conditions=CONDITIONS, seed=0, error="x")).write(tmp_path / "failure.json")
    assert read_outcomes([tmp_path]) == [failure]


def test_bold_is_the_best_measured_score_under_one_protocol():
    rivals = [*runs(10, method="a"), *runs(20, method="b"), *runs(30, method="c", setting="novel")]
    rows = aggregate([*rivals, *runs(5, method="a", shots=1), *runs(4, method="b", shots=1)])
    latex = to_latex([build_table(rows + published_rows(rows))])
    assert re.findall(r"\\textbf\{(.*?)\}", latex) == ["5.0", "20.0"]


def test_published_figures_are_marked_with_protocol_and_backbone():
    rows = aggregate(runs(1))
    rows += published_rows(rows)
    line, text = cells(rows, "grid")[-1], to_markdown([build_table(rows)])
    assert (line["benchmark"], line["method"], line["backbone"]) == (
        "voc",
        "CoCo-RCNN",
        "ResNet-101",
    )
    assert (line["runs"], line["split 1 10-shot"]) == ("published [2]", "63.3")
    assert re.search(r"\[2\] Published in the CoCo-RCNN paper.*2012, mean of several runs", text)


SIX = ["ArTaxOr", "clipart1k", "DIOR", "FISH", "NEU-DET", "UODD"]


def on_sets(names, **changes):
    cell = {"benchmark": "sets", "metric": "coco", "part": "test", "sampler": "K_shot.json"}
    rows = aggregate([runs(1, dataset=name, **cell | changes)[0] for name in names])
    return rows + published_rows(rows)


@pytest.mark.parametrize("shots", [1, 5, 10])
def test_cd_fsods_figures_stand_in_its_columns_and_add_up_to_their_means(shots):
    measured, *lines = cells(on_sets(SIX, shots=shots), "datasets")
    assert (measured["runs"], len(lines)) == ("1", 5)
    for line in lines:
        assert (line["benchmark"], line["runs"]) == ("CD-FSOD", "published [1]")
        assert np.mean([float(line[n]) for n in SIX]) == pytest.approx(
            float(line["mean"]), abs=0.06
        )
    assert (lines[1]["method"], lines[1]["FISH"]) == ("CD-ViTO", "20.3" if shots == 1 else "22.3")
    assert len(cells(on_sets(SIX, shots=shots), "metrics")) == 6 * 7


@pytest.mark.parametrize("names", [SIX[:5], [*SIX, "apples"]])
def test_cd_fsods_mean_never_stands_under_the_mean_of_other_sets(names):
    assert {row["dataset"] for row in on_sets(names) if row.get("published")} == {*names} & {*SIX}


@pytest.mark.parametrize(
    ("names", "changes"),
    [(SIX, {"part": "val"}), (SIX, {"sampler": "exact"}), (["apples"], {"benchmark": "voc"})],
)
def test_no_figure_is_published_for_other_images_or_shots(names, changes):
    assert not [row for row in on_sets(names, **changes) if row.get("published")]


@given(st.text("ab_*`|\\<>&;[]()~$#!:", min_size=1))
def test_text_in_markdown_stays_text(text):
    tokens = (
        MarkdownIt("commonmark")
        .enable(["table", "strikethrough"])
        .parse(markdown_table(["h"], [[text]]))
    )
    (piece,) = [token for token in tokens if token.type == "inline"][1].children
    assert (piece.type, piece.content) == ("text", text)


@pytest.fixture
def awkward():
    scores = dict.fromkeys([*AWKWARD, *map(str, range(20))], 1)
    return aggregate([result(changes={"method": n, "overrides": (n,)}, **scores) for n in AWKWARD])


def test_csv_keeps_numbers_numeric_and_formulas_text(awkward):
    lines = list(csv.DictReader(to_csv([build_table(awkward, "classes")]).splitlines()))
    assert [line["method"] for line in lines] == [*AWKWARD[:3], "'=1+1"]
    assert (lines[0]["'=1+1 mean"], lines[0]["a_b & 50% n"]) == ("1.0", "1")


def test_text_in_latex_is_escaped(awkward):
    latex = to_latex([build_table(awkward, "classes")])
    assert r"a\_b \& 50\%" in latex
    assert r"\input" not in latex
    assert latex.count(r"\begin{tabular}") == 2


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_latex_compiles(awkward, tmp_path):
    tables = [build_table(awkward, "classes"), build_table(awkward + published_rows(awkward))]
    preamble = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
    (tmp_path / "t.tex").write_text(f"{preamble}\n{to_latex(tables)}\\end{{document}}")
    command = ["pdflatex", "-interaction=nonstopmode", "t.tex"]
    assert subprocess.run(command, cwd=tmp_path, capture_output=True).returncode == 0


def test_plots_draw_the_means():
    rows = aggregate([*runs(10, 20, 60), *runs(4, 6, shots=1), *runs(1, split=2)])
    first, _ = plot_shots(rows).axes
    assert first.lines[0].get_xydata().tolist() == [[1, 5], [10, 30]]
    assert plot_seeds(rows).axes[1].lines[0].get_xydata().tolist() == [[1, 10], [2, 15], [3, 30]]


def test_records_round_trip_and_newer_ones_are_refused(tmp_path):
    original, file = result(a=np.nan, b=12.5), tmp_path / "result.json"
    original.write(file)
    assert Result.read(file) == original
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format_version": 99}))
    with pytest.raises(DapeError, match="newer release"):
        Result.read(file)


def test_a_run_counts_once_however_often_it_is_named(tmp_path):
    for name in "ab":
        result(b=1).write(tmp_path / name / "result.json")
    assert read_outcomes([tmp_path, tmp_path / "a"]) == [result(b=1)]
    result(b=2).write(tmp_path / "b/result.json")
    with pytest.raises(DapeError, match="different scores"):
        read_outcomes([tmp_path])


def test_table_command(tmp_path):
    for index, run in enumerate([*runs(1, 3, method="a"), *runs(2, 6, method="b")]):
        run.write(tmp_path / f"{index}/result.json")

    def table(*arguments):
        return CliRunner().invoke(app, ["table", *map(str, arguments)], catch_exceptions=False)

    rows = json.loads(table(tmp_path, "--format", "json", "--published").stdout)
    assert [(row["runs"], row["nAP50"]["mean"]) for row in rows[:3]] == [(2, 2), (2, 4), (None, 57)]
    plots = ["--plot-shots", tmp_path / "k.svg", "--plot-seeds", tmp_path / "n.svg"]
    both = table(tmp_path, "--versus", "a", *plots).stdout
    assert all(f"| {mean} ±" in both for mean in ("2.0", "4.0", "+2.0"))
    assert ",difference," in table(tmp_path, "--versus", "a", "--format", "csv").stdout
    latex = ["--format", "latex", "--caption", "50% of it.", "--label"]
    text = table(tmp_path, "--versus", "a", *latex, "tab:a").stdout
    assert text.count(r"\caption{50\% of it. ") == 2
    assert re.findall(r"\\label\{(.*?)\}", text) == ["tab:a", "tab:a-2"]
    assert "may hold only" in table(tmp_path, *latex, r"}\input{x").output
    assert all("<svg" in (tmp_path / name).read_text() for name in ("k.svg", "n.svg"))
    assert "holds no result.json" in table(tmp_path / "nothing").output


def test_rows_over_different_seeds_say_so():
    rows = aggregate([*runs(1, 2, 3, method="a"), *runs(1, None, 2, 3, method="b")])
    assert [line["runs"] for line in cells(rows, "grid")] == ["3", "3"]
    assert "different seeds: 0-2; 0,2-3." in to_markdown([build_table(rows)])
    assert "seeds" not in to_markdown([build_table(rows[:1])])


def in_domains(**values):
    return [
        run
        for name, own in values.items()
        for run in runs(
            *own, benchmark="sets", metric="coco", dataset=name, test_set=name, part="val"
        )
    ]


def test_data_sets_get_a_column_each_and_a_mean_taken_seed_by_seed():
    rows = aggregate(in_domains(a=(10, 30), b=(50, 34)))
    (mean,) = [row for row in rows if row["dataset"] == "mean"]
    low, high = stats.ttest_1samp([30, 32], 0).confidence_interval()
    assert mean["nAP"] == pytest.approx({"mean": 31, "ci95": (high - low) / 2})
    (line,) = cells(rows, None)
    assert [(name, text[:4]) for name, text in line.items()][-3:] == [
        ("a", "20.0"),
        ("b", "42.0"),
        ("mean", "31.0"),
    ]


def test_there_is_no_mean_over_some_of_the_data_sets_or_over_unlike_seeds():
    whole = in_domains(a=(10,), b=(50,))
    partial = runs(90, benchmark="sets", dataset="a", test_set="a", part="val", method="other")
    means = [row["method"] for row in aggregate([*whole, *partial]) if row["dataset"] == "mean"]
    assert means == ["x"]
    assert len(aggregate(in_domains(a=(10, 30), b=(50,)))) == 2
