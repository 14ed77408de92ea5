"""`polygrpo eval` with a server of its own."""

import psutil
import pytest

from tests import forked, tiny
from tests.evaluation.folders import write_benchmark
from tests.processes import living, with_text
from tests.sglang_envs import sglang_python


@pytest.mark.slow
def test_eval_replaces_a_killed_server_and_saves_every_response_once(toy, tmp_path):
    saved, log = tmp_path / "out" / "responses.jsonl", tmp_path / "log"
    settings = [f"eval.benchmarks=mgsm={write_benchmark(tmp_path / 'set', problems=60)}", "eval.max_new_tokens=8"]
    settings += ["eval.samples=2", "eval.temperature=1", "rollout.concurrency=8", "rollout.max_restarts=1"]
    settings += ["rollout.backend=sglang", f"rollout.python={sglang_python()}"]
    process = forked.start(log, "eval", toy.parent / "model", toy, *settings, "--out", saved.parent)
    try:
        tiny.wait_until(lambda: tiny.read_lines(saved) or not process.is_alive())
        family = psutil.Process(process.pid).children(recursive=True)
        with_text(family, "sglang_main.py")[0].kill()
        before = tiny.read_lines(saved)
        process.join(300)
    finally:
        process.kill()
    assert process.exitcode == 0 and log.read_text().count("Recovering, attempt 1 of 1") == 1, log.read_text()
    rows = tiny.read_lines(saved)
    assert 0 < len(before) < len(rows) and rows[: len(before)] == before
    keys = sorted((row["question_language"], row["problem"], row["sample"]) for row in rows)
    assert keys == [(language, n, sample) for language in ("en", "th") for n in range(60) for sample in range(2)]
    assert not living(family)
