"""The tables of `polygrpo eval`."""

from megatron_polygrpo.evaluation.scores import IN_LANGUAGE, Scores
from megatron_polygrpo.evaluation.statistics import Estimate, accuracy, weighted_mean
from megatron_polygrpo.evaluation.tables import Cell, Table

LEGEND = (
    "In %, with 95% intervals over problems. Strict needs the answer where the prompt asks for it; lenient does not."
)
IN_LANGUAGE_NOTE = "In-language: leniently right, and written in the question's language."


def benchmark_tables(scores: Scores) -> list[Table]:
    by_language = [_row(scores, name, code) for name in scores.weights for code in scores.languages(name)]
    means = [_row(scores, name, mean) for name, mean in scores.means()]
    notes = [LEGEND, f"As question: written in the question's language. {IN_LANGUAGE_NOTE}", overlap_note(scores)]
    if english := [name for name in scores.record["questions"] if scores.languages(name) == ["en"]]:
        notes.append(f"In English only, also where it counts towards all: {', '.join(english)}.")
    if failed := scores.responses["grading_failed"].sum():
        notes.append(f"{failed} answers took too long to compare, and count as wrong.")
    if blank := scores.responses["blank"].sum():
        notes.append(f"{blank} responses hold no text, and count as wrong.")
    return [
        Table("languages", "Accuracy by language", by_language),
        Table("means", "Means over languages", means, "\n".join(notes)),
    ]


def overlap_note(scores: Scores) -> str:
    overlap = scores.record["overlap"]
    if overlap is None:
        return "Overlap with the training questions was not checked; data.train names them."
    counts = ", ".join(f"{len(numbers)} of {name}" for name, numbers in overlap.items())
    return f"Problems that are among the training questions: {counts}."


def _row(scores: Scores, benchmark: str, languages: str) -> dict[str, Cell]:
    samples = scores.record["settings"]["eval.samples"]
    strict = scores.strata(benchmark, languages, "strict")
    row: dict[str, Cell] = {"benchmark": benchmark, "language": languages, "problems": sum(len(s) for _, s in strict)}
    titles = {"strict": "strict", "lenient": "lenient"}
    if samples > 1:
        titles = {name: f"{name} mean@{samples}" for name in titles} | {"passed": f"strict pass@{samples}"}
    row |= {title: accuracy(scores.strata(benchmark, languages, name)) for name, title in titles.items()}
    for name in ("format", "too_short", "truncated"):
        row[name.replace("_", " ")] = Estimate(scores.mean(benchmark, languages, name))
    row["as question"] = scores.obeyed(benchmark, languages)
    in_language = scores.strata(benchmark, languages, IN_LANGUAGE)
    row[IN_LANGUAGE] = accuracy(in_language) if in_language else "unmeasured"
    lengths = scores.strata(benchmark, languages, "tokens")
    return row | {"tokens": round(weighted_mean(lengths)) if lengths else "unmeasured"}
