"""`polygrpo status` on real runs. The states that need Slurm are in test_slurm.py."""

import json
import os
import re
import shutil
import signal
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

import megatron_polygrpo
from megatron_polygrpo.base.attempt import Attempt, holding, note_submission
from megatron_polygrpo.base.files import lines_backwards
from megatron_polygrpo.base.run_folder import RunFolder
from megatron_polygrpo.cli import main
from tests import forked, tiny
from tests.evaluation.folders import write_lines


def status(run):
    return megatron_polygrpo.status(run)


def backdate(path, seconds):
    os.utime(path, (time.time() - seconds,) * 2)


def test_a_run_runs_stalls_stops_is_killed_and_finishes(toy, tmp_path, capsys):
    run = tmp_path / "run"
    log = tmp_path / "log"
    words = ["train", toy, f"run.dir={run}", "train.steps=9999", "train.lr=1e-5", "checkpoint.every=9999"]

    def training_past(step):
        process = forked.start(log, *words)
        tiny.wait_until(lambda: len(tiny.metrics(run)) > step or not process.is_alive())
        return process

    process = training_past(0)
    try:
        found = status(run)
        assert (found["state"], found["steps"], found["checkpoint"]) == ("running", 9999, None), log.read_text()
        assert found["seconds_left"] > 0 and found["log"] == str(log)
        os.kill(process.pid, signal.SIGSTOP)
        backdate(run / ".lock", 61)
        assert status(run)["state"] == "stalled" and "no life" in status(run)["reason"]
    finally:
        os.kill(process.pid, signal.SIGCONT)
        process.terminate()
        process.join()
    saved = len(tiny.metrics(run))
    assert [status(run)[key] for key in ("state", "step", "checkpoint_step")] == ["stopped", saved, saved]

    forked.polygrpo(*words, "run.seed=1", status=2)
    assert status(run)["state"] == "stopped", "a refused command is no failure of the run"

    process = training_past(saved)
    process.kill()
    process.join()
    tiny.wait_until(lambda: status(run)["state"] == "failed", seconds=10)
    assert "killed" in status(run)["reason"]

    forked.polygrpo(*words, f"train.steps={saved}")
    main(["status", str(run), "--json"])
    found = json.loads(capsys.readouterr().out)
    assert (found["state"], found["step"], found["steps"], found["seconds_left"]) == ("finished", saved, saved, 0)
    assert found["scores"]["training"]["reward"] == tiny.metrics(run)[-1]["reward"]
    (run / ".attempt.json").unlink()  # as in a run of an earlier release
    assert status(run)["state"] == "finished"
    lines = log.read_text().splitlines()
    assert all(re.match(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d |polygrpo: stopped", line) for line in lines), lines


@pytest.fixture
def stepping(tmp_path):
    """A run that this process holds, 30 steps into 100 at 100 s each."""
    run = RunFolder(tmp_path)
    with holding(run), Attempt(run) as attempt:
        attempt.begin("training", from_step=0, steps=100, silent_seconds=120, idle_seconds=600, since=0)
        steps = [{"step": step, "seconds/step": 100 if step > 10 else 9999, "reward": None} for step in range(1, 31)]
        steps[3] |= {"eval/mgsm/strict/all": 0.25, "eval/mgsm/strict/de": 0.5}
        write_lines(run.metrics, steps)
        yield run


def test_a_living_run_that_ends_no_step_has_stalled_unless_it_is_evaluating(stepping):
    backdate(stepping.metrics, 900)
    assert (status(stepping.path)["state"], status(stepping.path)["seconds_left"]) == ("running", 7000)
    backdate(stepping.metrics, 1100)
    assert status(stepping.path)["state"] == "stalled"
    write_lines(stepping.periodic / ".step-000030.partial" / "responses.jsonl", [{}])
    assert status(stepping.path)["state"] == "running"
    assert status(stepping.path)["scores"]["eval"] == {"step": 4, "mgsm/strict": 0.25}


def test_a_half_written_line_is_passed_over_and_a_damaged_one_is_named(stepping):
    with stepping.metrics.open("a", buffering=1) as file:
        file.write('{"step": 31, "sec')
        file.flush()
        assert status(stepping.path)["step"] == 30
        file.write("\n")
    with pytest.raises(megatron_polygrpo.UserError, match="metrics.jsonl is damaged"):
        status(stepping.path)


def test_a_run_that_was_refused_at_its_start_gives_the_cause_as_plain_text(toy, tmp_path, capsys):
    with pytest.raises(megatron_polygrpo.UserError, match="is not the folder of a run"):
        status(tmp_path)
    forked.polygrpo("train", toy, f"run.dir={tmp_path}", "reward.custom=\x1b[2Jgone.py:f", status=2)
    main(["status", str(tmp_path)])
    shown = capsys.readouterr().out
    assert re.match(r"State +failed\nCause .*gone.py", shown) and "\x1b" not in shown


def test_a_job_stays_queued_where_slurm_cannot_be_asked_and_a_copy_has_no_job(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    (tmp_path / "run").mkdir()
    note_submission(RunFolder(tmp_path / "run"), "7", tmp_path / "slurm-7.log", 5)
    assert [status(tmp_path / "run")[key] for key in ("state", "step", "steps", "job")] == ["queued", 0, 5, "7"]
    copy = status(shutil.copytree(tmp_path / "run", tmp_path / "copy"))
    assert (copy["state"], copy["job"]) == ("stopped", None)


@given(st.lists(st.sampled_from([b"\n", b"a", b"\r", b"\xff"]), max_size=8).map(b"".join))
def test_lines_backwards_are_the_whole_lines(tmp_path_factory, content):
    path = tmp_path_factory.getbasetemp() / "lines"
    path.write_bytes(content)
    assert list(lines_backwards(path)) == content.split(b"\n")[-2::-1]
