"""The tables of the Polyglot Thinking Experiment."""

import numpy as np
import pandas as pd

from megatron_polygrpo.base.languages import FEWEST_JUDGED
from megatron_polygrpo.evaluation.benchmark_tables import LEGEND, overlap_note
from megatron_polygrpo.evaluation.scores import MEASURES, Scores, measured
from megatron_polygrpo.evaluation.statistics import Estimate, accuracy, difference, pass_at
from megatron_polygrpo.evaluation.tables import Cell, Table, mark_best
from megatron_polygrpo.grading.language_id import disobedience

MATRICES = {
    "strict": "Strict accuracy",
    "lenient": "Lenient accuracy",
    "obeyed": "Written in the language asked for",
    "truncated": "Truncated",
    "too_short": "Thinking too short",
}


def thinking_tables(scores: Scores) -> list[Table]:
    responses = scores.responses
    matrix = responses[responses["condition"] == "matrix"]
    best = [{"accuracy": measure} | row for measure in MEASURES for row in _best_rows(matrix, measure)]
    for row in best:
        mark_best((row, column) for column in ("best", "English", "free"))
    tables = [_matrix(matrix, measure) for measure in MATRICES]
    note = (
        f"{LEGEND}\nThe best language is chosen on the even problems, and the figures beside it are from the odd ones."
        f"\nHindsight chooses and scores on all of them, which flatters it.\n{overlap_note(scores)}"
    )
    tables.append(Table("best", "The best language, English and free", best, note))
    if (responses["condition"] == "english").any():
        rows = [{"accuracy": measure} | row for measure in MEASURES for row in _pass_rows(responses, measure)]
        note = "Both sides are sampled at rollout.temperature. The k languages are drawn at random."
        tables.append(Table("pass-at-k", "pass@k: k languages against k English samples", rows, note))
    return tables


def _matrix(responses: pd.DataFrame, measure: str) -> Table:
    grid = responses.pivot_table(measure, "question_language", "language", dropna=False)
    if measure == "obeyed":  # only responses with words can be judged, and they may be a handful
        cells = responses.groupby(["question_language", "language"])[measure]
        grid = grid.where((cells.count() >= np.minimum(cells.size(), FEWEST_JUDGED)).unstack())
    grid = grid[[*grid.columns.drop("free"), "free"]]
    grid.loc["all"] = grid.mean()
    rows = [{"question": code, **row.map(measured)} for code, row in grid.iterrows()]
    for row in rows if measure in MEASURES else ():
        mark_best((row, language) for language in grid)
    note = "Under free: written in the question's language." if measure == "obeyed" else ""
    judged = responses[responses["language"] != "free"]["obeyed"].dropna()
    if measure == "obeyed" and len(judged) >= FEWEST_JUDGED and judged.mean() < 0.5:
        note += f"\nWarning: {disobedience(judged.mean())}"
    return Table(f"matrix-{measure}", f"{MATRICES[measure]} (%), by question and response language", rows, note)


def _best_rows(responses: pd.DataFrame, measure: str) -> list[dict[str, Cell]]:
    held_out = {}
    chosen = {"all": ""}
    hindsight = {}
    for code, theirs in responses.groupby("question_language"):
        grid = theirs.pivot_table(measure, "problem", "language")
        constrained = grid.drop(columns="free")
        scored = grid.iloc[1::2]
        choosing = constrained.iloc[::2].mean()
        winners = choosing.index[np.isclose(choosing, choosing.max())]  # a tie is shared, so no order decides it
        held_out[code] = np.array([scored[winners].mean(axis=1), scored["en"], scored["free"]])
        chosen[code] = " ".join(winners)
        hindsight[code] = float(constrained.mean().max())
    held_out["all"] = np.mean([*held_out.values()], 0)
    hindsight["all"] = float(np.mean([*hindsight.values()]))
    return [
        {
            "question": code,
            "chosen": chosen[code],
            "best": accuracy([(1, best)]),
            "English": accuracy([(1, english)]),
            "free": accuracy([(1, free)]),
            "best - English": difference([(1, best - english)])[0],
            "best - free": difference([(1, best - free)])[0],
            "hindsight": Estimate(hindsight[code]),
        }
        for code, (best, english, free) in held_out.items()
    ]


def _pass_rows(responses: pd.DataFrame, measure: str) -> list[dict[str, Cell]]:
    tried = responses["language"].nunique() - 1  # all but free
    right = responses.groupby(["condition", "problem", "question_language"])[measure].sum()
    rows: list[dict[str, Cell]] = []
    for k in range(1, tried + 1):
        languages, english = (
            pass_at(k, right[condition].unstack().to_numpy(), tried).mean(1) for condition in ("languages", "english")
        )
        row: dict[str, Cell] = {"k": k, "languages": accuracy([(1, languages)]), "English": accuracy([(1, english)])}
        mark_best([(row, "languages"), (row, "English")])
        rows.append(row | {"languages - English": difference([(1, languages - english)])[0]})
    return rows
