"""Further readings of an evaluation's saved responses: voting, and accuracy against the token limit."""

from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from statistics import fmean
from typing import NamedTuple

import numpy as np
import pandas as pd

from megatron_polygrpo.base.files import read_json_lines
from megatron_polygrpo.evaluation.folder import RESPONSES, Row
from megatron_polygrpo.evaluation.scores import Scores
from megatron_polygrpo.evaluation.statistics import Estimate, accuracy
from megatron_polygrpo.evaluation.strictness import last_value
from megatron_polygrpo.evaluation.tables import Cell, Table
from megatron_polygrpo.grading.agreement import are_same
from megatron_polygrpo.grading.extraction import split_thinking
from megatron_polygrpo.grading.symbolic import WORKERS

LIMITS = 6  # each is half the next


class Vote(NamedTuple):
    """One response's say."""

    answer: str | None
    language: str | None
    right: bool


def measure_tables(scores: Scores) -> list[Table]:
    """There is no vote where a problem has only one response, and no limit where an endpoint counted no tokens."""
    voting = Table(
        "voting",
        "Majority voting",
        list(_voting_rows(scores)),
        "Lenient accuracy in %, of one response and of the commonest answer. Tied answers share the credit.",
    )
    limits = Table(
        "token-limits",
        "Accuracy against the token limit",
        list(_limit_rows(scores)),
        "The % that are right, leniently, and no longer than the limit. The gap is the best language less the worst.",
    )
    return [table for table in (voting, limits) if table.rows]


def majority_credit(votes: Sequence[Vote]) -> float:
    """The chance that the commonest answer is right, when a tie is broken at random. The gold plays no part in it."""
    camps: list[list[Vote]] = []
    # The commonest spelling leads its camp, whatever the order in which the responses were saved.
    for vote, count in Counter(sorted((vote for vote in votes if vote.answer), key=repr)).most_common():
        for camp in camps:
            if are_same(vote.answer, camp[0].answer, vote.language, camp[0].language):
                camp += [vote] * count
                break
        else:
            camps.append([vote] * count)
    most = max(map(len, camps), default=0)
    return fmean(vote.right for camp in camps if len(camp) == most for vote in camp) if camps else 0.0


def _voting_rows(scores: Scores) -> Iterator[dict[str, Cell]]:
    samples = scores.record["settings"]["eval.samples"]
    ballots: dict[str, dict[int, dict[str, list[Vote]]]] = {}  # by benchmark, problem and language
    for row in read_json_lines(scores.folder / RESPONSES):
        by_language = ballots.setdefault(row["benchmark"], {}).setdefault(row["problem"], {})
        by_language.setdefault(row["question_language"], []).append(_vote(row, scores.prompt.style))

    for benchmark in scores.record["questions"]:
        languages = scores.languages(benchmark)
        electorates = {code: [code] for code in languages if samples > 1}
        electorates |= {"across": languages} if len(languages) > 1 else {}
        for name, codes in electorates.items():
            polls = [[vote for code in codes for vote in votes[code]] for votes in ballots[benchmark].values()]
            with ThreadPoolExecutor(WORKERS) as graders:
                credits = np.array(list(graders.map(majority_credit, polls)))
            yield {
                "benchmark": benchmark,
                "language": name,
                "votes": len(polls[0]),
                "one response": Estimate(fmean(vote.right for poll in polls for vote in poll)),
                "majority": accuracy([(1.0, credits)]),
            }


def _vote(row: Row, style: str) -> Vote:
    answer = row["extracted"]
    if answer is None and not row["truncated"]:
        text = split_thinking(row["response"], "")[1] if style == "r1" else row["response"]
        answer = last_value(text, row["answer"])
    return Vote(answer, row["question_language"], row["lenient"])


def _limit_rows(scores: Scores) -> Iterator[dict[str, Cell]]:
    responses = scores.responses
    if responses["tokens"].isna().any():
        return
    longest = scores.record["settings"].get("eval.max_new_tokens") or int(responses["tokens"].max())
    limits = sorted({longest >> halvings for halvings in range(LIMITS)} - {0})
    for benchmark in scores.record["questions"]:
        its = responses[responses["benchmark"] == benchmark]
        right = pd.DataFrame({f"{limit:,}": its["lenient"] & (its["tokens"] <= limit) for limit in limits})
        shares = right.groupby(its["question_language"]).mean()
        rows = dict(shares.iterrows())
        if len(shares) > 1:
            rows |= {"all": shares.mean(), "gap": shares.max() - shares.min()}
        for language, row in rows.items():
            yield {"benchmark": benchmark, "language": language} | {limit: Estimate(row[limit]) for limit in shares}
