import json
import os
import subprocess
import sys

import pytest

from megatron_polygrpo.cli import main
from tests.detector import GERMAN

RUN = "import sys; from megatron_polygrpo.cli import main; main(); assert 'torch' not in sys.modules"


def polygrpo(*arguments):
    return subprocess.run(
        [sys.executable, "-c", RUN, *map(str, arguments)],
        env=os.environ | {"PYTHONIOENCODING": "ascii"},
        capture_output=True,
        encoding="utf-8",
    )


def printed(result):
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


def test_score(tmp_path):
    rows = [
        {"response": f"[Thinking]\n{GERMAN}\n#### 1.000", "answer": 1000, "language": "German"},
        {"response": "#### 1.000", "answer": "1000"},
        {"Response": "", "Answer": "1"},
    ]
    path = tmp_path / "responses.jsonl"
    path.write_text("\n".join(map(json.dumps, rows)))
    assert printed(polygrpo("score", path, "reward.format=0.5")) == [
        {"extracted": "1.000", "correct": True, "format": True, "reward": 1.5},
        {"extracted": "1.000", "correct": False, "format": False, "reward": 0},
        {"extracted": None, "correct": False, "format": False, "reward": 0},
    ]


@pytest.mark.parametrize(
    "row", ['{"response": "1"}', '{"answer": 1}', '{"response": "", "answer": 1, "language": "?"}']
)
def test_score_stops_at_a_bad_row(tmp_path, row):
    (tmp_path / "a.jsonl").write_text(f"\n{row}\n")
    result = polygrpo("score", tmp_path / "a.jsonl")
    assert result.returncode == 2 and "a.jsonl line 2" in result.stderr and "Traceback" not in result.stderr


def test_score_obeys_the_style_and_shows_custom_rewards_the_row(tmp_path):
    (tmp_path / "a.jsonl").write_text(
        json.dumps({"response": f"<think>{GERMAN}</think>\\boxed{{7}}", "answer": 7, "n": 3})
    )
    (tmp_path / "mine.py").write_text("def extra(problem, response):\n    return problem.columns['n']\n")
    (line,) = printed(
        polygrpo("score", tmp_path / "a.jsonl", "prompt.style=r1", f"reward.custom={tmp_path}/mine.py:extra")
    )
    assert line == {"extracted": "7", "correct": True, "format": True, "reward": 5}


def test_data(tmp_path):
    path = tmp_path / "de.csv"
    path.write_text("Frage;Answer\nWie groß?;007\nUnd nun?;\n", encoding="utf-8")
    problems = printed(polygrpo("data", path, "data.question_column=Frage", "--json"))
    assert problems == [{"question": "Wie groß?", "answer": "007", "language": "de"}]

    result = polygrpo("data", path, "data.question_column=Frage", "method.languages=[th]")
    assert "question: Frage, answer: Answer" in result.stdout and "Problems: 1 (de 1)" in result.stdout
    assert result.stdout.count("Wie groß?") == 5 and result.stdout.count("in Thai") == 4
    assert "1 row without an answer, left out: line 3" in result.stderr


def test_a_reader_that_leaves_early_causes_no_message(tmp_path):
    (tmp_path / "many.jsonl").write_text('{"question": "1 + 1?", "answer": "2"}\n' * 20_000)
    command = [sys.executable, "-c", RUN, "data", tmp_path / "many.jsonl", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert json.loads(process.stdout.readline())["answer"] == "2"
        process.stdout.close()
        assert b"pipe" not in process.stderr.read() and process.wait() == 141


def test_data_takes_a_recipe_and_a_variant(toy, capsys):
    main(["data", "quickstart", "variants/grpo-english"])
    assert capsys.readouterr().out.count("--- en ---") == 5
    main(["data", "variants/all-free", str(toy.parent / "problems.jsonl")])
    shown = capsys.readouterr().out
    assert shown.count("--- free ---") == 5 and "Problems: 13" in shown
