"""Which questions a step asks, and in which languages."""

import functools
import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from megatron_polygrpo.algorithm.bandit import LanguageBandit
from megatron_polygrpo.algorithm.prompts import draw_languages
from megatron_polygrpo.base.errors import require
from megatron_polygrpo.base.records import Group, Problem, Prompt
from megatron_polygrpo.base.seeds import derive_seed
from megatron_polygrpo.config.prompt_checks import languages_asked
from megatron_polygrpo.config.settings import Config
from megatron_polygrpo.data.problems import fingerprint
from megatron_polygrpo.data.prompter import Prompter


class Question(NamedTuple):
    """A problem, with the prompts of its group."""

    problem: Problem
    prompts: list[Prompt]


class PromptSource:
    """Hands out batches of questions. All that a later batch depends on, beside the seed, is in `state_dict`."""

    def __init__(self, config: Config, problems: Sequence[Problem], prompter: Prompter, prompt_limit: int) -> None:
        self.config = config
        self.problems = problems
        self.prompter = prompter
        self.languages = languages_asked(config.method, self.problems)
        self.bandit = LanguageBandit(self.languages, config.method.language_floor) if config.method.adaptive else None
        self.usable = self._usable(prompt_limit)
        count = config.train.questions_per_step
        require(
            len(self.usable) >= count,
            f"data.train has {len(self.usable)} usable problems, fewer than train.questions_per_step={count}."
            + (" See above for those that rollout.max_prompt_tokens leaves out." if len(problems) >= count else ""),
        )
        self.steps_per_epoch = len(self.usable) // count
        self.steps = config.train.steps or config.train.epochs * self.steps_per_epoch
        self.batches = 0  # drawn so far

    def next(self) -> list[Question]:
        self.batches += 1
        return self.questions(self.batches)

    def observe(self, groups: Sequence[Group]) -> None:
        """Is told how the last batch's groups fared, before the next is drawn."""
        if self.bandit:
            self.bandit.observe(groups)

    def state_dict(self) -> dict[str, Any]:
        """A copy, in JSON's types."""
        return {"batches": self.batches} | ({"bandit": self.bandit.state_dict()} if self.bandit else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.batches = state["batches"]
        if self.bandit:
            self.bandit.load_state_dict(state.get("bandit", {}))  # a run with no checkpoint has none

    def questions(self, batch: int) -> list[Question]:
        """Batches count from 1. The problems that do not fill an epoch's last batch sit that epoch out."""
        seed = self.config.run.seed
        shares = self.bandit.shares() if self.bandit else None
        epoch, indices = self._batch(batch)
        questions = []
        for index in indices:
            problem = self.problems[index]
            languages = draw_languages(
                self.config.method, problem, derive_seed("languages", seed, epoch, index), shares
            )
            seeds = [derive_seed("sample", seed, epoch, index, n) for n in range(len(languages))]
            questions.append(Question(problem, self.prompter.prompts(problem.question, languages, seeds)))
        return questions

    def problem_at(self, batch: int, place: int) -> Problem:
        """That of `questions(batch)[place]`."""
        _, indices = self._batch(batch)
        return self.problems[indices[place]]

    def fingerprint(self, prompt_limit: int | None = None) -> str:
        """Of the problems and which of them are used, or would be under another limit."""
        usable = self.usable if prompt_limit is None else self._usable(prompt_limit)
        return hashlib.sha256(fingerprint(self.problems).encode() + usable.tobytes()).hexdigest()

    def _batch(self, batch: int) -> tuple[int, list[int]]:
        """Its epoch, and the indices of its problems."""
        count = self.config.train.questions_per_step
        epoch, place = divmod(batch - 1, self.steps_per_epoch)
        order = _order(len(self.usable), self.config.run.seed, epoch)
        return epoch, self.usable[order[place * count : (place + 1) * count]].tolist()

    def _usable(self, prompt_limit: int) -> np.ndarray:
        return np.array(self.prompter.usable(self.problems, [None, *self.languages], prompt_limit), np.int64)


@functools.lru_cache(maxsize=2)
def _order(count: int, seed: int, epoch: int) -> np.ndarray:
    # NumPy promises never to change RandomState's stream, so a run resumes in the same order after an upgrade.
    return np.random.RandomState(derive_seed("order", seed, epoch) % 2**32).permutation(count)
