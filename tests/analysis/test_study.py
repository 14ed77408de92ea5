import re
import shutil
import subprocess

import pytest

from megatron_polygrpo.analysis.study import Study, plan_study
from megatron_polygrpo.base.errors import UserError
from megatron_polygrpo.cli import main
from tests import forked, tiny
from tests.evaluation.folders import write_benchmark, write_lines
from tests.launch.jobs import queue, start_again, wait_for_requeue

ARMS = ["polygrpo", "grpo-english"]


def test_a_study_stops_here_and_ends_as_a_slurm_array_that_times_out_while_evaluating(toy, tmp_path, slurm):
    folder = tmp_path / "a study"
    words = ["study", toy, "--seeds", "2", f"run.dir={folder}", "train.steps=1", "eval.max_new_tokens=4"]
    words += [f"eval.benchmarks=mgsm={write_benchmark(tmp_path / 'set')}"]
    words += ["cluster.gpus_per_node=0", "cluster.cpus_per_slot=1"]
    process = forked.start(log := tmp_path / "log", *words)
    try:
        tiny.wait_until(lambda: not process.is_alive() or (log.exists() and "Run 3 of" in log.read_text()))
    finally:
        process.terminate()
        process.join()
    study = Study(folder)
    assert process.exitcode == 75 and study.unfinished() == [(arm, 1) for arm in ARMS], log.read_text()

    submitted = forked.polygrpo(*words, "--slurm")
    task = re.search(r"Submitted 2 runs as job (\d+)", submitted)[1] + "_0"
    tiny.wait_until(lambda: f"{task}.1" in queue("--steps", "--format=%i"))  # it has trained, and is evaluating
    subprocess.run(["scancel", "--batch", "--signal=USR1", task], check=True)  # as Slurm does before the time limit
    wait_for_requeue(task)
    assert (ARMS[0], 1) in study.unfinished() and "requeueing" in (folder / f"slurm-{task}.log").read_text()
    start_again(task)
    tiny.wait_until(lambda: not queue())
    assert (folder / "tables" / "study.csv").exists(), [log.read_text() for log in folder.glob("slurm-*.log")]
    printed = forked.polygrpo(*words)

    for run in study.runs():  # as one does to free a disk
        shutil.rmtree(study.run(*run).checkpoint_root)
    written = {path: path.stat().st_mtime_ns for path in folder.glob("*/seed-*/**/*")}
    assert forked.polygrpo(*words) == printed
    assert {path: path.stat().st_mtime_ns for path in folder.glob("*/seed-*/**/*")} == written

    rollouts = {run: tiny.read_lines(study.run(*run).rollout_file(1)) for run in study.runs()}
    questions = {run: [row["question"] for row in rows] for run, rows in rollouts.items()}
    assert questions["polygrpo", 0] == questions["grpo-english", 0] != questions["polygrpo", 1]
    assert {row["language"] for row in rollouts["grpo-english", 1]} == {"en"}
    sampled = sum(len(row["response_ids"]) for seed in (0, 1) for row in rollouts["polygrpo", seed])
    assert re.search(rf"(?m)^mgsm +en +polygrpo .* {round(sampled / 2)}$", printed), printed
    forked.polygrpo("report", folder)
    assert "grpo-english, seed-0, step 1" in (folder / "report.html").read_text()


def test_every_variant_is_an_arm(toy):
    variants = ["all-free", "none-free", "no-format-reward", "gspo", "grpo-question-language"]
    variants += ["native-instruction", "forced-prefix", "paraphrase", "adaptive", "dapo", "cispo"]
    study, configs = plan_study(str(toy), ["run.seed=5", "train.updates_per_step=4"], [*ARMS, *variants], 2)
    assert str(study.folder) == "runs/toy-study" and len(configs) == 26
    config = configs["no-format-reward", 6]
    assert (config.reward.format, config.run.seed) == (0, 6)
    assert config.run.dir == "runs/toy-study/no-format-reward/seed-6"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("method: {free: 3}", "7 responses to a question, and the config has 5"),
        ("train: {lr: 0.1}", "sets train.lr"),
        ("method: {free: 1}", "have the same settings"),
    ],
)
def test_an_unmatched_arm_is_refused(toy, tmp_path, text, message):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        plan_study(str(toy), [], ["polygrpo", str(tmp_path / "mine.yaml")], 2)


@pytest.mark.parametrize("has_begun", [False, True])
@pytest.mark.parametrize(
    ("arm", "message"),
    [("gspo", "no effect at one update a step"), ("cispo", "add train.updates_per_step=4 to the command")],
)
def test_an_arm_that_needs_more_updates_says_so(toy, tmp_path, capsys, has_begun, arm, message):
    if has_begun:
        plan_study(str(toy), [f"run.dir={tmp_path}"], ARMS, 2)[0].save()
        write_lines(tmp_path / "polygrpo" / "seed-0" / "metrics.jsonl", [{"step": 1}])
    with pytest.raises(SystemExit, match="2"):
        main(["study", str(toy), f"run.dir={tmp_path}", "--arms", f"{arm},polygrpo"])
    assert message in capsys.readouterr().err


def test_a_begun_study_takes_more_seeds_and_arms_but_no_other_schedule(toy, tmp_path):
    def save(extras=(), arms=ARMS, seeds=2):
        plan_study(str(toy), [f"run.dir={tmp_path}", "train.updates_per_step=2", *extras], arms, seeds)[0].save()

    save()
    write_lines(tmp_path / "polygrpo" / "seed-0" / "metrics.jsonl", [{"step": 1}])
    for extras, arms in [(["train.lr=0.1"], ARMS), (["train.steps=9"], ["gspo", "all-free"]), (["eval.limit=1"], ARMS)]:
        with pytest.raises(UserError, match=f"{extras[0].partition('=')[0]} was"):
            save(extras, arms)
    save(["parallel.dp=2", "train.micro_batch_tokens=64"], [*ARMS, "gspo"], 3)
    assert len(Study(tmp_path).unfinished()) == 9
