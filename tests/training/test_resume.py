"""A run with the embedded sampler: what it leaves, and that nothing done to it changes where it ends."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForCausalLM, AutoTokenizer

from megatron_polygrpo.config.reading import load_config
from tests import forked, tiny
from tests.learner.cases import relative_error
from tests.processes import running, with_text

STEPS = 7
SETTINGS = [f"train.steps={STEPS}", "checkpoint.every=1", "checkpoint.keep=99", "train.warmup_steps=5"]
SETTINGS += ["method.beta=0.1", "train.updates_per_step=2"]


@pytest.fixture(scope="module")
def unbroken(toy, tmp_path_factory):
    run = tmp_path_factory.mktemp("unbroken") / "run"
    output = tiny.polygrpo("train", toy, f"run.dir={run}", *SETTINGS).stderr
    assert "Warning" not in output and f"step {STEPS}/{STEPS}" in output
    return run


def weights(folder):
    return AutoModelForCausalLM.from_pretrained(folder).state_dict()


def figures(run):
    return [{key: value for key, value in step.items() if "second" not in key} for step in tiny.metrics(run)]


def killed_after(unbroken, step, run):
    """As a kill leaves it: the metrics and rollouts are ahead of the newest checkpoint, and a save is half done."""
    shutil.copytree(unbroken, run, ignore=shutil.ignore_patterns("hf"))
    (run / "checkpoints" / f"step-{step + 1:06}").rename(run / "checkpoints" / f".step-{step + 1:06}.partial")
    for later in range(step + 2, STEPS + 1):
        shutil.rmtree(run / "checkpoints" / f"step-{later:06}")
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 8, "rew')
    return run


def assert_same_run(run, unbroken):
    assert figures(run) == figures(unbroken)
    torch.testing.assert_close(weights(run / "hf"), weights(unbroken / "hf"), rtol=0, atol=0)
    for path in (unbroken / "rollouts").iterdir():
        assert (run / "rollouts" / path.name).read_bytes() == path.read_bytes()


def test_what_a_run_leaves(unbroken, toy):
    steps = tiny.metrics(unbroken)
    assert [step["step"] for step in steps] == list(range(1, STEPS + 1))
    assert [step["lr"] for step in steps] == pytest.approx([3e-3 * min(1, n / 5) for n in range(1, STEPS + 1)])
    wanted = {"reward", "reward/free", "accuracy/free", "rewards/letters", "entropy", "kl", "sampler_gap", "tied"}
    wanted |= {"response_length", "truncated", "grad_norm", "seconds/sample", "seconds/learn", "tokens_per_second"}
    assert wanted <= steps[-1].keys() and steps[-1]["kl"] > 0
    assert load_config(str(unbroken / "config.yaml")).train.precision == "fp32"

    rows = tiny.read_lines(unbroken / "rollouts" / "step-000001.jsonl")
    tokenizer = AutoTokenizer.from_pretrained(unbroken / "hf")
    assert tokenizer.decode(rows[0]["prompt_ids"]) == f"<|im_start|>{rows[0]['question']}<|im_end|><|im_start|>"
    # The learner read the sampled ids, which encoding the text again would not give back.
    assert any(tokenizer.encode(row["response"]) != row["response_ids"] for row in rows)
    assert steps[0]["tied"] == 0
    assert steps[0]["tokens/trained"] == sum(len(row["prompt_ids"] + row["response_ids"]) - 1 for row in rows)
    assert max(step["sampler_gap"] for step in steps) < 1e-4


@pytest.mark.parametrize("step", [0, 2, 3, 6], ids=["before-any", "mid-epoch", "epoch-end", "last-but-one"])
def test_resuming_equals_an_unbroken_run_bit_for_bit(unbroken, toy, tmp_path, step):
    run = killed_after(unbroken, step, tmp_path / "run")
    forked.polygrpo("train", toy, f"run.dir={run}", *SETTINGS)
    assert_same_run(run, unbroken)
    board = EventAccumulator(str(run / "tensorboard")).Reload()
    assert [event.step for event in board.Scalars("reward")] == list(range(1, STEPS + 1))
    assert not list(run.glob("checkpoints/.*"))


@pytest.mark.parametrize(
    "legs",
    [
        pytest.param({3: "parallel.tp=2", 5: "parallel.dp=2"}, id="tp-dp"),
        pytest.param({3: "parallel.tp=2", 5: "parallel.dp=3", 6: "parallel.pp=2"}, id="all", marks=pytest.mark.slow),
    ],
)
def test_resuming_under_other_layouts_equals_it_to_rounding(unbroken, toy, tmp_path, legs):
    """Each leg reads what another layout wrote, and a larger train.steps just continues."""
    run = killed_after(unbroken, 2, tmp_path / "run")
    for steps, layout in (legs | {7: "parallel.tp=1"}).items():
        forked.polygrpo("train", toy, f"run.dir={run}", *SETTINGS, f"train.steps={steps}", layout)
    assert [step["reward"] for step in figures(run)] == [step["reward"] for step in figures(unbroken)]
    assert [step["kl"] for step in figures(run)] == pytest.approx([step["kl"] for step in figures(unbroken)], 1e-3)
    ours, theirs, start = weights(run / "hf"), weights(unbroken / "hf"), weights(toy.parent / "model")
    assert max(relative_error(ours[key] - start[key], theirs[key] - start[key]) for key in start) < 3e-3
    assert (run / "hf-step-000003" / "config.json").exists()


@pytest.mark.slow
def test_training_starts_from_a_converted_checkpoint_and_under_torchrun(unbroken, toy, tmp_path):
    forked.polygrpo("convert", "to-megatron", toy.parent / "model", tmp_path / "converted")
    run = tmp_path / "run"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    torchrun += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    settings = [f"run.dir={run}", f"model.path={tmp_path / 'converted'}", *SETTINGS, "parallel.pp=2"]
    subprocess.run([*torchrun, *tiny.command("train", toy, *settings)[1:]], check=True)
    assert [step["reward"] for step in figures(run)] == [step["reward"] for step in figures(unbroken)]
    fingerprints = [json.loads((folder / "run.json").read_text())["fingerprints"] for folder in (run, unbroken)]
    assert fingerprints[0] == fingerprints[1]


def test_periodic_evaluation_joins_the_metrics_and_is_made_up_for_after_a_kill(toy, tmp_path):
    settings = [f"run.dir={tmp_path}", "eval.every=2", f"eval.benchmarks=toy={toy.parent / 'problems.jsonl'}"]
    settings += ["eval.max_new_tokens=8"]
    forked.polygrpo("train", toy, *settings, "train.steps=2")
    first, second = tiny.metrics(tmp_path)
    cut_short = {key: value for key, value in second.items() if not key.startswith("eval/")}
    (tmp_path / "metrics.jsonl").write_text(f"{json.dumps(first)}\n{json.dumps(cut_short)}\n")
    forked.polygrpo("train", toy, *settings, "train.steps=4")
    assert ["eval/toy/strict/en" in step for step in tiny.metrics(tmp_path)] == [False, True, False, True]
    assert tiny.metrics(tmp_path)[1] == second


@pytest.mark.parametrize(
    ("number", "status"),
    [
        (signal.SIGTERM, 75),
        pytest.param(signal.SIGINT, 130, marks=pytest.mark.slow),
        pytest.param(signal.SIGKILL, -9, marks=pytest.mark.slow),
    ],
)
def test_signals_save_and_leave_no_process(toy, tmp_path, number, status):
    run, log = tmp_path / "run", tmp_path / "log"
    arguments = ["train", toy, f"run.dir={run}", "train.steps=9999", "checkpoint.every=9999", "parallel.tp=2"]
    arguments += ["checkpoint.keep=1", "train.lr=1e-5"]
    with running(log, *arguments, start_new_session=True) as process:
        tiny.wait_until(lambda: len(tiny.metrics(run)) > 1, process)
        assert "Another run is using" in forked.polygrpo(*arguments, status=2)
        os.killpg(process.pid, number)  # as a terminal does
    assert process.returncode == status
    if number != signal.SIGKILL:
        assert [path.name for path in (run / "checkpoints").iterdir()] == [f"step-{len(tiny.metrics(run)):06}"]
    assert "Traceback" not in log.read_text()


def test_a_dead_rank_ends_the_run_and_is_named(toy, tmp_path):
    run, log = tmp_path / "run", tmp_path / "log"
    with running(log, "train", toy, f"run.dir={run}", "train.steps=9999", "parallel.dp=2", "train.lr=1e-5") as process:
        tiny.wait_until(lambda: tiny.metrics(run), process)
        with_text(process.family(), "config.yaml")[0].kill()
    assert process.returncode == 1 and "Learner rank 1 died" in log.read_text() and "rank-1.log" in log.read_text()


def test_a_full_disk_leaves_the_last_checkpoint_intact(unbroken, toy, tmp_path):
    run = killed_after(unbroken, 3, tmp_path / "run")

    def fill_disk():  # the kernel refuses writes past this size, as it does when a disk is full
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))

    arguments = ["train", toy, f"run.dir={run}", *SETTINGS, "checkpoint.keep=1"]
    assert "could not be saved" in tiny.polygrpo(*arguments, status=1, preexec_fn=fill_disk).stderr
    assert sorted(path.name for path in (run / "checkpoints").iterdir())[-1] == "step-000003"
    forked.polygrpo(*arguments)
    assert_same_run(run, unbroken)
    assert [path.name for path in (run / "checkpoints").iterdir()] == [f"step-{STEPS:06}"]


def test_a_run_whose_groups_are_all_tied_stops_and_says_why(toy, tmp_path):
    settings = [f"run.dir={tmp_path}", "reward.custom=[]", "reward.accuracy=0", "train.max_tied_steps=3"]
    output = forked.polygrpo("train", toy, *settings, status=1)
    assert "Every group was tied in 3 steps" in output and "0% had the format" in output


def test_non_finite_gradients_are_skipped_and_then_stop_the_run(toy, tmp_path):
    # The first update is so large that every later forward pass overflows.
    settings = [f"run.dir={tmp_path}", "train.lr=1e30", "train.steps=9", "checkpoint.every=1", "checkpoint.keep=9"]
    output = forked.polygrpo("train", toy, *settings, "train.tied_keep=1", status=1)
    assert "Step 2 had a gradient that was not finite" in output and "not finite in 3 steps in a row" in output
    assert [step["grad_norm"] is None for step in tiny.metrics(tmp_path)] == [False, True, True, True]
    assert not list((tmp_path / "checkpoints").iterdir()), "the weights that diverged were saved"


def test_a_skipped_update_changes_neither_the_weights_nor_adam(toy, tmp_path):
    overflow = """if True:
        from megatron_polygrpo.learner.optimizer import Optimizer
        update = Optimizer.update
        def overflowing(self, lr, denominator):
            if self.updates == 1:
                self.sharded.model_chunks[0].buffers[0].grad_data[0] = float("inf")
            return update(self, lr, denominator)
        Optimizer.update = overflowing
    """
    forked.polygrpo("train", toy, f"run.dir={tmp_path}", "train.steps=2", "checkpoint.every=1", prelude=overflow)
    assert [step["skipped_updates"] for step in tiny.metrics(tmp_path)] == [0, 1]
    first, second = sorted((tmp_path / "checkpoints").iterdir())
    assert (first / "__0_0.distcp").read_bytes() == (second / "__0_0.distcp").read_bytes()
    assert json.loads((second / "polygrpo.json").read_text())["updates"] == 1
