"""What flows through a step: problem, prompt, completion, graded response, group."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from megatron_polygrpo.base.token_masks import Constraint

_NO_COLUMNS: Mapping[str, Any] = {}  # shared, since there may be millions of problems
SHAPING_REWARDS = ("format", "language", "overlong")  # they judge how a response is written, and not what it achieves


def are_equal(rewards: Sequence[float]) -> bool:
    """Sums such as 0.1 + 0.2 and 0.3 differ by rounding alone."""
    return math.isclose(min(rewards), max(rewards), rel_tol=1e-12, abs_tol=1e-12)


@dataclass(frozen=True, slots=True)
class Problem:
    """A question and its gold answer."""

    question: str
    answer: str  # empty where it is unlabelled
    language: str | None = None
    place: str = ""  # the file and row, for messages
    columns: Mapping[str, Any] = field(default_factory=lambda: _NO_COLUMNS, compare=False)  # for custom rewards
    id: str | None = field(default=None, compare=False)  # from the id column, which its translations may share
    worked: str = field(default="", compare=False)  # the response that supervised training learns


@dataclass(frozen=True, slots=True)
class Prompt:
    """One way of asking a question, through the chat template."""

    language: str | None  # the language asked for; None in a free response
    text: str
    tokens: np.ndarray
    seed: int
    style: str = "paper"  # the format asked for
    prefix: str = ""  # the response's forced first words: the end of `tokens`, and no part of `text`
    constraint: Constraint | None = None  # on the response's tokens


@dataclass(frozen=True, slots=True)
class Completion:
    """What a sampler wrote."""

    tokens: np.ndarray  # as sampled, the stop token included
    logprobs: np.ndarray
    truncated: bool
    stale: int = 0  # how many of its first tokens older weights wrote


@dataclass(frozen=True, slots=True)
class Grade:
    """The grader's verdict on a response."""

    extracted: str | None
    correct: bool
    format: bool
    too_short: bool = False  # the thinking section is there, but under the minimum
    failed: bool = False  # a symbolic comparison ran out of time or memory
    marked: bool = False  # the answer stands where prompt.style asks for it


@dataclass(frozen=True, slots=True)
class Response:
    """A completion with its text, verdict and rewards."""

    prompt: Prompt
    completion: Completion
    text: str  # with the prompt's prefix
    grade: Grade
    rewards: dict[str, float]  # each already weighted
    written_in: str | None = None  # the language of the prose that the model wrote
    language_shares: dict[str, float] = field(default_factory=dict)  # each language's share of that prose
    as_asked: bool | None = None  # None for a free response, one with no words, or a language unknown to the detector
    as_question: bool | None = None  # likewise, of the question's language

    @property
    def reward(self) -> float:
        return sum(self.rewards.values())

    @property
    def outcome(self) -> float:
        """What it earned for accuracy, and from custom and group rewards."""
        return sum(value for name, value in self.rewards.items() if name not in SHAPING_REWARDS)


@dataclass(frozen=True, slots=True)
class Group:
    """The responses to one question."""

    index: int  # the question's place in its step
    problem: Problem
    responses: list[Response]
    advantages: list[float]

    @property
    def tied(self) -> bool:
        """Whether every response earned the same."""
        return are_equal([response.reward for response in self.responses])

    @property
    def is_mixed(self) -> bool:
        """Whether some responses solved the problem better than others, which is what refills look for."""
        return not are_equal([response.outcome for response in self.responses])

    @property
    def has_gradient(self) -> bool:
        """From the policy term. Without one, only the KL term is left."""
        return any(self.advantages)


@dataclass(frozen=True, slots=True)
class Sample:
    """A response as the learner sees it."""

    prompt: np.ndarray
    response: np.ndarray
    logprobs: np.ndarray  # the sampler's
    advantage: float = 0.0
    weight: float = 1.0  # of its loss; 0 where it is masked, or in a tied group that was thinned out
    group: int = 0
    kl_scale: float = 1.0  # of its KL term, beside `weight`; at 0 the reference need not score it
    masked: bool = False  # its tokens do not count in a mean over tokens either
    stale: int = 0  # how many of its first tokens older weights wrote
    mask_states: np.ndarray | None = None  # for each token of a constrained response; see TokenMasks

    def __len__(self) -> int:
        """The tokens that the model reads: the last one is only predicted."""
        return len(self.prompt) + len(self.response) - 1


@dataclass(frozen=True, slots=True)
class Chunk:
    """The samples that have arrived since the chunk before, in one step."""

    samples: list[Sample]
    last: bool
    on_policy: bool = True  # the learner still has the weights that wrote them
