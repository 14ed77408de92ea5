"""`polygrpo train` with real SGLang servers, seen from outside."""

import json
import re
import signal
from contextlib import suppress
from statistics import fmean

import psutil
import pytest

from tests import forked, tiny
from tests.processes import running, with_text
from tests.sglang_envs import sglang_python


def sglang(toy, run, *settings):
    return [
        "train",
        toy,
        f"run.dir={run}",
        "rollout.backend=sglang",
        f"rollout.python={sglang_python()}",
        *settings,
    ]


def asked(run):
    rows = (row for path in sorted((run / "rollouts").iterdir()) for row in tiny.read_lines(path))
    return [(row["step"], row["question"], row["language"]) for row in rows]


def check_secrecy(run, family, servers):
    addresses = list((run / "live").glob("sampler-*.json"))
    keys = [json.loads(path.read_text())["key"] for path in addresses]
    assert len(set(keys)) == servers and all(path.stat().st_mode & 0o077 == 0 for path in addresses)
    listening = []
    for process in family:
        with suppress(psutil.NoSuchProcess):
            assert not any(key in " ".join(process.cmdline()) for key in keys)
            listening += [c.laddr for c in process.net_connections() if c.status == psutil.CONN_LISTEN]
    assert len(listening) > 4 and {address.ip for address in listening} == {"127.0.0.1"}, listening
    return keys


def test_learns_in_secret_on_two_servers(toy, tmp_path):
    run = tmp_path / "run"
    settings = ["train.steps=12", "rollout.replicas=2", "train.micro_batch_tokens=128"]
    with running(tmp_path / "log", *sglang(toy, run, *settings)) as process:
        tiny.wait_until(lambda: tiny.metrics(run), process)
        keys = check_secrecy(run, process.family(), servers=2)
    assert process.returncode == 0
    steps = tiny.metrics(run)
    assert fmean(step["reward"] for step in steps[-3:]) > fmean(step["reward"] for step in steps[:3]) + 0.3
    assert steps[0]["kl"] == 0 < steps[1]["kl"]
    assert len(steps) == 12 and max(step["sampler_gap"] for step in steps) < 1e-4
    assert all("Prefill batch" in (run / "logs" / f"sampler-{n}.log").read_text() for n in range(2))
    for path in (path for path in tmp_path.rglob("*") if path.is_file()):
        assert not any(key.encode() in path.read_bytes() for key in keys), path


@pytest.mark.parametrize("fault", [pytest.param(signal.SIGKILL, marks=pytest.mark.slow), signal.SIGSTOP])
def test_survives_a_dead_or_a_hung_server(tmp_path, fault):
    toy = tiny.make_brief_task(tmp_path)
    run, log = tmp_path / "run", tmp_path / "log"
    settings = ["train.steps=400", "rollout.stall_seconds=15", "rollout.max_restarts=1", "train.max_tied_steps=999"]
    with running(log, *sglang(toy, run, *settings, "train.lr=1e-4", *tiny.CARRYING)) as process:
        for _ in range(1 if fault == signal.SIGSTOP else 2):  # a recovery renews the allowance of restarts
            steps = len(tiny.metrics(run))
            tiny.wait_until(lambda: len(tiny.metrics(run)) > steps + 2, process)  # noqa: B023
            (scheduler,) = with_text(process.family(), "sglang::scheduler")
            scheduler.send_signal(fault)
        steps = len(tiny.metrics(run))
        tiny.wait_until(lambda: len(tiny.metrics(run)) > steps + 2, process)
        process.kill()  # and `running` sees that nothing is left, the stopped scheduler included
    text = log.read_text()
    assert len(re.findall("Recovering, attempt 1 of 1", text)) == (1 if fault == signal.SIGSTOP else 2)
    assert ("answered nothing" in text) == (fault == signal.SIGSTOP)
    steps = tiny.metrics(run)
    assert [step["step"] for step in steps] == list(range(1, len(steps) + 1))
    assert sum(step["groups"] for step in steps) + steps[-1]["carried"] == 4 * len(steps)
    assert any(step["stale_tokens"] for step in steps)
    assert max(step["sampler_gap"] for step in steps) < 1e-4


@pytest.mark.slow
def test_resumes_with_the_same_questions_and_bounds_its_restarts(toy, tmp_path):
    """The server is tensor-parallel. At first it shares the learner's slots, and gets weights in shared memory."""
    run, plain, log = tmp_path / "run", tmp_path / "plain", tmp_path / "log"
    shared = ["parallel.tp=2", "rollout.placement=shared", "rollout.max_restarts=0", "train.steps=400"]
    with running(log, *sglang(toy, run, "rollout.tp=2", *shared)) as process:
        tiny.wait_until(lambda: len(tiny.metrics(run)) > 1, process)
        check_secrecy(run, process.family(), servers=1)
        with_text(process.family(), "sglang_main.py")[0].kill()
    assert process.returncode == 1 and re.search(r"Sampler 0 \(log: .*sampler-0.log.*Giving up", log.read_text())
    done = len(tiny.metrics(run))
    assert (run / "checkpoints" / f"step-{done:06}").is_dir(), "the steps before the failure were not saved"
    assert max(step["sampler_gap"] for step in tiny.metrics(run)) < 1e-4

    apart = ["rollout.tp=2", "rollout.max_staleness=1", "train.tied_keep=1"]
    tiny.polygrpo(*sglang(toy, run, f"train.steps={done + 4}", *apart))
    forked.polygrpo("train", toy, f"run.dir={plain}", f"train.steps={done + 4}")
    assert asked(run) == asked(plain)
    first, *ahead = (step["sampler_gap"] for step in tiny.metrics(run)[done:])
    assert first < 1e-4 < 1e-3 < min(ahead), "the sampler has the checkpoint's weights, and then runs a step ahead"


SWAP_SHARDS_AFTER_STEP_3 = """
from megatron_polygrpo.rollout.transports import Ipc
send = Ipc.send
Ipc.send = lambda self, handles, version: send(self, handles[:: -1 if version.endswith("-3") else 1], version)
"""


def test_shards_cross_stages_to_a_server_with_more_ranks_than_kv_heads_and_a_swap_stops_the_run(tmp_path):
    """With LoRA, tied embeddings, a padded vocabulary and groups that are carried over."""
    toy = tiny.make_brief_task(tmp_path, tied=True, num_key_value_heads=1)
    settings = ["parallel.pp=2", "rollout.tp=2", "rollout.placement=shared", "train.lora_rank=4", *tiny.CARRYING]
    output = forked.polygrpo(*sglang(toy, tmp_path / "run", *settings), status=1, prelude=SWAP_SHARDS_AFTER_STEP_3)
    assert "though not by this run" in output
    steps = tiny.metrics(tmp_path / "run")
    weights = (tmp_path / "model" / "model.safetensors").stat().st_size
    assert len(steps) == 3 and max(step["sampler_gap"] for step in steps) < 1e-4
    assert 0.1 * weights < steps[0]["publish/bytes"] < 0.5 * weights


def test_a_server_that_cannot_start_is_named(toy, tmp_path):
    broken = tmp_path / "python"
    broken.write_text("#!/bin/sh\necho No module named sglang\nexit 1\n")
    broken.chmod(0o755)
    output = forked.polygrpo(*sglang(toy, tmp_path / "run", f"rollout.python={broken}"), status=1)
    assert "sampler-0.log" in output and "No module named sglang" in output


@pytest.mark.slow
@pytest.mark.parametrize("settings", [[], ["train.lora_rank=8", "train.lr=1e-2"]], ids=["whole", "lora"])
def test_qwen3_learns(tmp_path, settings):
    toy = tiny.make_task(tmp_path, tiny.make_model(tmp_path / "model", "qwen3", head_dim=16))
    forked.polygrpo(*sglang(toy, tmp_path / "run", "train.steps=16", *settings))
    steps = tiny.metrics(tmp_path / "run")
    assert fmean(step["reward"] for step in steps[-3:]) > fmean(step["reward"] for step in steps[:3]) + 0.15
    assert max(step["sampler_gap"] for step in steps) < 1e-4


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * ("mistral" in name)) for name in tiny.RELATIVES]
)
def test_a_server_holds_the_same_model_beyond_its_window(tmp_path, name):
    """Gemma's server is the one that keeps a whole embedding on each rank, and is to leave the vision tower out."""
    model = tiny.make_model(tmp_path / "model", **tiny.RELATIVES[name], vision=name == "gemma")
    layout = ["parallel.tp=2", "rollout.tp=2"] if name == "gemma" else []
    layout += ["rollout.max_prompt_tokens=60"]  # the check at start-up then fills the whole context
    forked.polygrpo(*sglang(tiny.make_task(tmp_path, model), tmp_path / "run", "train.steps=2", *layout))
    steps = tiny.metrics(tmp_path / "run")
    assert len(steps) == 2 and max(step["sampler_gap"] for step in steps) < 1e-4
