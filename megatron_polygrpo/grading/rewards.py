"""Turns a sampled completion into a graded response with its rewards."""

import logging
from collections.abc import Iterable

from megatron_polygrpo.base.errors import UserError, require
from megatron_polygrpo.base.records import Completion, Problem, Prompt, Response
from megatron_polygrpo.config.settings import RewardConfig
from megatron_polygrpo.grading.custom import CustomReward, call_reward, load_reward
from megatron_polygrpo.grading.custom_fingerprint import custom_fingerprint
from megatron_polygrpo.grading.grader import grade, grade_rewards
from megatron_polygrpo.grading.language_id import LanguageDetector

log = logging.getLogger(__name__)


class RewardFunction:
    """Safe to call from several threads, as long as the custom rewards are."""

    def __init__(self, config: RewardConfig, max_new_tokens: int | None = None) -> None:
        self._max_new_tokens = max_new_tokens
        self._config = config
        self.detector = _open_detector(config.detector)
        self._custom: dict[str, CustomReward] = {}
        for entry in config.custom:
            name, function = load_reward(entry)
            if name in (*self._custom, "accuracy", "format", "language", *["overlong"] * bool(config.overlong)):
                raise UserError(f"reward.custom: there is already a reward called {name}. Rename {entry}.")
            self._custom[name] = function

    def __call__(self, problem: Problem, prompt: Prompt, completion: Completion, text: str) -> Response:
        response = self.graded(problem, prompt, completion, text)
        if self._config.language:
            if prompt.language and response.as_asked is None:
                self.check_languages([prompt.language])
            # A free response cannot disobey. Giving it 0 would rank it below its group for no fault.
            response.rewards["language"] = self._config.language * bool(response.as_asked or not prompt.language)
        if self._config.overlong and (limit := self._max_new_tokens):
            room_left = (limit - len(completion.tokens)) / (limit * self._config.overlong_share)
            response.rewards["overlong"] = self._config.overlong * min(0.0, room_left - 1)
        for name, function in self._custom.items():
            response.rewards[name] = call_reward(name, function, problem, response, self._config.timeout_seconds)
        return response

    def graded(self, problem: Problem, prompt: Prompt, completion: Completion, text: str) -> Response:
        """With its grade and its languages, which is all that an evaluation needs. `text` is what was sampled."""
        text = prompt.prefix + text
        result = grade(
            text,
            problem.answer,
            asked=prompt.language,
            question_language=problem.language,
            prompt=prompt.text,
            min_thinking=self._config.min_thinking,
            style=prompt.style,
        )
        response = Response(prompt, completion, text, result, grade_rewards(result, self._config))
        return self.detector.labelled(problem, response)

    def fingerprint(self) -> str:
        """Of the custom rewards' code."""
        return custom_fingerprint(dict(zip(self._config.custom, self._custom.values(), strict=True)))

    def check_languages(self, asked: Iterable[str]) -> None:
        """A language that the detector does not know could never earn the language reward."""
        if unknown := ", ".join(language for language in asked if not self.detector.knows(language)):
            fact = f"The language detector ({self.detector.name or 'CLD2'}) does not know {unknown}"
            require(not self._config.language, f"{fact}, as reward.language needs. Set another reward.detector.")
            log.warning("%s, so obedience there is unmeasured.", fact)


def _open_detector(name: str | None) -> LanguageDetector:
    try:
        return LanguageDetector(name)
    except UserError as error:
        raise UserError(
            f"{error}\nTo label languages with CLD2, which needs no file, set reward.detector=null."
        ) from None
