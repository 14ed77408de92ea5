"""What `eval` and `think` ask, and where the answers go, whether the model is here or behind an endpoint."""

import logging
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from megatron_polygrpo.base.errors import UserError, require
from megatron_polygrpo.base.languages import language_tag
from megatron_polygrpo.config.checks import check_config
from megatron_polygrpo.config.prompt_checks import check_asks_for_language
from megatron_polygrpo.config.reading import apply_overrides
from megatron_polygrpo.config.settings import Config, ParallelConfig, RewardConfig
from megatron_polygrpo.data.problems import load_problems
from megatron_polygrpo.evaluation.benchmarks import load_benchmarks, overlap
from megatron_polygrpo.evaluation.evaluator import Condition, Evaluator, Request, free_responses
from megatron_polygrpo.evaluation.folder import Row

if TYPE_CHECKING:
    from megatron_polygrpo.data.chat import ChatPrompter
    from megatron_polygrpo.data.prompter import Prompter

log = logging.getLogger(__name__)


class Asking(ABC):
    """A model that is not being trained, with the benchmarks to put to it."""

    prompter: Prompter | ChatPrompter

    def __init__(self, config: Config, context: int) -> None:
        """`context` is the most tokens in a prompt and its response."""
        self.config = config
        self.context = context
        self.items = load_benchmarks(config.eval)

    @abstractmethod
    def run(self, evaluator: Evaluator, kind: str, folder: Path | None, lens: bool = False) -> Path:
        """Asks what is still unanswered, and returns the folder of the responses."""

    def benchmarks(self) -> Evaluator:
        return self._evaluator(free_responses(self.config.eval))

    def thinking(self, names: Sequence[str], pass_at_k: bool) -> Evaluator:
        """Responses are in English and in `names`, or else in the questions' languages."""
        config = self.config
        items = self.items
        require(len({item.benchmark for item in items}) == 1, "think takes one benchmark. Set eval.benchmarks.")
        require(max(item.number for item in items) > 0, "think needs at least 2 problems, to halve them.")
        check_asks_for_language(config.prompt)
        codes = map(language_tag, names or [str(item.problem.language) for item in items])
        languages: list[str | None] = [*sorted({"en", *codes})]
        conditions = [Condition("matrix", [*languages, None] * config.eval.samples, config.eval.temperature)]
        if pass_at_k:  # greedy English would repeat itself, so both sides are sampled as in training
            conditions.append(Condition("languages", languages, config.rollout.temperature))
            conditions.append(Condition("english", ["en"] * len(languages), config.rollout.temperature))
        return self._evaluator(conditions)

    def _evaluator(self, conditions: Sequence[Condition]) -> Evaluator:
        evaluator = Evaluator(self.config, self.items, conditions, self.prompter)
        evaluator.check_fit(self.context)
        return evaluator

    def _begin(self, evaluator: Evaluator, folder: Path, description: Row, identity: Row) -> list[Request]:
        """Returns what is still to ask. The folder is claimed."""
        requests = evaluator.begin(folder, description | {"overlap": self._training_overlap()}, identity)
        count = f"{len(requests):,}"
        log.info("%s questions to ask of %s. The responses are in %s.", count, description["model"], folder)
        return requests

    def _training_overlap(self) -> dict[str, list[int]] | None:
        data = self.config.data
        try:
            return overlap(self.items, load_problems(data)) if data.train else None
        except UserError as error:  # a model often travels without its data
            log.warning("Overlap with the training questions is not checked: %s", error)
            return None


def settings_for_evaluating(defaults: Config, overrides: Sequence[str], url: str | None) -> Config:
    """Nothing is learned here, so nothing shares a GPU, moves weights or earns a reward."""
    config = apply_overrides(defaults, overrides)
    config.rollout.placement = "separate"
    config.rollout.transport = "group"
    config.parallel = ParallelConfig()
    config.method.objective = "grpo"
    config.method.free = max(2, config.method.free)
    config.method.script_constrained = False
    config.reward = RewardConfig(min_thinking=config.reward.min_thinking, detector=config.reward.detector)
    require(not config.rollout.urls, "Give the server's URL as MODEL, and not in rollout.urls.")
    if url:
        require(
            not re.search(r"^[^/]*//[^/]*@|[?#]", url),
            "The URL is saved with the results, so it may hold no password and no query. Put an endpoint's key in "
            "OPENAI_API_KEY, or an SGLang server's in POLYGRPO_SGLANG_KEY.",
        )
        config.rollout.backend = "sglang"
        config.rollout.urls = [url]
    check_config(apply_overrides(config, ["model.path=unused", "data.train=unused"]))
    return config
