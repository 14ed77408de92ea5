"""Whole runs of the variants and of other kinds of model."""

import shutil
from statistics import fmean

import pytest
from transformers import AutoTokenizer

from tests import forked, tiny

# Only questions about odd numbers can be untied.
REWARD = "def odd(problem, response):\n    return int(problem.answer) // 2 % 2 * len(response.text)\n"


@pytest.fixture
def train(toy, tmp_path):
    (tmp_path / "odd.py").write_text(REWARD)
    reward = f"reward.custom={tmp_path / 'odd.py'}:odd"
    return lambda run, *settings: forked.polygrpo(
        "train", toy, f"run.dir={run}", reward, "reward.accuracy=0", *settings
    )


def rollouts(run, step):
    return tiny.read_lines(run / "rollouts" / f"step-{step:06}.jsonl")


@pytest.mark.parametrize("variant", ["dapo", "cispo"])
def test_a_step_is_refilled_until_enough_groups_are_untied(train, tmp_path, variant):
    train(tmp_path / "run", f"variants/{variant}", "train.steps=2", "reward.overlong=0")
    for step in tiny.metrics(tmp_path / "run"):
        rows = rollouts(tmp_path / "run", step["step"])
        untied = sorted({row["group"] for row in rows if row["advantage"]})
        assert 4 < step["groups"] == len(rows) / 5 and untied[3] >= step["groups"] - 4, "it stops once it has enough"
        learned = [row for row in rows if row["group"] in untied[:4]]
        assert step["tokens/trained"] == sum(len(row["prompt_ids"] + row["response_ids"]) - 1 for row in learned)


def test_the_length_penalty_ramps_up_and_advantages_may_be_unscaled(train, tmp_path):
    settings = ["reward.overlong=0.5", "reward.overlong_share=0.5", "rollout.max_new_tokens=200", "train.steps=1"]
    train(tmp_path / "run", "variants/dr-grpo", *settings)
    rows = rollouts(tmp_path / "run", 1)
    penalties = [row["rewards"]["overlong"] for row in rows]
    assert penalties == pytest.approx([-0.5 * max(0, len(row["response_ids"]) - 100) / 100 for row in rows])
    assert len(set(penalties)) > 2
    for row in rows:
        mean = fmean(other["reward"] for other in rows if other["group"] == row["group"])
        assert row["advantage"] == pytest.approx(row["reward"] - mean)


def test_a_base_model_trains_from_a_plain_prompt_and_stops_where_the_next_turn_would_begin(toy, tmp_path):
    base = shutil.copytree(toy.parent / "model", tmp_path / "base", ignore=shutil.ignore_patterns("chat_template.*"))
    # A random model never writes a whole word, so a letter stands in for the start of the next turn.
    prelude = "import megatron_polygrpo.data.prompter as p; make = p.StopStrings; "
    prelude += "p.StopStrings = lambda s, d: make([*s, 'e'], d)"
    forked.polygrpo(
        "train",
        toy,
        f"run.dir={tmp_path / 'run'}",
        f"model.path={base}",
        "rollout.max_new_tokens=200",
        "train.steps=1",
        prelude=prelude,
    )
    rows, tokenizer = rollouts(tmp_path / "run", 1), AutoTokenizer.from_pretrained(base)
    stopped = [row for row in rows if tokenizer.decode(row["response_ids"]).endswith("e")]
    assert stopped and not any(row["truncated"] for row in stopped) and not any("e" in row["response"] for row in rows)
    assert tokenizer.decode(rows[0]["prompt_ids"]) == f"User: {rows[0]['question']}\n\nAssistant:"


def test_an_evaluation_at_top_k_1_is_greedy(toy, tmp_path):
    def responses(name, *settings):
        benchmark = f"eval.benchmarks=toy={toy.parent / 'problems.jsonl'}"
        forked.polygrpo(
            "eval", toy.parent / "model", benchmark, "eval.max_new_tokens=4", *settings, "--out", tmp_path / name
        )
        return [row["response_ids"] for row in tiny.read_lines(tmp_path / name / "responses.jsonl")]

    hot = "eval.temperature=1"
    assert (
        responses("greedy")
        == responses("k", hot, "eval.top_k=1")
        == responses("p", hot, "eval.top_p=1e-6")
        != responses("all", hot)
    )


def test_refills_go_on_while_only_the_length_penalty_tells_responses_apart(train, tmp_path):
    settings = ["reward.custom=[]", "reward.accuracy=1", "reward.overlong_share=1", "rollout.max_new_tokens=100"]
    train(tmp_path / "run", "variants/dapo", *settings, "method.max_refills=2", "train.steps=1")
    (step,) = tiny.metrics(tmp_path / "run")
    assert step["accuracy"] == 0 and step["tied"] < 0.5 and step["groups"] == 12
