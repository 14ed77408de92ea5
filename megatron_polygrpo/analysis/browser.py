"""The responses that a report lets its reader browse: a sample, so that the page opens at once."""

from collections.abc import Iterable, Sequence
from itertools import groupby, islice
from pathlib import Path
from typing import NamedTuple

from megatron_polygrpo.analysis.history import STEPS_READ, read_groups, spread
from megatron_polygrpo.base.errors import require
from megatron_polygrpo.base.files import read_json_lines
from megatron_polygrpo.base.run_folder import RunFolder
from megatron_polygrpo.evaluation.folder import RESPONSES, Row, read_evaluation
from megatron_polygrpo.evaluation.tables import Table

RESPONSES_SHOWN = 1500
_SHOWN = ("question", "question_language", "answer", "language", "written_in", "response", "extracted", "truncated")
_SHOWN_OF_RUN = ("correct", "format", "rewards", "reward", "advantage")
_SHOWN_OF_EVALUATION = ("strict", "lenient", "format")


class Shelf(NamedTuple):
    """One step's groups, or one language's questions."""

    label: str
    groups: list[list[Row]]


def run_shelves(runs: dict[str, RunFolder], whole_steps: Sequence[int] = ()) -> list[Shelf]:
    shelves = []
    count = max(2, STEPS_READ // len(runs))
    for name, run in runs.items():
        files = run.rollout_files()
        for step in whole_steps:
            require(step in files, f"{run.path} has no rollouts of step {step}.")
        steps = sorted({*spread([*files], count), *whole_steps})
        for step in steps:
            budget = None if step in whole_steps else RESPONSES_SHOWN // (len(steps) * len(runs))
            groups = _take(read_groups(files[step]), budget, _SHOWN_OF_RUN)
            shelves.append(Shelf(f"{name} step {step}".strip(), groups))
    return shelves


def evaluation_shelves(folder: Path) -> list[Shelf]:
    """The first problems, so that the shelves hold translations of each other."""
    kept: dict[str, list[list[Row]]] = {}
    total = read_evaluation(folder)["responses"]
    for (condition, benchmark, language, _), group in groupby(read_json_lines(folder / RESPONSES), _question):
        label = f"{benchmark}, {language}" + ("" if condition in ("free", "matrix") else f", pass@k ({condition})")
        shelf = kept.setdefault(label, [])
        shelf.append(list(group))
        shelf.sort(key=lambda rows: rows[0]["problem"])
        if total > RESPONSES_SHOWN:
            del shelf[max(1, RESPONSES_SHOWN // (len(kept) * len(shelf[0]))) :]
    budget = RESPONSES_SHOWN // len(kept) if total > RESPONSES_SHOWN else None
    return [Shelf(label, _take(kept[label], budget, _SHOWN_OF_EVALUATION)) for label in sorted(kept)]


def responses_table(shelves: Sequence[Shelf]) -> Table:
    rows = [
        {"where": shelf.label, "group": number, **{key: value for key, value in row.items() if key != "rewards"}}
        for shelf in shelves
        for number, group in enumerate(shelf.groups)
        for row in group
    ]
    return Table("responses", "The responses in the report", rows)


def _question(row: Row) -> tuple[str, str, str, int]:
    return row["condition"], row["benchmark"], row["question_language"], row["problem"]


def _take(groups: Iterable[list[Row]], budget: int | None, keys: tuple[str, ...]) -> list[list[Row]]:
    """Whole groups, at least one, of about `budget` responses in all."""
    rest = iter(groups)
    first = next(rest, [])
    taken = [first, *islice(rest, None if budget is None else max(0, budget // max(1, len(first)) - 1))]
    return [[{key: row[key] for key in (*_SHOWN, *keys)} for row in group] for group in taken if group]
