"""Whole runs with the hooks of docs/your-own-method.md."""

from statistics import fmean, pstdev

import pytest

from megatron_polygrpo.analysis.study import plan_study
from tests import forked, tiny
from tests.evaluation.folders import write_lines
from tests.own_method import write_examples


def rollouts(run, step):
    return tiny.read_lines(run / "rollouts" / f"step-{step:06}.jsonl")


def test_the_pages_method_trains_on_unlabelled_rows_and_is_held_to_its_code(toy, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = write_examples(tmp_path)
    data = write_lines(tmp_path / "rows.jsonl", [{"question": f"{n} + {n}?"} for n in range(8)])
    run = tmp_path / "run"
    words = ["train", toy, "mine.yaml", f"run.dir={run}", f"data.train={data}", "data.unlabelled=true"]
    forked.polygrpo(*words, "train.steps=1")
    rows = rollouts(run, 1)
    for row in rows:
        alike = [other["reward"] for other in rows if other["language"] == row["language"]]
        assert row["advantage"] == pytest.approx((row["reward"] - fmean(alike)) / (pstdev(alike) + 1e-6))
        assert row["correct"] is None and {"brevity", "agreement"} < row["rewards"].keys()
    (step,) = tiny.metrics(run)
    assert step["grad_norm"] > 0 and not any(key.startswith("accuracy") for key in step)

    code.write_text(code.read_text().replace("1e-6", "1e-5"))
    allowed = "run.allow_changes=[reward.custom,reward.group]"
    assert "method.advantages has other content" in forked.polygrpo(*words, allowed, "train.steps=2", status=2)


def test_tied_groups_with_advantages_are_learned_and_do_not_stop_the_run(toy, tmp_path):
    (tmp_path / "f.py").write_text("def first(groups):\n    return [[g.index % 2, 0, 0, 0, 0] for g in groups]\n")
    settings = ["reward.custom=[]", f"method.advantages={tmp_path / 'f.py'}:first", "train.max_tied_steps=1"]
    forked.polygrpo("train", toy, f"run.dir={tmp_path / 'run'}", *settings, "train.steps=2")
    for step in tiny.metrics(tmp_path / "run"):
        assert (step["tied"], step["with_gradient"]) == (1, 0.5) and step["grad_norm"] > 0.01


def test_a_script_constrained_run_stays_on_policy(toy, tmp_path):
    settings = ["variants/script-constrained", "method.languages=[ru,zh]", "train.steps=2", "train.tied_keep=1"]
    forked.polygrpo("train", toy, f"run.dir={tmp_path}", *settings)
    first, second = tiny.metrics(tmp_path)
    assert first["kl"] == 0 < second["kl"] and max(first["sampler_gap"], second["sampler_gap"]) < 1e-5
    broken = {row["language"] for row in rollouts(tmp_path, 2) if "\ufffd" in row["response"][:-1]}
    assert broken == {None}, "only a free response can write bytes that are no character"


def test_every_rival_is_an_arm_of_one_study_on_the_same_rows(toy, tmp_path):
    arms = ["polygrpo", "language-reward", "strict-language", "self-consistency", "script-constrained", "sft"]
    study, configs = plan_study(str(toy), [f"run.dir={tmp_path}"], arms, seeds=2)
    assert study.arms == arms and len({repr(config.data) for config in configs.values()}) == 1
