import json
import os
import re
import signal
import subprocess
import sys
from importlib import metadata

import pytest

import megatron_polygrpo
from megatron_polygrpo.base.logs import NO_PROGRESS_BARS
from tests import tiny


def test_it_works_twice_in_one_process_and_leaves_nothing_behind(toy, tmp_path, capsys, monkeypatch):
    """Under capsys, as in a notebook, sys.stderr is not a file."""
    for name in NO_PROGRESS_BARS:  # other tests' commands set them
        monkeypatch.delenv(name, raising=False)
    before = dict(os.environ), [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    first = megatron_polygrpo.train(toy, f"run.dir={tmp_path}", "train.steps=1")
    run = megatron_polygrpo.train(json.loads(toy.read_text()), {"run": {"dir": tmp_path}, "train.steps": 2})
    assert (first.model_path.name, run.model_path.name) == ("hf-step-000001", "hf")
    assert [step["step"] for step in run.metrics] == [1, 2] and (run.model_path / "config.json").exists()
    log = capsys.readouterr().err
    assert "step 2/2" in log and megatron_polygrpo.status(run)["state"] == "finished"
    results = megatron_polygrpo.evaluate(
        first, f"eval.benchmarks=toy={toy.parent / 'problems.jsonl'}", "eval.max_new_tokens=1"
    )
    assert results.metrics["toy/truncated/all"] == 1 and results.path == tmp_path / "eval/step-000001"
    assert not re.search(r"%\||it/s|B/s", log + capsys.readouterr().err), "a log has no progress bar"
    with pytest.raises(megatron_polygrpo.UserError, match="^parallel.tp=3 does not divide"):
        megatron_polygrpo.train(toy, f"run.dir={tmp_path}", "parallel.tp=3")
    assert before == (dict(os.environ), [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)])


# It saves on SIGTERM, as training does, and prints on the way.
SAVER = """if True:
    import pathlib, signal, sys
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    print("ready", flush=True)
    signal.sigwait([signal.SIGTERM])
    print("saving " * 20000, flush=True)
    pathlib.Path("saved").touch()
"""
CALLER = f"""if True:
    import signal, sys, megatron_polygrpo
    from megatron_polygrpo.distributed import processes
    processes.POLYGRPO = [sys.executable, "-c", {SAVER!r}]
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
    megatron_polygrpo.evaluate("model")
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGALRM, signal.SIGKILL])
def test_the_command_gets_to_save_however_its_caller_ends(tmp_path, number):
    with subprocess.Popen([sys.executable, "-c", CALLER], cwd=tmp_path, stderr=subprocess.PIPE) as caller:
        assert caller.stderr.readline() == b"ready\n"
        caller.send_signal(number)
        caller.communicate()
    assert caller.returncode == (1 if number == signal.SIGALRM else -number)
    assert number == signal.SIGKILL or (tmp_path / "saved").exists(), "the caller did not wait"
    tiny.wait_until((tmp_path / "saved").exists, seconds=30)


def test_version():
    assert tiny.polygrpo("--version").stdout == f"polygrpo {metadata.version('megatron-polygrpo')}\n"
