"""Evaluations and runs whose every score is known, written as the commands write them."""

import json

from megatron_polygrpo.analysis.comparison import Comparison
from megatron_polygrpo.analysis.names import Labelled


def write_lines(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    return path


def write_benchmark(folder, languages=("en", "th"), problems=4):
    for language in languages:
        rows = [{"question": f"{language}: {n} + {n}?", "answer": str(2 * n)} for n in range(problems)]
        write_lines(folder / f"{language}.jsonl", rows)
    return folder


def response(benchmark, problem, question_language, right, **changes):
    row = {"condition": "free", "benchmark": benchmark, "problem": problem, "question_language": question_language}
    row |= {"sample": 0, "question": f"Question {problem}", "answer": "1", "language": None, "written_in": "en"}
    row |= {"response": f"#### {int(right)}", "extracted": str(int(right))}
    row |= {"strict": right, "lenient": right, "format": True}
    return row | {"too_short": False, "grading_failed": False, "truncated": False, "tokens": 10} | changes


def graded(benchmark, problems, **right):
    """`right` is how many of the problems, from the first, are answered rightly in each language."""
    return [response(benchmark, n, code, n < count) for code, count in right.items() for n in range(problems)]


def write_evaluation(folder, rows, samples=1, **changes):
    write_lines(folder / "responses.jsonl", rows)
    record = {"kind": "eval", "model": folder.name, "overlap": None, "settings": {"eval.samples": samples}}
    record |= {"questions": {row["benchmark"]: "same" for row in rows}, "responses": len(rows), "finished": True}
    record["identity"] = {}
    (folder / "evaluation.json").write_text(json.dumps(record | changes))
    return folder


def write_study(folder, right):
    """`right` has, for each arm, how many of 100 problems each seed's model solves. The base model solves 40."""
    write_evaluation(folder / "base", graded("mgsm", 100, en=40))
    for arm, counts in right.items():
        for seed, count in enumerate(counts):
            run = folder / arm / f"seed-{seed}"
            write_evaluation(run / "eval" / "step-000002", graded("mgsm", 100, en=count))
            (run / "checkpoints" / "step-000002").mkdir(parents=True)
            (run / "hf").mkdir()
            (run / "run.json").write_text(json.dumps({"fingerprints": {"data.train": "same"}}))
            steps = [{"step": step, "tokens/prompt": 10, "tokens/sampled": count} for step in (1, 2)]
            write_lines(run / "metrics.jsonl", steps)
    (folder / "study.json").write_text(json.dumps({"arms": list(right), "seeds": list(range(len(counts)))}))
    return folder


def comparison_tables(folders):
    return Comparison([Labelled(folder) for folder in folders]).tables()


def find(table, **where):
    (row,) = [row for row in table.rows if where.items() <= row.items()]
    return row
