from itertools import permutations

import pytest

from megatron_polygrpo.evaluation.benchmark_tables import benchmark_tables
from megatron_polygrpo.evaluation.measures import Vote, majority_credit, measure_tables
from megatron_polygrpo.evaluation.scores import Scores
from megatron_polygrpo.grading.agreement import are_same
from tests.evaluation.folders import comparison_tables, find, graded, response, write_evaluation


@pytest.mark.parametrize(
    ("a", "a_language", "b", "b_language", "same"),
    [
        ("1.000 Äpfel", "de", "1,000 apples", "en", True),
        ("1,5", "de", "3/2", "en", True),
        ("1,5", "de", "1,50 Euro", "de", True),
        ("১৮", "bn", "十八个", "zh", True),
        ("18 kg", "en", "18", "en", True),
        (r"\frac{\sqrt{2}}{2}", "en", r"1/\sqrt{2}", "fr", True),
        ("(B)", "en", "B", "th", True),
        ("1,5", "de", "15", "en", False),
        ("1.000", "en", "1000", "de", False),
        ("18 or 19", "en", "18", "en", False),
        ("2x", "en", "2", "en", False),
        ("2ab", "en", "2", "en", False),
        ("-3", "en", "3", "en", False),
        (None, "en", None, "en", False),
        ("", "en", "", "en", False),
    ],
)
def test_two_answers_are_each_read_in_their_own_language(a, a_language, b, b_language, same):
    assert are_same(a, b, a_language, b_language) is are_same(b, a, b_language, a_language) is same


def test_a_tie_shares_the_credit_in_any_order_and_no_answer_abstains():
    votes = [Vote("1,5", "de", True), Vote("1.5", "en", True), *[Vote("2", "en", False)] * 2, Vote(None, "en", False)]
    assert {majority_credit(order) for order in permutations(votes)} == {0.5}
    assert majority_credit([votes[0], votes[-1], votes[-1]]) == 1 and majority_credit(votes[-1:]) == 0


def test_voting_within_and_across_languages(tmp_path):
    answers = {"en": ["112", "223"], "de": ["221", "113"], "th": ["113", "245"]}  # a digit a sample; the gold is 1
    rows = [
        response("mgsm", problem, code, answer == "1", sample=sample, extracted=None, response=f"So it is {answer}.")
        for code, problems in answers.items()
        for problem, samples in enumerate(problems)
        for sample, answer in enumerate(samples)
    ]
    voting, _ = measure_tables(Scores(write_evaluation(tmp_path, rows, samples=3)))
    found = {row["language"]: (row["votes"], row["majority"].value) for row in voting.rows}
    assert found == {"de": (3, 0.5), "en": (3, 0.5), "th": (3, 0.5), "across": (9, 0.5)}
    assert find(voting, language="across")["one response"].value == 7 / 18


def test_a_low_token_limit_opens_a_gap_between_languages(tmp_path):
    rows = graded("mgsm", 4, en=3, te=3)
    rows = [row | {"tokens": (row["problem"] + 1) * (8 if row["question_language"] == "en" else 32)} for row in rows]
    settings = {"eval.samples": 1, "eval.max_new_tokens": 128}
    voting, limits = measure_tables(Scores(write_evaluation(tmp_path, rows, settings=settings)))
    assert [row["language"] for row in voting.rows] == ["across"]
    assert [line[1:] for line in limits.shown] == [
        ["language", "4", "8", "16", "32", "64", "128"],
        ["en", "0.0", "25.0", "50.0", "75.0", "75.0", "75.0"],
        ["te", "0.0", "0.0", "0.0", "25.0", "50.0", "75.0"],
        ["all", "0.0", "12.5", "25.0", "50.0", "62.5", "75.0"],
        ["gap", "0.0", "25.0", "50.0", "50.0", "25.0", "0.0"],
    ]


def test_in_language_accuracy_needs_both_and_is_never_guessed(tmp_path):
    rows = graded("mgsm", 4, en=4, de=2, ee=4)
    rows = [row | {"obeyed": {"en": True, "de": row["problem"] % 2}.get(row["question_language"])} for row in rows]
    scores = Scores(write_evaluation(tmp_path / "a", rows))
    languages, means = benchmark_tables(scores)
    assert find(languages, language="de")["in-language"].value == scores.metrics()["mgsm/in-language/de"] == 0.25
    assert find(means, language="high-resource")["in-language"].value == 0.625
    assert find(means, language="all")["in-language"] == "unmeasured"

    obedient = [row | {"obeyed": True} for row in rows]
    table, *results = comparison_tables([tmp_path / "a", write_evaluation(tmp_path / "b", obedient)])
    assert find(table, language="high-resource", accuracy="in-language")["B - A"].value == 0.125
    assert [each.name for each in results] == ["results-mgsm-strict", "results-mgsm-lenient"]
