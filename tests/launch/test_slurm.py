"""Jobs on a real Slurm cluster of two nodes."""

import re
import shutil
import subprocess
import time
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM

from megatron_polygrpo import status
from megatron_polygrpo.config.reading import load_config
from megatron_polygrpo.launch.sbatch import BODY
from tests import forked, guides, tiny
from tests.evaluation.folders import write_benchmark
from tests.launch.jobs import queue, start_again, wait_for_requeue
from tests.processes import marked
from tests.sglang_envs import sglang_python

ON_CPUS = ["cluster.gpus_per_node=0", "cluster.cpus_per_slot=1", "cluster.nodes=2", "cluster.time=20"]
ENDLESS = ["train.steps=9999", "train.lr=1e-5", "checkpoint.every=9999"]


class Job:
    def __init__(self, toy, run, *settings):
        self.run, self.mark = run, str(run)
        marking = f"import os; os.environ['POLYGRPO_TEST_MARK'] = {self.mark!r}; os.chdir({str(run.parent)!r})"
        output = forked.polygrpo("submit", toy, f"run.dir={run}", *ON_CPUS, *settings, prelude=marking)
        self.id = re.search(r"Submitted job (\d+)", output)[1]

    @property
    def log(self):
        return (self.run / f"slurm-{self.id}.log").read_text()

    def field(self, name):
        shown = subprocess.check_output(["scontrol", "show", "job", self.id], text=True)
        return shown.split(f" {name}=")[1].split()[0]

    def state(self):
        time.sleep(0.2)
        return self.field("JobState")

    def reach(self, step):
        tiny.wait_until(lambda: len(tiny.metrics(self.run)) >= step or self.state() in ("FAILED", "COMPLETED"))
        assert len(tiny.metrics(self.run)) >= step, self.log

    def end(self):
        tiny.wait_until(lambda: self.state() in ("COMPLETED", "FAILED", "CANCELLED"))
        tiny.wait_until(lambda: not marked(self.mark), seconds=15)
        return self.state()

    def task(self, node):
        (found,) = (
            p
            for p in marked(self.mark)
            if p.environ().get("SLURM_PROCID") == str(node)
            and "train" in p.cmdline()
            and "POLYGRPO_WORKER" not in p.environ()
            and "srun" not in p.name()
        )
        return found


def test_two_nodes_train_against_sglang_in_an_awkward_folder(slurm, toy, tmp_path):
    """Ranks 0 and 1 are on one node; rank 2 and the server are on the other."""
    run = tmp_path / """a "b" 'c' $(touch planted) `touch planted` ${HOME} %j;*"""
    settings = ["parallel.dp=3", "rollout.backend=sglang", f"rollout.python={sglang_python()}", "train.steps=3"]
    job = Job(toy, run, *settings)
    assert job.end() == "COMPLETED", job.log
    assert job.field("NumNodes") == "2" and not list(tmp_path.rglob("planted"))
    assert [step["sampler_gap"] < 1e-4 for step in tiny.metrics(run)] == [True] * 3
    assert AutoModelForCausalLM.from_pretrained(run / "hf").config.model_type == "qwen2"


@pytest.mark.parametrize("preemptions", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_a_job_requeues_itself_and_ends_with_the_right_steps(slurm, toy, tmp_path, preemptions):
    job = Job(toy, tmp_path / "run", "parallel.pp=2", *ENDLESS, "train.steps=60", "checkpoint.keep=9")
    job.reach(2)
    subprocess.run(["scancel", "--batch", "--signal=USR1", job.id], check=True)  # as Slurm does before the time limit
    wait_for_requeue(job.id)
    assert status(job.run)["state"] == "queued"
    start_again(job.id)
    saved = len(tiny.metrics(job.run))
    assert [path.name for path in (job.run / "checkpoints").iterdir()] == [f"step-{saved:06}"] and saved < 60
    if preemptions:
        job.reach(saved + 2)
        subprocess.run(["scontrol", "requeue", job.id], check=True)  # as preemption does
        start_again(job.id)
    assert job.end() == "COMPLETED", job.log
    assert job.field("Restarts") == str(1 + preemptions) and f"from step {saved} to 60" in job.log
    assert [step["step"] for step in tiny.metrics(job.run)] == list(range(1, 61))


def test_the_time_limit_of_an_arrays_last_task_leaves_its_sibling_alone(slurm, tmp_path):
    """The job script's own logic, around a command that makes progress and then waits."""
    work = 'mkdir "$0"; touch "$POLYGRPO_PROGRESS"; exec sleep 300'
    lines = ["#!/usr/bin/env bash", f"run={tmp_path}/$SLURM_ARRAY_TASK_ID", f"polygrpo=(sh -c '{work}')"]
    lines += ['command=("$run")', "settings=()", "afterwards=()", "save_seconds=20", BODY.read_text()]
    (tmp_path / "array.sbatch").write_text("\n".join(lines))
    command = ["sbatch", "--parsable", "--array=0-1", "--requeue", "--mem=100M", "array.sbatch"]
    job = subprocess.check_output(command, cwd=tmp_path, text=True).strip()
    try:
        tiny.wait_until(lambda: len(list(tmp_path.glob("*/.progress"))) == 2, seconds=60)
        subprocess.run(["scancel", "--batch", "--signal=USR1", f"{job}_1"], check=True)
        wait_for_requeue(f"{job}_1")
        assert "Restarts=0" in subprocess.check_output(["scontrol", "show", "job", f"{job}_0"], text=True)
        assert queue(f"--jobs={job}_0", "--format=%T") == ["RUNNING"]
    finally:
        subprocess.run(["scancel", job], check=True)


@pytest.mark.slow
def test_two_jobs_share_the_nodes_and_a_killed_rank_ends_only_its_own(slurm, toy, tmp_path):
    doomed, other = (Job(toy, tmp_path / name, "parallel.tp=2", *ENDLESS) for name in ("doomed", "other"))
    doomed.reach(1)
    other.reach(1)
    assert doomed.state() == other.state() == "RUNNING" and status(other.run)["state"] == "running"
    doomed.task(node=1).kill()
    killed = time.monotonic()
    assert doomed.end() == "FAILED" and time.monotonic() - killed < 60
    assert "node 1 (learner rank 1) was killed" in doomed.log and "Traceback" not in doomed.log

    other.reach(len(tiny.metrics(other.run)) + 1)
    subprocess.run(["scancel", other.id], check=True)
    assert other.end() == "CANCELLED" and other.field("Restarts") == "0"
    assert list((other.run / "checkpoints").glob("step-*")), "a cancelled job saves, and is not requeued"
    assert [status(job.run)["state"] for job in (doomed, other)] == ["failed", "stopped"]


def test_a_node_with_only_a_sampler_that_cannot_start_fails_the_job(slurm, toy, tmp_path):
    job = Job(toy, tmp_path / "run", "rollout.backend=sglang", "rollout.python=false")
    assert job.end() == "FAILED"
    assert "Sampler 0 could not start" in job.log and "sampler-0.log" in job.log
    assert status(job.run)["state"] == "failed" and "could not start" in status(job.run)["reason"]


@pytest.mark.slow
def test_the_plain_sbatch_file_trains(slurm, toy, tmp_path):
    script = tmp_path / "edited.sbatch"
    text = (Path(__file__).parents[2] / "launch" / "train.sbatch").read_text().replace("#SBATCH --gres=gpu:8\n", "")
    script.write_text(text.replace("polygrpo=(polygrpo)", f"polygrpo=({' '.join(tiny.command())})"))
    command = ["sbatch", "--wait", "--cpus-per-task=1", "--mem=4G", script, tmp_path / "run", toy, "train.steps=1"]
    subprocess.run(command, check=True, cwd=tmp_path)
    assert (tmp_path / "run" / "hf" / "config.json").exists()


@pytest.mark.slow
def test_the_script_in_a_copy_of_a_run_trains_the_copy(slurm, toy, tmp_path):
    run, copy = tmp_path / "run", tmp_path / "a copy"
    job = Job(toy, run, "cluster.nodes=1", "cluster.directives=[--hold]", "train.steps=1")
    subprocess.run(["scancel", job.id], check=True)
    shutil.copytree(run, copy)
    (copy / "job.sbatch").write_text((run / "job.sbatch").read_text().replace("#SBATCH --hold\n", ""))
    subprocess.run(["sbatch", "--wait", copy / "job.sbatch"], check=True, cwd=tmp_path)
    assert len(tiny.metrics(copy)) == 1 and not tiny.metrics(run)


def test_what_slurm_refuses_is_passed_on(slurm, toy, tmp_path):
    output = forked.polygrpo("submit", toy, f"run.dir={tmp_path}", *ON_CPUS, "cluster.partition=nope", status=2)
    assert "invalid partition" in output.lower()


def test_the_guide_to_a_first_job(slurm, toy, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plan, dry_run, selftest, submit, show = guides.open_guide("first-cluster-job")
    assert "It fits" in guides.run(plan) and "#SBATCH --account=my-project" in guides.run(dry_run)
    here = {"account": None, "partition": "main", "directives": []}
    small = [guides.shrinking(toy, cluster=here, data={"train": str(toy.parent / "problems.jsonl")}), *ON_CPUS]
    output = guides.run(selftest, *small)
    passed = [line[8:21].strip() for line in output.splitlines() if line.startswith("ok")]
    assert passed == ["Training", "Log-probs", "Gradients", "Weight sync", "Resume"]

    held = [*small, "cluster.directives=[--hold]"]
    job = re.search(r"Submitted job (\d+)", guides.run(submit, *held))[1]
    assert re.match(rf"State +queued\nDetail +Job {job} is waiting: JobHeld.*\nStep +0 of 1\n", guides.run(show))
    assert f"Job {job} is still in the queue" in guides.run(submit, *held, status=2)
    subprocess.run(["scancel", job], check=True)
    assert re.match(r"State +stopped\nDetail +Its job left the queue", guides.run(show))


def test_a_sweeps_array_is_queued_and_a_task_that_fails_before_it_trains_gives_the_cause(slurm, toy, tmp_path):
    words = [
        "sweep",
        toy,
        "train.lr=1e-3,1e-4",
        "train.steps=1,2",
        f"run.dir={tmp_path / 'sweep'}",
        "--slurm",
        *ON_CPUS,
    ]
    words += [f"eval.benchmarks=mgsm={write_benchmark(tmp_path / 'set')}", "eval.max_new_tokens=2"]
    printed = forked.polygrpo(*words, "cluster.directives=[--hold]", "cluster.setup=no-such-module load || exit")
    job = re.search(r"Submitted 4 runs as job (\d+)", printed)[1]
    try:
        subprocess.run(["scontrol", "release", f"{job}_1"], check=True)
        tiny.wait_until(lambda: status(tmp_path / "sweep")["runs"][1]["state"] == "failed", seconds=60)
        runs = status(tmp_path / "sweep")["runs"]
        assert [(run["state"], run["steps"]) for run in runs] == [
            ("queued", 1),
            ("failed", 2),
            ("queued", 1),
            ("queued", 2),
        ]
        assert "no-such-module: command not found" in runs[1]["reason"]
        assert load_config(f"{runs[3]['path']}/config.yaml").train.lr == 1e-4
    finally:
        subprocess.run(["scancel", job], check=True)
