"""The questions here are model-written."""

import random
from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_polygrpo.base.errors import UserError
from megatron_polygrpo.base.records import Problem
from megatron_polygrpo.config.settings import DataConfig
from megatron_polygrpo.data.problems import fingerprint, load_problems
from megatron_polygrpo.data.validation import split_problems
from tests.evaluation.folders import write_lines
from tests.shared import DATA, needs_data

QUESTIONS = {
    "en": "A farmer has {} hens in the yard, and sells some of them at the market. What is left?",
    "de": "Ein Bauer hat {} Hühner auf dem Hof und verkauft einige davon auf dem Markt. Was bleibt?",
    "fr": "Un fermier a {} poules dans la cour et en vend quelques-unes au marché. Que reste-t-il ?",
}
YES_NO = {"en": ("yes", "no"), "de": ("ja", "nein"), "fr": ("oui", "non")}
COUNT = 200


def split(problems, **settings):
    return split_problems(problems, DataConfig(**{"validation": "0.2"} | settings))


def translations(rng, answers="many", order="aligned", languages=tuple(QUESTIONS), digits=True):
    """A problem's place is its true identity. Without digits, its question gives no hint of that."""
    values = [1000 + rng.randrange(150) if answers == "many" else rng.randrange(4) for _ in range(COUNT)]
    problems = []
    for code in languages:
        rows = []
        for n, value in enumerate(values):
            count = str(n) if digits else str(n).translate(str.maketrans("0123456789", "bcdfghjklm"))
            answer = {"many": f"{value:,}".replace(",", {"en": ",", "de": "."}.get(code, ""))}
            answer |= {"choices": "ABCD"[value % 4], "words": YES_NO[code][value % 2]}
            rows.append(Problem(QUESTIONS[code].format(count), answer[answers], code, place=str(n)))
        if order != "aligned":
            rng.shuffle(rows)
        if order == "sorted":
            rows.sort(key=lambda problem: values[int(problem.place)])
        problems += rows
    return problems


@settings(max_examples=100, derandomize=True, deadline=None)
@given(
    seed=st.integers(0, 1000),
    answers=st.sampled_from(["many", "choices", "words"]),
    order=st.sampled_from(["aligned", "shuffled", "sorted"]),
    languages=st.sampled_from([("en",), tuple(QUESTIONS)]),
    ids=st.sampled_from([None, "named", "usual", "row numbers"]),
    repeats=st.sampled_from([None, "as they are", "respaced"]),
    labelled=st.booleans(),
    digits=st.booleans(),
)
def test_a_share_never_leaks_and_is_mixed_like_the_rest(
    seed, answers, order, languages, ids, repeats, labelled, digits
):
    rng = random.Random(seed)
    problems = translations(rng, answers, order, languages, digits)
    if ids:
        problems = [
            replace(problem, id=str(row % COUNT) if ids == "row numbers" else problem.place)
            for row, problem in enumerate(problems)
        ]
    for problem in rng.sample(problems, 60) if repeats else ():
        question = problem.question.replace(" ", " \xa0") if repeats == "respaced" else problem.question
        problems.append(replace(problem, question=question))
    if not labelled:
        problems = [replace(problem, language=None) for problem in problems]
    try:
        trained, held = split(problems, id_column="id" if ids == "named" else None)
    except UserError as error:
        assert "data.id_column" in str(error)
        assert len(languages) > 1 and answers != "many" and ids != "named"
        assert not (labelled and order == "aligned" and not repeats)
        return
    assert not {problem.place for problem in trained} & {problem.place for problem in held}
    assert len(trained) + len(held) == len(problems) and 0.19 <= len(held) / len(problems) <= 0.25
    for answer, count in Counter(problem.answer for problem in problems).items() if answers != "many" else ():
        assert sum(problem.answer == answer for problem in held) / len(held) == pytest.approx(
            count / len(problems), abs=0.15
        )


def test_a_limit_caps_the_share_and_a_bad_share_is_refused():
    problems = [Problem(f"question {n}", "1", "en") for n in range(100)]
    assert [len(side) for side in split(problems, validation_limit=5)] == [95, 5]
    with pytest.raises(UserError, match="between 0 and 1"):
        split(problems, validation="20")
    with pytest.raises(UserError, match="leaves nothing"):
        split([Problem("question", "1")] * 9)


def save(path, problems):
    rows = [{"question": each.question, "answer": each.answer, "language": each.language} for each in problems]
    return str(write_lines(path, rows))


@pytest.mark.parametrize(("answers", "order"), [("choices", "aligned"), ("many", "shuffled")])
def test_a_validation_files_questions_and_their_translations_are_not_trained_on(tmp_path, answers, order):
    problems = translations(random.Random(0), answers, order)
    held = [replace(problem, question=f" {problem.question.upper()}") for problem in problems[:10]]
    trained, held_out = split(problems, validation=save(tmp_path / "held.jsonl", held))
    assert len(held_out) == 10
    assert trained == [problem for problem in problems if problem.place not in {each.place for each in held}]
    with pytest.raises(UserError, match="holds every training question"):
        split(held, validation=str(tmp_path / "held.jsonl"))


def test_translations_are_matched_before_a_limit_thins_them(tmp_path):
    path = save(tmp_path / "a.jsonl", translations(random.Random(0), "choices"))
    config = DataConfig(train=[path], limit=300, validation="0.1")
    sides = split_problems(load_problems(config), config)
    trained, held = ({"".join(filter(str.isdigit, problem.question)) for problem in side} for side in sides)
    assert held and not trained & held


@needs_data
@pytest.mark.parametrize("name", ["msvamp", "gsm8k_translated", "polymath"])
def test_a_public_sets_translations_stay_together(name):
    problems = load_problems(DataConfig(train=[str(DATA / name)]))
    trained, held = split(problems, validation="0.05")

    def row(problem):
        file, _, place = problem.place.partition(" ")
        return file.rpartition("/")[2] if name == "polymath" else "", place

    assert not set(map(row, trained)) & set(map(row, held))
    assert len(held) == pytest.approx(0.05 * len(problems), rel=0.1)


@needs_data
def test_a_share_that_an_earlier_release_split_rightly_is_the_same():
    _, held = split(load_problems(DataConfig(train=[str(DATA / "gsm8k_translated")])), validation="0.05")
    assert fingerprint(held) == "eb6c95454cb667b8df8fe3d2f956842a"
