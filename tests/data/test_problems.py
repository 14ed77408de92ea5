"""The questions here are model-written."""

import bz2
import csv
import gzip
import io
import json
import lzma
import zipfile
from pathlib import Path

import pyarrow
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from megatron_polygrpo.base.errors import UserError
from megatron_polygrpo.config.settings import DataConfig
from megatron_polygrpo.data import files
from megatron_polygrpo.data.problems import fingerprint, load_problems, read_sources
from megatron_polygrpo.data.sources import FOR_TESTING, FOR_VALIDATION

SAMPLES = Path(__file__).with_name("samples")
ROWS = [
    ("How many, all told?", "1,200", "en"),
    ("Wie heißt der Agent; genau?", "007", "de"),
    ('"Half" of\n3/2 是多少？', "3/4", "zh"),
    ("NA", "2.50", "en"),
]
FIELDS = ("question", "answer", "language")
OBJECTS = [dict(zip(FIELDS, row, strict=True)) for row in ROWS]


def load(*sources, **settings):
    problems = load_problems(DataConfig(train=list(map(str, sources)), **settings))
    return [(problem.question, problem.answer, problem.language) for problem in problems]


def table(rows=ROWS, header=FIELDS, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([header, *rows])
    return text.getvalue()


def lines(objects=OBJECTS):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in objects)


@pytest.fixture
def save(tmp_path):
    def save(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


FILES = {
    "a.jsonl": lines(),
    "windows.jsonl": "\ufeff" + lines().replace("\n", "\r\n\r\n"),
    "lines.json": lines(),
    "list.json": json.dumps(OBJECTS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "data": OBJECTS}, indent=1),
    "minified.json": json.dumps({"data": OBJECTS}),
    "a.jsonl.gz": gzip.compress(lines().encode()),
    "a.csv.bz2": bz2.compress(table().encode()),
    "a.tsv.xz": lzma.compress(table(delimiter="\t").encode()),
    "A.CSV": table(header=("PROBLEM", " Final Answer", "Lang")),
    "sheet.csv": "\ufeffMy problems;;\r\n;;\r\n" + table([ROWS[0], ("", "", ""), *ROWS[1:]], delimiter=";") + ";;\r\n",
    "hint.csv": "sep=;\n" + table(delimiter=";"),
    "total.csv": table([*ROWS, ("Total", "1210", "")]),
    "joined.csv": table(ROWS[:2]) + "\ufeff" + table(ROWS[2:]),
    "padded.csv": table([(*row, "") for row in ROWS], (*FIELDS, "")),
}


@pytest.mark.parametrize("name", FILES)
def test_formats_read_alike(save, name):
    assert load(save(name, FILES[name])) == ROWS


def test_parquet_and_zip(tmp_path):
    parquet.write_table(pyarrow.Table.from_pylist(OBJECTS), tmp_path / "a.parquet")
    with zipfile.ZipFile(tmp_path / "b.csv.zip", "w") as archive:
        archive.writestr("b.csv", table())
    assert load(tmp_path) == ROWS * 2


def test_json_numbers_arrive_as_written(save):
    answers = ["18", "2.50", "1e3", "12345678901234567890123", "0", '"x"']
    path = save("a.jsonl", "".join(f'{{"question": "q{n}", "answer": {answer}}}\n' for n, answer in enumerate(answers)))
    assert [answer for _, answer, _ in load(path)] == [answer.strip('"') for answer in answers]


CELL = st.text(st.sampled_from("ab1,;|\t\"'\n\\{}[] é万\u2028"), min_size=1).map(str.strip).filter(bool)


@settings(max_examples=60)
@given(
    st.lists(
        st.tuples(CELL, CELL, st.just("en")), min_size=1, max_size=4, unique_by=lambda row: "".join(row[0].split())
    ),
    st.sampled_from(",;\t"),
)
def test_any_text_survives(tmp_path_factory, rows, delimiter):
    written = table(rows, delimiter=delimiter).split("\n")[:-1]
    assume(len(written) == len(rows) + 1 or {line.count("\t") for line in written} != {2})  # else it reads both ways
    folder = tmp_path_factory.mktemp("rows")
    objects = [dict(zip(FIELDS, row, strict=True)) for row in rows]
    for name, text in {
        "a.csv": table(rows, delimiter=delimiter),
        "b.jsonl": lines(objects),
        "c.json": json.dumps(objects),
    }.items():
        (folder / name).write_bytes(text.encode())
        assert load(folder / name) == rows


@given(st.sampled_from(sorted(FILES)), st.integers(0, 300), st.integers(0, 20), st.binary(max_size=3))
def test_a_damaged_file_loads_or_gets_a_message(tmp_path_factory, name, start, length, patch):
    content = FILES[name].encode() if isinstance(FILES[name], str) else FILES[name]
    path = tmp_path_factory.getbasetemp() / name
    path.write_bytes(content[:start] + patch + content[start + length :])
    try:
        assert load(path)
    except UserError as error:
        assert name in str(error)


def test_a_long_list_is_read_in_pieces(save):
    objects = [{"question": f"{number} " + "x" * 1000, "answer": number} for number in range(3000)]
    assert [answer for _, answer, _ in load(save("a.json", json.dumps(objects)))] == list(map(str, range(3000)))


def test_headerless_tsv_is_not_unquoted(save):
    path = save("mgsm_fr.tsv", '"Trois", dit-il. Combien ?\t3\nEt 5" de plus ?\t2,125\n')
    assert load(path) == [('"Trois", dit-il. Combien ?', "3", "fr"), ('Et 5" de plus ?', "2,125", "fr")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "question,answer\nHow many?,1,200\n", "line 2 has more cells"),
        ("a.csv", 'question,answer\n"How many?,1\nAnd now?,2\n', "line 2 has a stray or unclosed quotation"),
        ("a.csv", "question,answer,Answer\nq,1,2\n", "two columns called"),
        ("a.csv", "Frage;Antwort\nq;1\n", "Frage.*data.question_column"),
        ("a.csv", "question,answer\nWie groß?,1\n".encode("cp1252"), "not UTF-8"),
        ("a.csv", table().encode("utf-16"), "not UTF-8"),
        ("a.csv", "", "empty"),
        ("a.csv", "question,answer\n", "no rows"),
        ("a.csv", "question,answer\nq,\n", "no usable row.*without an answer"),
        ("a.csv", "question,answer,lang\nq,1,Germna\n", "line 2: 'Germna' is not a known language"),
        ("a.jsonl", lines() + '{"question": "q", "ans', "line 5, column"),
        ("a.jsonl", '{"text": "q", "answer": 1}', "no question column.*text, answer"),
        ("a.jsonl", '{"question": ' + "[" * 10**5, "nested too deeply"),
        ("a.json", "[" * 10**5, "nested too deeply"),
        ("a.json", "[1, 2]", "row 1 is not a JSON object"),
        ("a.json", json.dumps(OBJECTS)[:-1], "cut off"),
        ("a.json", json.dumps(OBJECTS) * 2, "goes on after"),
        ("a.jsonl.gz", FILES["a.jsonl.gz"][:-20], "cannot be read"),
        ("a.parquet", "version https://git-lfs", "cannot be read"),
        ("a.xlsx", "PK", "not named as a data file"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_bad_files_get_their_cause(save, name, content, message):
    with pytest.raises(UserError, match=message):
        load(save(name, content))


def test_an_endless_line_is_refused(save, monkeypatch):
    monkeypatch.setattr(files, "MAX_ROW_CHARACTERS", 5000)
    with pytest.raises(UserError, match="line of over 5,000"):
        load(save("a.jsonl", lines([{"question": "q" * 10**5, "answer": "1"}])))


def test_unusable_rows_are_reported(save, caplog):
    rows = [{"question": "q"}, {"question": " ", "answer": 1}, {"question": "q", "answer": 0}]
    rows += [{"question": "q", "answer": answer} for answer in (float("nan"), "#N/A", [1, 2])]
    path = save("a.jsonl", lines(rows))
    (problem,) = load_problems(DataConfig(train=[str(path)]))
    assert (problem.answer, problem.place) == ("0", f"{path} line 3")
    assert "3 rows without an answer, left out: line 1, line 4, line 5" in caplog.text
    assert "1 row without a question, left out: line 2" in caplog.text
    assert "neither text nor a number, left out: line 6" in caplog.text


def golds(save, name, answers, **settings):
    rows = [(f"Question {number}", answer) for number, answer in enumerate(answers)]
    objects = [{"question": question, "answer": answer} for question, answer in rows]
    content = lines(objects) if name.endswith(".jsonl") else table(rows, FIELDS[:2])
    return [answer for _, answer, _ in load(save(name, content), **settings)]


@pytest.mark.parametrize(
    ("name", "answers", "first"),
    [
        ("de.csv", ["1.250", "2,5"], "1250"),
        ("de.jsonl", ["1.250 €", "1.000.000"], "1250 €"),
        ("de.jsonl", ["1.250", "18"], "1250"),
        ("de.jsonl", ["1,125", "0,5"], "1.125"),
        ("fr.csv", ["3.125", "2.5"], "3.125"),
        ("de.csv", ["2,125", "18"], "2,125"),
        ("de.jsonl", [1.125, "2,5"], "1.125"),
        ("en.csv", ["1.250", "2,5"], "1.250"),
        ("a.csv", ["1.250", "2,5"], "1250"),
        ("a.csv", ["3.125", "18"], "3.125"),
        ("a.jsonl", ["10,080", "1,2"], "10,080"),
        ("a.csv", ["(5)", "18"], "-5"),
        ("a.csv", ["5-", "18"], "-5"),
        ("a.csv", ["(1,200.50)", "18"], "-1,200.50"),
        ("a.jsonl", ["(5)", "x^2", "(1,2)"], "(5)"),
    ],
)
def test_the_other_answers_decide_one_with_two_readings(save, name, answers, first):
    assert golds(save, name, answers)[0] == first


@pytest.mark.parametrize(
    ("name", "answers"),
    [("de.csv", ["1,250"]), ("de.jsonl", ["3.125", "18"]), ("a.csv", ["70.000"]), ("de.csv", ["1.250", "2.5", "2,5"])],
)
def test_an_undecided_mark_is_asked_about(save, name, answers):
    with pytest.raises(UserError, match=r"line \d: .*data.decimal_mark"):
        golds(save, name, answers)
    assert golds(save, name, answers, decimal_mark="point") == answers
    assert golds(save, name, answers, decimal_mark="comma")[0] == answers[0].replace(".", "").replace(",", ".")


@pytest.mark.parametrize(("name", "answers"), [("a.csv", ["(5)", "-3"]), ("a.jsonl", ["(5)", "3"]), ("a.csv", ["(5)"])])
def test_undecided_brackets_are_asked_about(save, name, answers):
    with pytest.raises(UserError, match="may be 5 or -5"):
        golds(save, name, answers)


def test_the_whole_file_decides_where_choices_count_from(save):
    def labels(answers, **settings):
        rows = [{"question": f"q{n}", "choices": ["x", "y", "z"], "answer": answer} for n, answer in enumerate(answers)]
        return [answer for _, answer, _ in load(save("a.jsonl", lines(rows)), **settings)]

    assert labels([1] * 1001 + [3])[0] == "A" and labels([1] * 1001 + [0])[0] == "B"
    for answers in ([1, 2], [1, 0, 3]):
        with pytest.raises(UserError, match="from-0 or from-1.*data.choice_answer"):
            labels(answers)
    assert labels([1, 2], choice_answer="from-1") == ["A", "B"]


def test_a_short_answer_is_taken_before_a_solution(save):
    assert [answer for _, answer, _ in load(SAMPLES / "unknown_answer_column.jsonl")] == ["24", "(x-3)(x+3)", "7/2"]
    row = {"question": "q", "answer": "We take one from both sides, and then halve: $y = \\frac{7}{2}$"}
    path = save("a.jsonl", lines([row | {"Ergebnis": "\\frac{7}{2}"}]))
    with pytest.raises(UserError, match="data.answer_column .* 'Ergebnis'"):
        load(path)
    assert load(path, answer_column="Ergebnis")[0][1] == "\\frac{7}{2}"
    with pytest.raises(UserError, match="no usable row.*marks no answer"):
        load(save("a.jsonl", lines([row])))


@pytest.mark.parametrize("names", ["{}.jsonl", "{}/de.jsonl", "de/gsm_{}-00000.jsonl", "math{}Set.jsonl"])
def test_each_use_takes_its_own_split_of_a_folder(save, tmp_path, names):
    for split in ("Train", "Dev", "Test"):
        save(f"test_sets/{names.format(split)}", lines([{"question": split, "answer": 1}]))
    folder = tmp_path / "test_sets"
    assert [row[0] for row in load(folder) + load(folder / "**/*.jsonl")] == ["Train", "Train"]
    for splits, wanted in ((FOR_VALIDATION, "Dev"), (FOR_TESTING, "Test")):
        (reading,) = read_sources(DataConfig(train=[str(folder)]), splits=splits)
        assert reading.problems[0].question == wanted
    (folder / names.format("Train")).unlink()
    with pytest.raises(UserError, match="holds test and validation files, and no train file"):
        load(folder)


def test_named_columns(save):
    path = save("a.csv", "Frage;Antwort;Sprache;answer\nq;1;German;2\n")
    assert load(path, question_column="frage", answer_column="Antwort", language_column="Sprache") == [("q", "1", "de")]
    with pytest.raises(UserError, match="no column 'tongue'"):
        load(path, question_column="Frage", language_column="tongue")


def wrapped(question, language):
    return (
        "Below is an instruction that describes a task. Write a response that appropriately completes the request in "
        f"{language}. Please answer in {language}.\n\n### Instruction:\n{question}\n\n### Response:"
    )


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"question": "q", "answer": "2+3 = <<2+3=5>>5\n#### 1,005"}, ("q", "1,005", None)),
        ({"problem": "q", "solution": r"So it is $\boxed{\frac{1}{2}}$."}, ("q", r"\frac{1}{2}", None)),
        ({"prompt": wrapped("q", "Thai"), "chosen": "<<2+3=5>>5\n#### 5", "reject": "7"}, ("q", "5", "th")),
        (
            {"prompt": wrapped("q", "German"), "chosen": "In 2 Tagen sind es 2 * 600 = <<2*600=1200>>1.200."},
            ("q", "1200", "de"),
        ),
        ({"prompt": wrapped("q", "Chinese"), "chosen": "2+3=5\n所以共有5个。"}, ("q", "5", "zh")),
        ({"instruction": wrapped("q", "Bengali"), "answer": "3.125", "en_question": "e"}, ("q", "3.125", "bn")),
        ({"instruction": "Add.", "input": "1 and 2", "output": "3"}, ("Add.\n\n1 and 2", "3", None)),
        ({"query": "q", "response": "3/4 cup"}, ("q", "3/4 cup", None)),
        ({"question": "q", "answer": None, "answer_number": 18, "locale": "pt_BR"}, ("q", "18", "pt")),
        ({"question": "q", "choices": ["x", "y"], "answer": "B"}, ("q\nA. x\nB. y", "B", None)),
        ({"question": "q", "choices": ["x", "y"], "answer": "y"}, ("q\nA. x\nB. y", "B", None)),
        ({"question": "q", "choices": ["x", "y"], "answer": 2}, ("q\nA. x\nB. y", "B", None)),
        ({"question": "q", "choices": [1, 2], "answer": 2}, ("q\nA. 1\nB. 2", "B", None)),
        ({"question": "q", "choices": "['x', 'y']", "answer": "0.0"}, ("q\nA. x\nB. y", "A", None)),
        ({"question": "q", "options": ["A)21", "B)21.5"], "correct": "B"}, ("q\nA. 21\nB. 21.5", "B", None)),
        ({"Problem": "q", "options": "a ) 38 , b ) f(a)", "correct": "b"}, ("q\nA. 38\nB. f(a)", "B", None)),
        ({"question": "q", "options": "red or blue", "answer": "red"}, ("q\nred or blue", "red", None)),
        ({"question": "q", "answer": "2 (x+1)"}, ("q", "2 (x+1)", None)),
        (
            {"passage": "Tom has 3.", "question": "Tom has 3. How many?", "answer": 3},
            ("Tom has 3. How many?", "3", None),
        ),
        (
            {"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}], "answer": 1},
            ("q", "1", None),
        ),
    ],
)
def test_layouts(save, row, expected):
    assert load(save("a.json", json.dumps([row]))) == [expected]


@pytest.mark.parametrize(("extra", "question"), [({"index": 0}, "q, step by step"), ({"question": "q"}, "q")])
def test_verl_layout(tmp_path, extra, question):
    row = {
        "data_source": "openai/gsm8k",
        "prompt": [{"role": "system", "content": "s"}, {"role": "user", "content": "q, step by step"}],
        "reward_model": {"style": "rule", "ground_truth": "72"},
        "extra_info": {"answer": "a solution", **extra},
    }
    parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "train.parquet")
    assert load(tmp_path / "train.parquet") == [(question, "72", None)]


@pytest.mark.parametrize(
    ("name", "language"),
    [
        *((name, "de") for name in ("mgsm_de", "de", "test_German", "de/top", "X-CSQA-de/dev", "de-AT", "train.de")),
        *((name, None) for name in ("my_data", "jeu_de_maths", "rows_with_id", "en_de", "dev")),
    ],
)
def test_language_from_the_name(save, name, language):
    assert load(save(f"sets/{name}.jsonl", '{"question": "q", "answer": 1}'))[0][2] == language


@pytest.mark.parametrize(
    ("name", "language"),
    [
        *((name, "yo") for name in ("yo", "yor/test", "afrimgsm_yor", "yo_train", "yor_Latn", "Yoruba", "yo/dev/a")),
        *(("mgsm_my", "my"), ("fin/test", "fi"), ("sat_Olck", "sat")),
        *((name, None) for name in ("sat_math", "data_new", "run/a", "how_to", "ml_problems", "all", "bin/a")),
    ],
)
def test_any_language_from_the_name(save, name, language):
    assert load(save(f"sets/{name}.jsonl", '{"question": "q", "answer": 1}'))[0][2] == language


@pytest.mark.parametrize(
    ("name", "first", "count"),
    [
        ("answer_is_choice_index.jsonl", ("What is 6 times 7?\nA. 36\nB. 42\nC. 48\nD. 54", "B", None), 3),
        (
            "body_and_question.jsonl",
            ("A shelf holds 14 jars and 5 are taken down. How many jars are left?", "9.0", None),
            2,
        ),
        ("from_value_turns.jsonl", ("What is 13 + 8?", "21", None), 2),
        ("options_as_text.jsonl", ("Which of these is a prime?\nA. 9\nB. 15\nC. 17\nD. 21", "C", None), 2),
        ("own_format_instruction.parquet", ("What is 15 - 6?", "9", None), 2),
        ("placeholder_answers.jsonl", ("What is 7 + 5?", "12", None), 1),
        ("three_letter_folders", ("Combien font 7 et 8 ?", "15", "fr"), 2),
        ("unit_in_brackets.jsonl", ("Four nests hold 3 eggs each. How many eggs?", "12", None), 2),
    ],
)
def test_the_layouts_of_public_sets(name, first, count):
    problems = load(SAMPLES / name)
    assert (problems[0], len(problems)) == (first, count)


@pytest.mark.parametrize(
    "asked",
    [
        'Let\'s think step by step and output the final answer after "####".',
        "\nPlease reason step by step, and put your final answer within \\boxed{}.",
        "请逐步推理，并将最终答案放在\\boxed{}中。",
        "Show your work in <think> </think> tags. Give the result in <answer> </answer> tags.",
        '\n\nRemember to put your answer on its own line after "Answer:".',
        "Write it as $\\boxed{answer}$",
    ],
)
def test_a_format_instruction_is_taken_off(save, asked):
    question = "A pen costs $1.50. Find the cost of them all."
    texts = [f"{question} {asked}", f"{asked}\n\n{question}"]
    assert {row[0] for row in load(save("a.jsonl", lines({"question": q, "answer": 1} for q in texts)))} == {question}


@pytest.mark.parametrize("question", ["What goes in \\boxed{}?", "Let $5 + \\boxed{} = 7$. Fill in the \\boxed{}."])
def test_a_box_that_is_a_blank_stays(save, question):
    assert load(save("a.jsonl", lines([{"question": question, "answer": 2}])))[0][0] == question


@pytest.mark.parametrize(
    "solution",
    [
        "5 * 4 = <<5*4=20>>20 pens in 3 days.",
        "2 + 3 = 5\nSo he has 7 left.",
        "It costs 1 / 2 = $0.50",
        "He has 7 left.",
        "He spends $5 because 10 x .5 = 10",
        "So 100/5 = 5A/5 or 20 = A.",
        "12 / 2 = <<12/2=6>>6 sodas. It takes 3 weeks to get down to 6 sodas.",
    ],
)
def test_an_unsure_gold_answer_is_left_out(save, caplog, solution):
    rows = [{"prompt": wrapped("q", "English"), "chosen": text} for text in (solution, "So 2 + 3 = 5 pens are left.")]
    assert load(save("a.jsonl", lines(rows))) == [("q", "5", "en")]
    assert "does not end in a clear result, left out: line 1" in caplog.text


def test_a_solution_that_ignores_a_number_of_its_question_is_not_trusted(save):
    rows = [{"question": f"3 a week for {weeks} weeks?", "solution": "So 3 * 52 = 156 in all."} for weeks in (12, 52)]
    assert load(save("a.jsonl", lines(rows))) == [("3 a week for 52 weeks?", "156", None)]


def test_unused_prose_is_named_and_can_be_used(save, caplog):
    row = {"story": "Tom has three red pens.", "question": "How many?", "answer": 3, "topic": "Number Theory"}
    path = save("a.jsonl", lines([row | {"solution": "We count them one by one."}]))
    assert load(path, context_column="story") == [("Tom has three red pens. How many?", "3", None)] and not caplog.text
    assert load(path) == [("How many?", "3", None)] and "left unused: story. " in caplog.text


def test_a_question_whose_facts_are_in_an_unknown_column_is_asked_about(save):
    path = save("a.jsonl", lines([{"story": "Tom has 3 red pens and 4 blue.", "question": "How many?", "answer": 7}]))
    with pytest.raises(UserError, match="data.context_column=story"):
        load(path)
    assert load(path, question_column="question") == [("How many?", "7", None)]


def test_rows_that_contradict_each_other_are_left_out(save, caplog):
    first = save("a.csv", "question,answer\nq,8\nr,1\nq,8.0\n")
    assert len(load(first)) == 3 and not caplog.text
    assert [row[0] for row in load(first, save("b.csv", "question,answer\nr,2\n"))] == ["q", "q"]
    assert (
        "2 rows that give one question different answers, left out" in caplog.text
        and "b.csv line 2 has 2" in caplog.text
    )


def test_rows_keep_their_columns_on_request(save):
    row = {"question": "q", "answer": "2.50", "level": 3, "meta": {"weights": [0.5]}}
    config = DataConfig(train=[str(save("a.jsonl", lines([row])))])
    assert load_problems(config, keep_columns=True)[0].columns == row and not load_problems(config)[0].columns


def test_folders_that_datasets_saved(tmp_path):
    import datasets

    splits = {name: datasets.Dataset.from_list([{"question": name, "answer": "1"}]) for name in ("train", "test")}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "swa")
    datasets.load_from_disk(tmp_path / "swa").map(lambda row: row | {"answer": "2"})  # leaves cache files
    assert load(tmp_path / "swa") == [("train", "1", "sw")] and load(tmp_path / "swa/test") == [("test", "1", "sw")]


def test_folders_globs_and_limit(save, tmp_path):
    save("sets/b[1].csv", table(ROWS[2:]))
    save("sets/a/x.jsonl", lines(OBJECTS[:2]))
    save("sets/._a.csv", b"\xff")
    save("sets/README.md", "About")
    assert load(tmp_path / "sets") == load(tmp_path / "sets/**") == ROWS
    assert load(tmp_path / "sets/b[1].csv", tmp_path / "*/a/*.jsonl") == ROWS[2:] + ROWS[:2]
    subset = load(tmp_path / "sets", limit=2)
    assert len(set(subset) & set(ROWS)) == 2 and subset == load(save("c.csv", table()), limit=2)
    for missing in ("sets/none.jsonl", tmp_path / "*.tsv", ""):
        with pytest.raises(UserError, match="matches no file"):
            load(missing)


def test_fingerprint_is_of_content(save):
    first, second, changed = (
        fingerprint(load_problems(DataConfig(train=[str(save(name, text))])))
        for name, text in (("a.csv", table()), ("b.jsonl", lines()), ("c.csv", table().replace("007", "7")))
    )
    assert first == second != changed


def test_hub_ids(save, tmp_path, monkeypatch):
    """The real loader, pointed at a local copy of a Hub repository."""
    import datasets

    card = "---\nconfigs:\n- config_name: de\n  data_files:\n  - split: test\n    path: x.jsonl\n---\n"
    save("hub/owner/name/README.md", card)
    save("hub/owner/name/x.jsonl", lines([{"question": "q", "answer_number": 18}]))
    real = datasets.load_dataset
    monkeypatch.setattr(
        datasets,
        "load_dataset",
        lambda name, config, split: real(str(tmp_path / "hub" / name), config, split=split, cache_dir=tmp_path / "c"),
    )
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    assert load("owner/name:de:test") == [("q", "18", "de")]
    with pytest.raises(UserError, match='Unknown split "train"'):
        load("owner/name:de")
