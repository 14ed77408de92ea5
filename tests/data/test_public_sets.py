import gzip
import json

import pytest

from megatron_polygrpo.config.settings import DataConfig
from megatron_polygrpo.data.problems import load_problems
from megatron_polygrpo.grading.grader import grade
from tests.shared import DATA, needs_data

SETS = {  # problems, and languages that the rows or the names give
    "mgsm": (2750, 11),
    "msvamp": (9991, 10),  # nine rows repeat a question with another answer
    "gsm8k": (7473, 0),
    "gsm8k_translated": (16000, 4),
    "math500": (500, 0),
    "polymath": (8996, 18),  # and four here
    "xcsqa": (1005, 1),
}


@needs_data
@pytest.mark.parametrize("name", SETS)
def test_a_set_reads_as_it_is_and_its_answers_are_right(name, caplog):
    problems = load_problems(DataConfig(train=[str(DATA / name)]))
    assert (len(problems), len({problem.language for problem in problems} - {None})) == SETS[name]
    assert all("different answers" in record.message for record in caplog.records if "left out" in record.message)
    for answer, language in {(problem.answer, problem.language) for problem in problems}:
        assert grade(f"#### {answer}", answer, question_language=language).correct, answer


@needs_data
def test_gold_answers_taken_from_unmarked_solutions_are_gsm8ks(tmp_path):
    rows = [json.loads(line) for line in gzip.decompress((DATA / "gsm8k/train.jsonl.gz").read_bytes()).splitlines()]
    unmarked = [{"question": row["question"], "solution": row["answer"].rpartition("####")[0]} for row in rows]
    (tmp_path / "a.json").write_text(json.dumps(unmarked))
    gold = {row["question"]: row["answer"].rpartition("####")[2] for row in rows}
    problems = load_problems(DataConfig(train=[str(tmp_path / "a.json")]))
    wrong = [problem for problem in problems if not grade(f"#### {problem.answer}", gold[problem.question]).correct]
    # In these the solution's own conclusion differs from the number after its ####.
    assert [problem.answer for problem in wrong] == ["64", "207.00", "108", "120", "10"]
    assert len(problems) > 0.85 * len(rows)
