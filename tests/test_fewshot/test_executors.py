import os
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from chores import chore

from dape_tools.console import log_to_stderr
from fewshot.pipeline import slurm, steps
from fewshot.pipeline.jobs import Job
from fewshot.pipeline.local import Local
from fewshot.report.record import Failure, Result, read_outcomes
from fewshot.report.rows import aggregate


def test_a_failed_run_stops_no_other_and_a_rerun_clears_it(sweep, monkeypatch):
    def adapt(*arguments):
        return 1 / 0 if arguments[-2] == 0 else original(*arguments)

    original = steps.adapt
    with monkeypatch.context() as patch:
        patch.setattr(steps, "adapt", adapt)
        assert [type(outcome) for outcome in sweep.run()] == [Failure, Result]
    (row,) = aggregate(read_outcomes([sweep.out]))
    assert (row["seeds"], [failure["seed"] for failure in row["failed"]]) == ([1], [0])
    # The code has changed, so the earlier result of seed 1 stays beside the new one.
    assert [type(outcome) for outcome in replace(sweep).run()] == [Result] * 2
    assert len(read_outcomes([sweep.out])) == 3
    assert not list(sweep.out.rglob("failure.json"))


def test_a_failed_base_is_tried_once_and_fails_its_runs(sweep, monkeypatch):
    calls = []
    monkeypatch.setattr(steps, "train_base", lambda *_: calls.append(1) or 1 / 0)
    assert [failure.error for failure in sweep.run()] == ["ZeroDivisionError: division by zero"] * 2
    assert calls == [1]


def test_two_commands_share_the_work_and_repeat_none(tmp_path):
    both_at_work, done = threading.Barrier(2, timeout=20), []

    def produce(folder):
        if not folder.name.startswith("base"):
            both_at_work.wait()
        done.append(folder.name)
        (folder / "product").touch()

    base = replace(chore(tmp_path, "base"), produce=produce)
    jobs = [
        Job(base),
        *(Job(replace(chore(tmp_path, n, base), produce=produce), base) for n in "ab"),
    ]
    with ThreadPoolExecutor(2) as commands:
        first = commands.submit(Local().run, jobs, "cpu")
        while not both_at_work.n_waiting:
            time.sleep(0.01)
        assert commands.submit(Local().run, jobs, "cpu").result() == first.result() == {}
    assert sorted(done) == sorted(job.stage.folder.name for job in jobs)


def test_workers_keep_the_order_and_outlive_a_killed_job(tmp_path):
    base, broken = chore(tmp_path, "base"), chore(tmp_path, "raises")
    runs = [chore(tmp_path, name, base) for name in ("dies", "a", "b")]
    jobs = [Job(base), *(Job(run, base) for run in runs), Job(broken)]
    jobs.append(Job(chore(tmp_path, "orphan", broken), broken))
    errors = Local(processes=2).run(jobs, "cpu")
    assert [job.stage.done for job in jobs] == [True, False, True, True, False, False]
    assert "killed" in errors[runs[0].folder]
    assert errors[broken.folder] == "ValueError: as asked"
    assert (base.folder / "product").read_text() != str(os.getpid())


def test_a_run_travels_without_the_training_set(sweep):
    run = sweep.runs[0]
    portable = Job(run.test, run.base).portable()
    assert portable.folder == run.test.folder
    assert sweep.benchmark.train.records[0]["file_name"] in repr(run.test)
    assert sweep.benchmark.train.records[0]["file_name"] not in repr(portable)


@pytest.mark.skipif(
    not os.environ.get("DAPE_TEST_SLURM"), reason="set DAPE_TEST_SLURM to use Slurm"
)
@pytest.mark.parametrize("command", [["scontrol", "requeue"], ["scancel"]])
def test_slurm_picks_up_an_interrupted_job(sweep, tmp_path, monkeypatch, command):
    monkeypatch.setattr(slurm, "SECONDS_BETWEEN_LOOKS", 1)
    overrides = [*sweep.overrides, "SOLVER.MAX_ITER", "150", "SOLVER.CHECKPOINT_PERIOD", "10"]
    sweep = replace(
        sweep, overrides=overrides, executor=slurm.Slurm(tmp_path / "logs", {}, log_to_stderr)
    )
    with ThreadPoolExecutor(2) as thread:
        outcomes = thread.submit(sweep.run)
        while not (list(sweep.out.rglob("last_checkpoint")) or outcomes.done()):
            time.sleep(0.1)
        base = min(int(file.name.split("_")[0]) for file in tmp_path.glob("logs/*_submission.sh"))
        thread.submit(replace(sweep).run)  # a second command takes the same jobs over
        time.sleep(2)
        assert len(list(tmp_path.glob("logs/*_submission.sh"))) == 3
        subprocess.run([*command, str(base)], check=True)
    if command == ["scancel"]:
        assert {f.error for f in outcomes.result()} == {
            f"Slurm job {base} was cancelled or killed."
        }
        assert [type(outcome) for outcome in replace(sweep).run()] == [Result] * 2
    else:
        assert [type(outcome) for outcome in outcomes.result()] == [Result] * 2
    logs = "".join(file.read_text() for file in tmp_path.glob("logs/*.out"))
    assert logs.count(f"Running {sweep.runs[0].base.folder}") == 2
