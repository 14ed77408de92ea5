import csv
import json
import re
from pathlib import Path

import pytest
from scipy import stats

from megatron_polygrpo.analysis.study import Study
from megatron_polygrpo.analysis.study_table import study_tables
from megatron_polygrpo.base.errors import UserError
from megatron_polygrpo.cli import main
from megatron_polygrpo.evaluation.benchmark_tables import benchmark_tables
from megatron_polygrpo.evaluation.scores import Scores
from megatron_polygrpo.evaluation.statistics import Estimate
from megatron_polygrpo.evaluation.tables import Table, save_tables
from megatron_polygrpo.evaluation.thinking import thinking_tables
from tests.evaluation.folders import (
    comparison_tables,
    find,
    graded,
    response,
    write_evaluation,
    write_lines,
    write_study,
)


def test_means_weigh_languages_levels_and_benchmarks(tmp_path):
    rows = [*graded("mgsm", 10, en=9, de=7, sw=2), *graded("math500", 20, en=10), *graded("xcsqa", 5, en=4, ur=1)]
    for level, right in {"low": 8, "medium": 4, "high": 2, "top": 1}.items():
        rows += graded(f"polymath-{level}", 10, en=right, te=0)
    _, means = benchmark_tables(Scores(write_evaluation(tmp_path, rows)))
    found = {(row["benchmark"], row["language"]): row["strict"].value for row in means.rows}
    assert [found["mgsm", mean] for mean in ("en", "all", "high-resource", "low-resource")] == pytest.approx(
        [0.9, 0.6, 0.8, 0.2]
    )
    assert found["polymath-weighted", "en"] == pytest.approx((0.8 + 2 * 0.4 + 4 * 0.2 + 8 * 0.1) / 15)
    assert found["mean-of-4", "en"] == pytest.approx((0.9 + 0.5 + 0.4 + 0.8) / 4)
    assert found["mean-of-4", "all"] == pytest.approx((0.6 + 0.5 + 0.2 + 0.5) / 4)
    assert ("mean-of-4", "low-resource") not in found
    assert "English only, also where it counts towards all: math500." in means.note


def test_mean_at_k_pass_at_k_and_truncation(tmp_path):
    rows = [response("mgsm", n, "te", k < n, sample=k, truncated=k == 3) for n in range(4) for k in range(4)]
    (row,) = benchmark_tables(Scores(write_evaluation(tmp_path, rows, samples=4)))[0].rows
    assert [row[name].value for name in ("strict mean@4", "strict pass@4", "truncated")] == [6 / 16, 3 / 4, 1 / 4]


def test_a_gain_in_format_alone_shows_in_a_comparison(tmp_path):
    formatted = graded("mgsm", 40, en=20, de=20)
    unmarked = [row | {"response": "It is 1."} if row["problem"] < 6 else row for row in reversed(formatted)]
    folders = [write_evaluation(tmp_path / "a", unmarked), write_evaluation(tmp_path / "b", formatted)]
    table, *_ = comparison_tables(folders)
    strict, lenient = (find(table, language="all", accuracy=name) for name in ("strict", "lenient"))
    assert 0 < strict["B - A"].low < strict["B - A"].value == 0.15
    assert strict["p"] == pytest.approx(2 / 2**6)  # six problems, and not twelve responses
    assert (lenient["B - A"].value, lenient["p"]) == (0, 1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"questions": {"mgsm": "other"}}, "different questions of mgsm"),
        ({"finished": False}, "not finished"),
        ({"responses": 5}, "has 4 responses, and should have 5"),
        ({"kind": "think"}, "Only the folders of `polygrpo eval`"),
    ],
)
def test_what_does_not_pair_is_not_compared(tmp_path, changes, message):
    rows = graded("mgsm", 4, en=2)
    with pytest.raises(UserError, match=message):
        comparison_tables([write_evaluation(tmp_path / "a", rows), write_evaluation(tmp_path / "b", rows, **changes)])


def test_several_models_are_rows_and_languages_are_columns(tmp_path, capsys):
    right = {"base": {"de": 10, "en": 20}, "better": {"de": 22, "en": 28}, "worse": {"de": 9, "en": 19}}
    extra = {"base": graded("msvamp", 5, en=1), "better": graded("msvamp", 5, en=2), "worse": []}
    folders = [write_evaluation(tmp_path / name, graded("mgsm", 40, **right[name]) + extra[name]) for name in right]
    main(["compare", *map(str, folders), "--out", str(tmp_path / "out")])
    assert "A is base; B is worse" in capsys.readouterr().out
    names = {"comparison", "comparison-2", "results-mgsm-strict", "results-mgsm-lenient", "results-mgsm-in-language"}
    names |= {f"gains-mgsm-{measure}" for measure in ("strict", "lenient", "in-language")}
    assert {path.stem for path in (tmp_path / "out").glob("*.*")} == names
    assert (tmp_path / "out" / "plots" / "mgsm-gain-in-strict-accuracy.pdf").read_bytes().startswith(b"%PDF")
    gains = csv.DictReader((tmp_path / "out" / "gains-mgsm-strict.csv").read_text("utf-8-sig").splitlines())
    assert [(row["language"], row["better"], row["worse"]) for row in gains] == [
        ("en", "20.0", "-2.5"),
        ("de", "30.0", "-2.5"),
        ("all", "25.0", "-2.5"),
    ]
    markdown, latex = ((tmp_path / "out" / f"results-mgsm-strict.{kind}").read_text() for kind in ("md", "tex"))
    assert re.findall(r"\*\*(.+?)\*\*", markdown) == re.findall(r"textbf{(.+?)}", latex) == ["70.0", "55.0", "62.5"]
    lines = (tmp_path / "out" / "results-mgsm-strict.csv").read_text("utf-8-sig").splitlines()
    assert [line.split(",")[:5] for line in lines] == [
        ["model", "en", "de", "all", "gain"],
        ["base", "50.0", "25.0", "37.5", ""],
        ["better", "70.0", "55.0", "62.5", "25.0"],
        ["worse", "47.5", "22.5", "35.0", "-2.5"],
    ]


@pytest.mark.parametrize(
    ("words", "names"),
    [
        (["x/base", "x/run"], ["base", "run"]),
        (["x/base", "y/base", "x/run"], ["x/base", "y/base", "run"]),
        (["เดิม=x/base", "lr=1e-5=x/run", "y/a=b", "C=y/a=b"], ["เดิม", "lr=1e-5", "a=b", "C"]),
        (["base=x/run", "x/base"], ["base", "x/base"]),
        (["x/eval-Qwen-Qwen3-4B", "x/run/eval/step-000002"], ["Qwen3-4B", "run step 2"]),
        (["x/base", "x/base"], ["base (1)", "base (2)"]),
        (["A=x/base", "A=x/run"], "The label A is given 2 times"),
        (["x/base", "A=x/none"], "Neither A=x/none nor 'x/none' is a folder"),
        (["x/base", "=x/run"], "has an empty label"),
    ],
)
def test_rows_take_labels_or_else_short_names(tmp_path, monkeypatch, capsys, words, names):
    monkeypatch.chdir(tmp_path)
    for folder in ("x/base", "y/base", "y/a=b", "x/eval-Qwen-Qwen3-4B", "x/run/eval/step-000002"):
        write_evaluation(Path(folder), graded("mgsm", 4, en=2), model="Qwen/Qwen3-4B")
    Path("x/run/checkpoints/step-000002").mkdir(parents=True)
    Path("x/run/run.json").write_text("{}")
    if isinstance(names, str):
        with pytest.raises(SystemExit, match="2"):
            main(["compare", *words])
        assert names in capsys.readouterr().err
    else:
        main(["compare", *words])
        lines = capsys.readouterr().out.partition("mgsm: strict accuracy (%)\n")[2].splitlines()
        assert [line.split("  ")[0] for line in lines[1 : len(names) + 1]] == names


def test_text_stays_text_in_latex(tmp_path):
    rows = [
        {"model": "[a]_b & 5%\n\\input{x}", "gain": Estimate(-0.025, -0.1, 0.05)},
        {"model": "*run--2 seed-1 $#~^<"},
    ]
    save_tables([Table("t", "Title\n\\bad", rows)], tmp_path)
    lines = (tmp_path / "t.tex").read_text().splitlines()
    assert lines[:2] == ["% Title", r"% \bad"] and lines[7:9] == [
        r"{[}a]\_b \& 5\% \textbackslash{}input\{x\} & $-$2.5 {[}$-$10.0, 5.0] \\",
        r"{*}run-{}-2 seed-1 \$\#\textasciitilde{}\textasciicircum{}\textless{} &  \\",
    ]


def test_obedience_that_rests_on_a_few_responses_is_unmeasured(tmp_path):
    rows = [
        response("mgsm", n, "de", True, condition="matrix", language=asked, obeyed=False if n < judged else None)
        for n in range(20)
        for asked, judged in {"de": 2, "en": 3, None: 12}.items()
    ]
    tables = {table.name: table for table in thinking_tables(Scores(write_evaluation(tmp_path, rows, kind="think")))}
    assert tables["matrix-obeyed"].shown[1] == ["de", "unmeasured", "unmeasured", "0.0"]
    assert "Warning" not in tables["matrix-obeyed"].note


def test_the_best_language_is_scored_on_problems_that_did_not_choose_it(tmp_path):
    solves = {"de": {0, 2, 4, 6}, "en": {0, 1, 3}, None: {1}}
    rows = [
        response("mgsm", n, "de", n in solved, condition="matrix", language=asked)
        for n in range(8)
        for asked, solved in solves.items()
    ]
    for n in range(8):  # each language solves what the other does not; English solves the same ones twice
        for slot, asked in enumerate(["de", "en"]):
            rows.append(response("mgsm", n, "de", n % 2 == slot, condition="languages", language=asked))
            rows.append(response("mgsm", n, "de", n % 2 == 0, condition="english", language="en"))
    tables = {table.name: table for table in thinking_tables(Scores(write_evaluation(tmp_path, rows, kind="think")))}

    assert tables["matrix-strict"].shown[:2] == [["question", "de", "en", "free"], ["de", "50.0", "37.5", "12.5"]]
    assert tables["matrix-obeyed"].shown[1] == ["de", "0.0", "100.0", "0.0"]
    best = find(tables["best"], accuracy="strict", question="de")
    assert best["chosen"] == "de"
    assert [best[name].value for name in ("best", "English", "free", "hindsight")] == [0, 0.5, 0.25, 0.5]
    passes = [find(tables["pass-at-k"], accuracy="strict", k=k) for k in (1, 2)]
    assert [(row["languages"].value, row["English"].value) for row in passes] == [(0.5, 0.5), (1, 0.5)]


def test_a_study_pairs_its_seeds_and_corrects_for_its_arms(tmp_path):
    right = {"polygrpo": [60, 70, 80], "grpo-english": [55, 64, 76], "gspo": [62, 69, 80]}
    study = Study(write_study(tmp_path, right))
    table, leads, results, *_ = study_tables(study)
    ahead, behind = (find(leads, language="all", accuracy="strict", arm=arm) for arm in ("polygrpo", "gspo"))
    assert (ahead["over"], behind["over"]) == ("grpo-english", "polygrpo")
    test = stats.ttest_rel(right["polygrpo"], right["grpo-english"])
    assert [100 * share for share in ahead["lead"]] == pytest.approx([5, *test.confidence_interval()])
    assert ahead["p"] == pytest.approx(2 * test.pvalue)
    assert behind["lead"].value == pytest.approx(1 / 300)
    assert behind["p"] == pytest.approx(stats.ttest_rel(right["polygrpo"], right["gspo"]).pvalue)
    assert results.shown[1:3] == [["base", "40.0", "40.0", ""], ["polygrpo", "70.0", "70.0", "30.0 [5.2, 54.8]"]]
    english = find(table, language="all", arm="grpo-english")
    assert find(table, language="all", arm="polygrpo")["strict"] == pytest.approx((0.7, 0.4516, 0.9484), abs=1e-4)
    assert find(table, language="all", arm="base")["strict"].value == 0.4
    assert (english["prompt tokens"], english["sampled tokens"]) == (20, 130)

    study.run("gspo", 1).record.write_text(json.dumps({"fingerprints": {"data.train": "other"}}))
    with pytest.raises(UserError, match="differ in data.train.*--allow-unlike"):
        study_tables(study)
    write_evaluation(study.evaluation("gspo", 1), graded("mgsm", 5, en=5), questions={"mgsm": "fewer"})
    with pytest.raises(UserError, match="other questions"):
        study_tables(study)


def test_languages_are_grouped_once_and_responses_graded_by_one_grader(tmp_path):
    rows = graded("mgsm", 20, en=20, de=20, sw=0)
    misgraded = [row | {"strict": not row["strict"], "lenient": not row["lenient"]} for row in rows]
    first = write_evaluation(tmp_path / "a", rows, high_resource=["en", "de"])
    table, *_ = comparison_tables([first, write_evaluation(tmp_path / "b", misgraded, high_resource=["en", "sw"])])
    assert {(row["B - A"].value, row["p"]) for row in table.rows} == {(0, 1)}
    assert find(table, language="high-resource", accuracy="strict")["B"].value == 1


def test_regrading_follows_the_prompt_that_was_asked(tmp_path):
    example = {"question": "What is 1 + 0?", "response": "<think>Nothing is added to the one.</think>\\boxed{1}"}
    texts = {"So one is left of all these.</think>\\boxed{1}": "1", "Perhaps \\boxed{1}, but": None}
    texts[example["response"]] = "1"
    rows = [
        response("mgsm", n, "en", False, response=text, extracted=found)
        for n, (text, found) in enumerate(texts.items())
    ]
    settings = {"eval.samples": 1, "prompt.style": "r1", "prompt.examples": [example]}
    scores = Scores(write_evaluation(tmp_path, rows, settings=settings), regrade=True)
    assert scores.responses["strict"].tolist() == [True, False, False]


@pytest.mark.parametrize(
    "change", [{"eval.temperature": 0.7}, {"eval.max_new_tokens": 9}, {"prompt.system": "Be brief."}]
)
def test_unlike_evaluations_are_refused_or_marked_in_every_file(tmp_path, capsys, change):
    rows, (key,) = graded("mgsm", 4, en=2), change
    unused = {"eval.samples": 1, "prompt.instruction": "In {language}.", "run.seed": 3}
    first, second = write_evaluation(tmp_path / "a", rows), write_evaluation(tmp_path / "b", rows, settings=unused)
    assert "NOT alike in" not in comparison_tables([first, second])[0].columns
    write_evaluation(second, rows, settings=unused | change)
    words = ["compare", str(first), str(second), "--out", str(tmp_path / "out")]
    with pytest.raises(SystemExit, match="2"):
        main(words)
    assert f"differ in {key}" in capsys.readouterr().err and not (tmp_path / "out").exists()
    main([*words, "--allow-unlike"])
    texts = [path.read_text().replace("\\", "") for path in (tmp_path / "out").glob("*.*")]
    assert len(texts) == 22 and all("NOT alike in" in text and key in text for text in texts)


def test_a_study_with_a_continued_or_changed_run_is_refused_or_marked(tmp_path):
    study = Study(write_study(tmp_path, {"polygrpo": [60, 70], "gspo": [62, 69]}))
    run = study.run("gspo", 1)
    history = [{"from_step": 1, "settings": {}}, {"from_step": 2, "settings": {"train.lr": 0.1}}]
    run.record.write_text(json.dumps({"fingerprints": {}, "history": history}))
    write_lines(run.metrics, [{"step": step} for step in (1, 2, 3)])
    with pytest.raises(UserError, match="differ in train.lr, train.steps"):
        study_tables(study)
    marks = {row["NOT alike in"] for table in study_tables(study, allow_unlike=True) for row in table.rows}
    assert marks == {"train.lr, train.steps"}


@pytest.mark.parametrize("arms", [["polygrpo", "brief"], ["brief", "polygrpo"]])
def test_the_note_on_the_bases_prompt_holds_in_any_order_of_the_arms(tmp_path, arms):
    study = Study(write_study(tmp_path, dict.fromkeys(arms, [60, 70])))
    settings = {"eval.samples": 1, "prompt.system": "Be brief."}
    for seed in study.seeds:
        write_evaluation(study.evaluation("brief", seed), graded("mgsm", 100, en=50), settings=settings)
    tables = study_tables(study)
    assert "another prompt than the base: brief." in tables[0].note
    assert all(table.rows[0]["NOT alike in"] == "prompt.system" for table in tables)
    assert not study.base_is_due(study.run(arms[0], 0).path)


def test_resource_groups_and_obedience(tmp_path):
    rows = graded("mgsm", 4, en=4, yo=1, ee=1)
    rows = [row | {"obeyed": {"en": True, "yo": row["problem"] < 2}.get(row["question_language"])} for row in rows]
    languages, means = benchmark_tables(Scores(write_evaluation(tmp_path, rows)))
    assert find(means, language="high-resource")["strict"].value == 1
    assert find(means, language="low-resource")["as question"].value == 0.5
    assert find(languages, language="ee")["as question"] == "unmeasured"
    _, means = benchmark_tables(Scores(write_evaluation(tmp_path, rows, high_resource=["yo"])))
    assert find(means, language="high-resource")["strict"].value == 0.25


def test_saving_a_table_takes_no_more_passes_as_it_grows(tmp_path):
    class Rows(list):
        passes = 0

        def __iter__(self):
            self.passes += 1
            return super().__iter__()

    short, long = (Rows([{"text": "a", "share": Estimate(0.5)}] * count) for count in (2, 200))
    save_tables([Table("short", "", short), Table("long", "", long)], tmp_path)
    assert long.passes == short.passes > 0
