"""Turns a sampled completion into a graded response with its rewards."""

import logging
from collections.abc import Iterable, Sequence

from megatron_polygrpo.base.errors import UserError, require
from megatron_polygrpo.base.records import Completion, Problem, Prompt, Response
from megatron_polygrpo.config.settings import RewardConfig
from megatron_polygrpo.grading.custom import Hook, on
from megatron_polygrpo.grading.grader import grade, grade_rewards
from megatron_polygrpo.grading.language_id import LanguageDetector

log = logging.getLogger(__name__)


class RewardFunction:
    """Safe to call from several threads, as long as the custom rewards are."""

    def __init__(self, config: RewardConfig, max_new_tokens: int | None = None) -> None:
        self._max_new_tokens = max_new_tokens
        self._config = config
        self.detector = _open_detector(config.detector)
        self._names = {"accuracy", "format", "language", *["overlong"] * bool(config.overlong)}
        self.custom = [self._load("reward.custom", entry) for entry in config.custom]
        self.of_groups = [self._load("reward.group", entry) for entry in config.group]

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
        for hook in self.custom:
            response.rewards[hook.name] = hook.number(hook(on(problem), problem, response), on(problem))
        return response

    def add_group_rewards(self, problem: Problem, responses: Sequence[Response]) -> None:
        """`responses` are all of one question's, and have their own rewards."""
        for hook in self.of_groups:
            values = hook.for_each_response(hook(on(problem), problem, list(responses)), len(responses), on(problem))
            for response, value in zip(responses, values, strict=True):
                response.rewards[hook.name] = value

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

    def check_languages(self, asked: Iterable[str]) -> None:
        """A language that the detector does not know could never earn the language reward."""
        if unknown := ", ".join(language for language in asked if not self.detector.knows(language)):
            fact = f"The language detector ({self.detector.name or 'CLD2'}) does not know {unknown}"
            require(not self._config.language, f"{fact}, as reward.language needs. Set another reward.detector.")
            log.warning("%s, so obedience there is unmeasured.", fact)

    def _load(self, setting: str, entry: str) -> Hook:
        hook = Hook(setting, entry, self._config.timeout_seconds)
        require(
            hook.name not in self._names, f"{setting}: there is already a reward called {hook.name}. Rename {entry}."
        )
        self._names.add(hook.name)
        return hook


def _open_detector(name: str | None) -> LanguageDetector:
    try:
        return LanguageDetector(name)
    except UserError as error:
        raise UserError(
            f"{error}\nTo label languages with CLD2, which needs no file, set reward.detector=null."
        ) from None
