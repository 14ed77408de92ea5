import pytest

from megatron_polygrpo.base.errors import UserError
from megatron_polygrpo.config.settings import DataConfig
from megatron_polygrpo.data.problems import load_problems
from megatron_polygrpo.data.validation import split_problems
from tests.evaluation.folders import write_lines


def read(path, **settings):
    return [(problem.question, problem.answer) for problem in load_problems(DataConfig([str(path)], **settings))]


def test_rows_with_no_answer_are_kept_only_when_asked_and_contradict_nothing(tmp_path):
    rows = [{"question": "A?", "answer": ""}, {"question": "A?", "answer": "1"}, {"question": "B?", "answer": "proof"}]
    path = write_lines(tmp_path / "rows.jsonl", [*rows, {"answer": "2"}])
    assert read(path) == [("A?", "1")]
    assert read(path, unlabelled=True) == [("A?", ""), ("A?", "1"), ("B?", "")]


@pytest.mark.parametrize(
    ("name", "text", "question"),
    [
        ("a.csv", "question\nA?\n", "A?"),
        ("a.tsv", "language\tproblem\nde\tA?\n", "A?"),
        ("a.jsonl", '{"question": "A?", "options": ["x", "y"]}', "A?\nA. x\nB. y"),
    ],
)
def test_a_file_needs_no_answer_column(tmp_path, name, text, question):
    (tmp_path / name).write_text(text)
    assert read(tmp_path / name, unlabelled=True) == [(question, "")]
    with pytest.raises(UserError, match="data.unlabelled=true"):
        read(tmp_path / name)


def test_validation_scores_labelled_rows_and_keeps_their_unlabelled_translations_out(tmp_path):
    rows = [{"key": n, "question": f"What is {n} + {n}?", "answer": 2 * n, "language": "en"} for n in range(20)]
    rows += [{"key": n, "question": f"Was ist {n} + {n}?", "language": "de"} for n in range(20)]
    config = DataConfig([str(write_lines(tmp_path / "rows.jsonl", rows))], unlabelled=True, validation="0.2")
    with pytest.raises(UserError, match="data.id_column"):
        split_problems(load_problems(config), config)
    config.id_column = "key"
    for config.validation in ("0.2", str(write_lines(tmp_path / "held.jsonl", rows[:4]))):
        trained, held_out = split_problems(load_problems(config), config)
        assert len(held_out) == 4 and all(problem.answer for problem in held_out) and len(trained) == 32
        assert not {problem.id for problem in trained} & {problem.id for problem in held_out}


def test_what_stands_around_a_table_or_for_no_value_is_no_question(tmp_path):
    (tmp_path / "pasted.csv").write_text("```csv\nquestion\nWhat is 1 + 1?\n#N/A\n```\n")
    problems = load_problems(DataConfig(train=[str(tmp_path / "pasted.csv")], unlabelled=True))
    assert [problem.question for problem in problems] == ["What is 1 + 1?"]


def test_worked_responses_in_any_spelling_of_a_chat(tmp_path):
    worked = "We add the one to the other.\n1 + 1 = 2"
    parts = [{"type": "text", "text": line} for line in worked.splitlines()]
    chats = [
        ("User", " Assistant ", worked),
        ("user", "model", parts),
        ("human", "gpt", worked),
        ("user", "gpt", "#N/A"),
    ]
    rows = [
        {"messages": [{"role": asker, "content": "What is 1 + 1?"}, {"role": answerer, "content": said}]}
        for asker, answerer, said in chats
    ]
    path = write_lines(tmp_path / "chats.jsonl", rows)
    problems = load_problems(DataConfig(train=[str(path)], unlabelled=True), worked=True)
    assert [problem.worked for problem in problems] == [worked] * 3
