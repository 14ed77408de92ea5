"""Group rewards, advantage functions, read-only records, and the rivals that are built on them."""

import copy
import json
import sys
from dataclasses import replace

import numpy as np
import pytest

from megatron_polygrpo import Completion, Group, Problem, Prompt, RunError, UserError, same_answer
from megatron_polygrpo.base.read_only import read_only
from megatron_polygrpo.cli import main
from megatron_polygrpo.config.reading import apply_overrides
from megatron_polygrpo.config.settings import Config, RewardConfig
from megatron_polygrpo.grading.custom import Hook, check_question_languages, with_advantages
from megatron_polygrpo.grading.rewards import RewardFunction
from tests.detector import ENGLISH, GERMAN
from tests.own_method import write_examples

PROBLEM = Problem("Wie viele Äpfel?", "1000", "de", "apples.csv line 2", {"tests": [1, {"a": 2}]})


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    return tmp_path


def rewarded(config, texts, problem=PROBLEM, asked=None):
    function = RewardFunction(config)
    responses = [
        function(problem, Prompt(language, "", np.zeros(1), 0), Completion(np.zeros(1), np.zeros(1), False), text)
        for language, text in zip(asked or [None] * len(texts), texts, strict=True)
    ]
    function.add_group_rewards(problem, responses)
    return responses


def rewards_of(settings, texts, **options):
    return [each.reward for each in rewarded(apply_overrides(Config(), settings).reward, texts, **options)]


def test_the_language_rivals_follow_their_rules():
    texts = [f"[Thinking]\n{prose}\n#### {answer}" for prose in (GERMAN, ENGLISH) for answer in (1000, 7)]
    texts.append(f"{GERMAN}\n#### 1000")
    assert rewards_of(["variants/language-reward"], texts) == pytest.approx([1, 0.1, 0.9, 0, 1])
    assert rewards_of(["variants/strict-language"], texts) == [1, 0, -1, -1, -1]
    hooks = RewardFunction(apply_overrides(Config(), ["variants/strict-language"]).reward).custom
    with pytest.raises(UserError, match="strict_language needs the question's language, and apples.csv line 2"):
        check_question_languages(hooks, [PROBLEM, replace(PROBLEM, language=None)])


@pytest.mark.parametrize("gold", ["7", ""])
@pytest.mark.parametrize(
    ("answers", "expected"),
    [(["1.000", "1,000", "7", "", ""], [1, 1, 0, 0, 0]), ("12345", [0] * 5), ("11223", [1, 1, 1, 1, 0])],
)
def test_self_consistency_rewards_what_the_languages_agree_on_whatever_the_gold(gold, answers, expected):
    texts = [f"#### {answer}" for answer in answers]
    options = {"problem": replace(PROBLEM, answer=gold), "asked": ["de", "en", "fr", "zh", None]}
    assert rewards_of(["variants/self-consistency"], texts, **options) == expected


def test_the_pages_rewards_through_score(folder, capsys):
    write_examples(folder)
    assert same_answer("1,5", "3/2", "German") and not same_answer("1.000", "1000")
    said = [("A?", "de", "1,5"), ("A?", "en", "3/2"), ("A?", "en", "4.5"), ("B?", "en", "4.5"), ("B?", "en", "1.5")]
    rows = [{"question": question, "language": code, "response": f"#### {answer}"} for question, code, answer in said]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    main(["score", "rows.jsonl", "mine.yaml", "data.unlabelled=true"])
    lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [line["reward"] + 8e-4 for line in lines] == pytest.approx([0.5, 0.5, 0, 0, 0])
    assert {line["correct"] for line in lines} == {None}


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return [1]", "a list of 1 on apples.csv line 2, and there are 2 responses"),
        ("return [1, float('inf')]", "inf on apples.csv line 2"),
        ("return [1, 10**400]", "too large"),
        ("return [[1], [2]]", "finite number"),
        ("return {0: 1, 1: 1}", "must return a list"),
        ("return 1", "must return a list"),
        ("return 1 / 0", "ZeroDivisionError"),
        ("__import__('time').sleep(2)", "reward.timeout_seconds=0.5"),
        ("responses.sort(key=id)", "read-only"),
        ("responses[0].rewards['accuracy'] = 5", "read-only"),
        ("responses[0].text = ''", "FrozenInstanceError"),
        ("responses[0].completion.tokens[0] = 5", "read-only"),
        ("responses[0].prompt.tokens += 1", "read-only"),
        ("problem.columns['tests'][1].clear()", "read-only"),
    ],
)
def test_a_faulty_group_reward_stops_the_run_by_name(folder, body, message):
    (folder / "f.py").write_text(f"def faulty(problem, responses):\n    {body}\n")
    with pytest.raises(RunError, match=f"group reward faulty .*{message}"):
        rewarded(RewardConfig(group=["f.py:faulty"], timeout_seconds=0.5 if "sleep" in body else 60), ["a", "b"])


def test_a_read_only_row_is_still_json_and_its_copy_can_be_edited():
    columns = read_only(PROBLEM).columns
    assert json.loads(json.dumps(columns)) == columns == PROBLEM.columns
    copy.deepcopy(columns)["tests"].append(3)


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ("np.eye(2)", None),
        ("[np.array([1, 0]), (False, True)]", None),
        ("[[1, 0]]", "a list of 1, and there are 2 groups"),
        ("[[1, 0], [0]]", "a list of 1 on apples.csv line 2, and there are 2 responses"),
        ("[1, 0]", "must return a list"),
        ("np.full((2, 2), np.nan)", "nan on apples.csv"),
        ("groups[0].advantages.append(1)", "read-only"),
    ],
)
def test_advantages_are_checked(folder, result, message):
    (folder / "f.py").write_text(f"import numpy as np\ndef mine(groups):\n    return {result}\n")
    hook = Hook("method.advantages", "f.py:mine", 60)
    groups = [Group(index, PROBLEM, rewarded(RewardConfig(), ["a", "b"]), [0, 0]) for index in range(2)]
    if message:
        with pytest.raises(RunError, match=f"advantage function mine .*{message}"):
            with_advantages(hook, groups)
    else:
        assert [group.advantages for group in with_advantages(hook, groups)] == [[1, 0], [0, 1]]


def test_a_function_of_the_wrong_kind_or_name_is_refused_at_once(folder):
    write_examples(folder)
    with pytest.raises(UserError, match=r"method.advantages: brevity must take one argument, as in brevity\(groups\)"):
        Hook("method.advantages", "mine.py:brevity", 60)
    with pytest.raises(UserError, match="reward.group: there is already a reward called agreement"):
        RewardFunction(RewardConfig(custom=["mine.py:agreement"], group=["mine.py:agreement"]))
