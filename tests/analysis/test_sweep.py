import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

import megatron_polygrpo
from megatron_polygrpo.analysis.study import Study, plan_study
from megatron_polygrpo.analysis.sweep import plan_sweep, split_values
from megatron_polygrpo.base.errors import UserError
from megatron_polygrpo.base.files import lock
from megatron_polygrpo.cli import main
from tests import forked, guides, tiny
from tests.evaluation.folders import write_benchmark, write_lines

# Each command of the sweep is real, but is forked and does not import everything again.
FORKING = """if True:
    import os, megatron_polygrpo.cli, megatron_polygrpo.launch.study_runs as runs
    def run_polygrpo(arguments):
        if child := os.fork():
            return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        try:
            megatron_polygrpo.cli.main(arguments)
        except SystemExit as stop:
            os._exit(stop.code)
        os._exit(0)
    runs.run_polygrpo = run_polygrpo
"""


def test_a_sweep_goes_on_past_a_point_that_diverges(toy, tmp_path, capsys):
    folder = tmp_path / "sweep"
    words = ["sweep", toy, "train.lr=1e30,1e-3", f"run.dir={folder}", "train.steps=1", "eval.max_new_tokens=2"]
    words += [f"eval.benchmarks=mgsm={write_benchmark(tmp_path / 'set')}"]
    printed = forked.polygrpo(*words, status=1, prelude=FORKING)
    assert "1 of the sweep's 2 runs failed" in printed and "0.001" in (folder / "tables/sweep.csv").read_text()
    study = Study(folder)
    assert tiny.metrics(study.run("train.lr-0.001", 0).path)[0]["lr"] == 1e-3
    assert study.unfinished() == [("train.lr-1e+30", 0)]
    main(["status", str(folder)])
    _, diverged, finished, counts = capsys.readouterr().out.splitlines()
    assert re.match(r"lr=1e\+30 +0 +failed +1/1 .*blown up", diverged)
    assert re.match(r"lr=0.001 +0 +finished +1/1", finished) and counts == "1 failed, 1 finished"


def test_the_guides_sweep_is_one_array(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    guides.open_guide("first-cluster-job")
    sweep, status, _ = guides.open_guide("sweeps")
    main([*sweep, "--dry-run"])
    script = capsys.readouterr().out
    assert (
        "#SBATCH --array=0-7%4" in script and script.count("train.lr=3e-06") == script.count("method.beta=0.0\n") == 4
    )
    assert script.count(f"run.dir={status[1]}/method.beta-0.0_train.lr-3e-06/seed-1\n") == 1


def test_runs_that_have_not_begun_are_in_line_only_while_the_command_lives(toy, tmp_path):
    plan_sweep(str(toy), [f"run.dir={tmp_path}", "train.steps=1,2,3"], 1)[0].save()
    found = megatron_polygrpo.status(tmp_path)
    assert (found["state"], found["step"], found["steps"]) == ("stopped", 0, 6)
    with lock(tmp_path / ".lock", ""):
        assert [run["state"] for run in megatron_polygrpo.status(tmp_path)["runs"]] == ["running", "queued", "queued"]


def test_any_setting_can_be_swept_and_its_folder_is_a_plain_name(toy):
    axes = ["method.languages=[en,de],[zh]", "prompt.system=../Be brief, $(x).,数\\,学", "parallel.tp=1,2"]
    study, planned = plan_sweep(str(toy), [*axes, "run.seed=4", "cluster.partition=a,b"], 2)
    assert str(study.folder) == "runs/toy-sweep" and study.seeds == [4, 5] and not study.has_base
    assert all(re.fullmatch(r"\w[\w.-]+", arm, re.ASCII) for arm in study.arms)
    points = {(*c.method.languages, c.prompt.system, c.parallel.tp, c.run.seed) for c in planned.values()}
    assert len(points) == 16 and {("en", "de", "../Be brief, $(x).", 1, 4), ("zh", "数,学", 2, 5)} <= points
    assert study.label(study.arms[-1]) == 'languages=["zh"] system=数,学 tp=2'
    assert set(plan_sweep(str(toy), axes[::-1], 1)[0].arms) == set(study.arms)


def test_only_what_is_swept_may_differ(toy):
    rates, epochs, models = (
        plan_sweep(str(toy), [axis], 1)[0] for axis in ("train.lr=1,2", "train.epochs=1,2", "model.path=a,b")
    )
    keys = ["train.lr", "method.beta", "train.steps", "model.path's checksum", "data.train"]
    assert [key for key in keys if rates.may_differ(key)] == ["train.lr"] and rates.has_base
    assert [key for key in keys if epochs.may_differ(key)] == ["train.steps"]
    assert [key for key in keys if models.may_differ(key)] == keys[2:] and not models.has_base


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train.lr=1", "nothing to sweep"),
        ("train.lr=1,1.0", "same settings as another point"),
        ("train.lr=1,", "has an empty value"),
        ("train.lr=1,2 train.lr=3", "given twice"),
        ("train.lr=1,fast", "At train.lr=fast: train.lr"),
        ("rollout.n=4,8", "method.free"),
        ("method.clip=0.2,0.3", "At method.clip=0.3: .* no effect"),
        ("method.beta=0.1,0.2 variants/dr-grpo", "after any config"),
        ("run.dir=a,b", "cannot be swept"),
        ("run.seed=1,2", "--seeds"),
        ("eval.limit=1,2", "same questions"),
        (" ".join(f"train.{key}=1,2,3,4,5,6" for key in ("lr", "steps", "epochs", "lora_rank")), "1,296 runs"),
    ],
)
def test_a_bad_grid_is_refused(toy, words, message):
    with pytest.raises(UserError, match=message):
        plan_sweep(str(toy), words.split(), 1)


def test_a_begun_sweep_takes_more_values_but_no_other_change(toy, tmp_path):
    def save(*words, seeds=1):
        plan_sweep(str(toy), [f"run.dir={tmp_path}", *words], seeds)[0].save()

    save("train.lr=1e-5,1e-4")
    write_lines(tmp_path / "train.lr-1e-05/seed-0/metrics.jsonl", [{"step": 1}])
    for words in (["train.lr=1e-5,1e-4", "method.beta=0"], ["train.lr=1,2", "method.beta=0"]):
        with pytest.raises(UserError, match="method.beta was"):
            save(*words)
    with pytest.raises(UserError, match="holds a sweep over train.lr"):
        save("method.beta=0,1")
    with pytest.raises(UserError, match="holds a sweep over train.lr"):
        plan_study(str(toy), [f"run.dir={tmp_path}"], ["polygrpo", "all-free"], 2)[0].save()
    save("train.lr=1e-3,0.00001,1e-4", seeds=2)
    assert len(Study(tmp_path).runs()) == 6 and "train.lr-1e-05" in Study(tmp_path).arms


@given(
    st.lists(st.text("a ,é=", min_size=1, max_size=4) | st.sampled_from(["[a,[b,c]]", '{a: "],", b: 1}']), min_size=1)
)
def test_values_come_back_as_they_were_joined(values):
    values = [value for value in values if not value.startswith(" ")] or ["a"]
    escaped = [value if value[0] in "[{" else value.replace(",", "\\,") for value in values]
    assert split_values(",".join(escaped)) == values
