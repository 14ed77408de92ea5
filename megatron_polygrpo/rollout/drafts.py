"""Groups that are still being written, and how many tokens a step gives each of their responses."""

import math
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from megatron_polygrpo.base.records import Completion, Prompt
from megatron_polygrpo.base.seeds import derive_seed
from megatron_polygrpo.base.stop_strings import StopStrings
from megatron_polygrpo.data.prompt_source import PromptSource, Question
from megatron_polygrpo.rollout.completions import NOTHING_YET, join

REMEMBERED_STEPS = 4  # lengths drift as a run learns
LEAST_REMEMBERED = 64  # groups


@dataclass(frozen=True)
class Draft:
    """A question, and what has been written of each of its responses. One that may go on counts as truncated."""

    question: Question
    batch: int  # with `place`, where the prompt source has the question
    place: int
    written: tuple[Completion, ...]

    @classmethod
    def begin(cls, question: Question, batch: int, place: int) -> Draft:
        return cls(question, batch, place, (NOTHING_YET,) * len(question.prompts))

    @property
    def length(self) -> int:
        """Of the longest response. Those that may go on all have it."""
        return max(len(completion.tokens) for completion in self.written)

    def is_whole(self, max_new_tokens: int) -> bool:
        return self.length >= max_new_tokens or not any(completion.truncated for completion in self.written)

    def continuations(self) -> list[Prompt]:
        """For each response that may go on, the prompt from which it does."""
        if not self.length:
            return self.question.prompts
        return [
            replace(
                prompt, tokens=np.concatenate([prompt.tokens, done.tokens]), seed=derive_seed(prompt.seed, self.length)
            )
            for prompt, done in zip(self.question.prompts, self.written, strict=True)
            if done.truncated
        ]

    def extended(self, pieces: Sequence[Completion], stop_strings: StopStrings) -> Draft:
        """`pieces` answer `continuations`."""
        new = iter(pieces)
        written = (join(done, next(new), stop_strings) if done.truncated else done for done in self.written)
        return replace(self, written=tuple(written))

    def aged(self) -> Draft:
        """Once the weights that wrote it have changed."""
        return replace(self, written=tuple(replace(done, stale=len(done.tokens)) for done in self.written))

    def state_dict(self) -> dict[str, Any]:
        responses = [
            {
                "language": prompt.language,
                "seed": prompt.seed,
                "tokens": done.tokens.tolist(),
                "logprobs": done.logprobs.tolist(),
                "truncated": done.truncated,
            }
            for prompt, done in zip(self.question.prompts, self.written, strict=True)
        ]
        return {"batch": self.batch, "place": self.place, "responses": responses}

    @classmethod
    def from_state_dict(cls, state: dict[str, Any], source: PromptSource) -> Draft:
        """The languages are stored, since a bandit would now draw others."""
        problem = source.problem_at(state["batch"], state["place"])
        responses = state["responses"]
        languages, seeds = ([response[key] for response in responses] for key in ("language", "seed"))
        question = Question(problem, source.prompter.prompts(problem.question, languages, seeds))
        written = (
            Completion(np.array(each["tokens"], np.int32), np.array(each["logprobs"], np.float32), each["truncated"])
            for each in responses
        )
        return cls(question, state["batch"], state["place"], tuple(written)).aged()


class TokenBudget:
    """The tokens within which all but a share of the recent groups were whole."""

    def __init__(self, share: float, groups_per_step: int, lengths: Iterable[int] = ()) -> None:
        self.share = share
        self.lengths = deque(lengths, max(LEAST_REMEMBERED, REMEMBERED_STEPS * groups_per_step))

    def observe(self, lengths: Iterable[int]) -> None:
        """Of each whole group's longest response."""
        self.lengths.extend(lengths)

    def tokens(self) -> float:
        if not (self.share and self.lengths):
            return math.inf
        return int(np.quantile(self.lengths, 1 - self.share, method="inverted_cdf"))
