import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from megatron_polygrpo.base.errors import RunError, UserError
from megatron_polygrpo.base.records import Completion, Group, Problem, Prompt
from megatron_polygrpo.config.settings import RewardConfig
from megatron_polygrpo.grading.rewards import RewardFunction
from megatron_polygrpo.training.language_metrics import language_metrics
from tests.detector import ENGLISH, GERMAN, LID_176

PROBLEM = Problem("How many apples?", "1000", "en", "apples.csv line 2")


def respond(reward_function, asked="de", thinking=GERMAN):
    prompt = Prompt(asked, PROBLEM.question, np.zeros(1), seed=0)
    return reward_function(
        PROBLEM, prompt, Completion(np.zeros(1), np.zeros(1), False), f"[Thinking]\n{thinking}\n#### 1.000"
    )


@pytest.fixture
def rewards_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    return tmp_path / "my_rewards.py"


def test_weights_and_threads():
    reward_function = RewardFunction(RewardConfig(accuracy=2, format=0.5))
    with ThreadPoolExecutor(2) as pool:
        german, english = pool.map(lambda asked: respond(reward_function, asked), ["de", "en"])
    assert german.rewards == {"accuracy": 2, "format": 0.5} and german.written_in == "de"
    assert english.rewards == {"accuracy": 0, "format": 0.5}


@pytest.mark.parametrize("detector", [None, LID_176])
def test_the_language_reward_is_off_by_default(detector):
    assert "language" not in respond(RewardFunction(RewardConfig(detector=detector))).rewards
    reward_function = RewardFunction(RewardConfig(language=0.25, detector=detector))
    assert [respond(reward_function, asked).rewards["language"] for asked in ("de", "fr", None)] == [0.25, 0, 0.25]
    assert respond(reward_function, "de-CH").as_asked
    with pytest.raises(UserError, match="does not know ee, as reward.language needs"):
        reward_function.check_languages(["de", "ee"])


def test_a_language_that_the_detector_does_not_know_is_unmeasured(caplog):
    reward_function = RewardFunction(RewardConfig())
    reward_function.check_languages(["yo", "ee"])
    assert "does not know ee, so obedience there is unmeasured" in caplog.text
    metrics = language_metrics(
        [Group(0, PROBLEM, [respond(reward_function, code) for code in ("de", "ee")], [0, 0])] * 10
    )
    assert (metrics["written_in/as_asked"], metrics["written_in/unmeasured"]) == (1, 0.5)
    assert "written_in/as_asked/ee" not in metrics


def test_a_detector_that_cannot_be_fetched_is_not_replaced_by_another(monkeypatch):
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *name: 1 / 0)
    with pytest.raises(UserError, match="(?s)could not be fetched.*reward.detector=null"):
        RewardFunction(RewardConfig(detector="facebook/fasttext-language-identification"))


def test_a_prefix_is_graded_but_is_no_obedience():
    prompt = Prompt("de", PROBLEM.question, np.zeros(1), seed=0, prefix=f"[Thinking]\n{GERMAN}")
    completion = Completion(np.zeros(1), np.zeros(1), False)
    response = RewardFunction(RewardConfig())(PROBLEM, prompt, completion, " So that is what she has left.\n#### 1000")
    assert response.reward == 2 and response.text.startswith("[Thinking]") and response.as_asked is False


@pytest.mark.parametrize("detector", [None, LID_176])
def test_language_metrics(detector):
    reward_function = RewardFunction(RewardConfig(detector=detector))
    written = [("de", GERMAN), ("fr", ENGLISH), (None, ENGLISH), (None, f"{GERMAN} {GERMAN} {ENGLISH}"), (None, "1")]
    group = Group(0, PROBLEM, [respond(reward_function, *pair) for pair in written], [0] * 5)
    assert language_metrics([group] * 5) == {
        "asked/de": 1 / 2,
        "asked/fr": 1 / 2,
        "written_in/unmeasured": 0,
        "written_in/as_asked": 1 / 2,
        "written_in/as_asked/de": 1,
        "written_in/as_asked/fr": 0,
        "written_in/as_question": 2 / 5,
        "written_in/code_switched": 1 / 5,
        "written_in/free_as_question": 1 / 3,
        "written_in/free/de": 1 / 3,
        "written_in/free/en": 1 / 3,
        "written_in/free/none": 1 / 3,
    }


def test_a_rate_that_rests_on_a_few_responses_with_words_is_unmeasured():
    reward_function = RewardFunction(RewardConfig())

    def rates(*written):
        responses = [respond(reward_function, *pair) for pair in written]
        found = language_metrics([Group(0, PROBLEM, responses, [0] * len(responses))])
        return {
            name.removeprefix("written_in/"): rate for name, rate in found.items() if name.startswith("written_in/")
        }

    assert rates(*[("de", ENGLISH)] * 3, *[("de", "1 + 1 = 2")] * 29) == {"unmeasured": 29 / 32}
    assert rates(*[("de", ENGLISH)] * 12, *[("de", "1 + 1 = 2")] * 20) == {"unmeasured": 20 / 32}
    assert rates(*[("de", ENGLISH)] * 3) == {"unmeasured": 0}
    found = rates(*[("de", GERMAN)] * 8, ("fr", ENGLISH), ("fr", "1"), ("en", ENGLISH))
    assert (found["as_asked"], found["as_asked/de"]) == (0.9, 1) and "as_asked/fr" not in found


@pytest.mark.parametrize("source", ["my_rewards", "my_rewards.py"])
def test_custom_rewards_see_the_response_so_far(rewards_file, source):
    rewards_file.write_text("BY = 4\ndef share(problem, response):\n    return response.reward / BY\n")
    assert respond(RewardFunction(RewardConfig(custom=[f"{source}:share"]))).rewards["share"] == 0.5


@pytest.mark.parametrize("result", ["1 / 0", "None", "'1'", "float('nan')", "[1]", "exit()"])
def test_a_faulty_reward_stops_the_run(rewards_file, result):
    rewards_file.write_text(f"from sys import exit\ndef faulty(problem, response):\n    return {result}\n")
    with pytest.raises(RunError, match="faulty .* apples.csv line 2"):
        respond(RewardFunction(RewardConfig(custom=["my_rewards.py:faulty"])))


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("my_rewards.py", "module:function"),
        ("absent.py:f", "did not load"),
        ("absent:f", "did not load"),
        ("my_rewards.py:absent", "no function called absent"),
        ("my_rewards.py:accuracy", "already a reward"),
    ],
)
def test_a_bad_entry_is_refused_at_once(rewards_file, entry, message):
    rewards_file.write_text("def accuracy(problem, response):\n    return 1\n")
    with pytest.raises(UserError, match=message):
        RewardFunction(RewardConfig(custom=[entry]))
