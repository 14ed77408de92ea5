"""Worked responses, for supervised training, as tokens."""

import hashlib
import logging
from collections.abc import Sequence

import numpy as np

from megatron_polygrpo.base.errors import require
from megatron_polygrpo.base.records import Completion, Problem, Prompt
from megatron_polygrpo.base.styles import STYLES, opens_thinking
from megatron_polygrpo.data.prompter import Prompter

log = logging.getLogger(__name__)

_MARK = "\0response\0"


class WorkedResponses:
    """Gives each worked response as the completion that a sampler would have, had the model written it."""

    def __init__(self, prompter: Prompter, problems: Sequence[Problem], max_new_tokens: int) -> None:
        self.prompter = prompter
        self.problems = problems
        self.max_new_tokens = max_new_tokens
        self.stop_id = self._end_of_turn()
        self.controls = [token for token in prompter.specials.values() if token not in ("<think>", "</think>")]
        self._check()

    def completion(self, problem: Problem, prompt: Prompt) -> Completion:
        """It has no sampler's log-probs. One that is cut has no stop token, lest the model learn to stop there."""
        text = self._text(problem)
        if opens_thinking(prompt.text):
            text = text.removeprefix(STYLES["r1"].tag).lstrip()
        tokens = self._tokens(text)
        kept = np.array(tokens[: self.max_new_tokens], np.int32)
        return Completion(kept, np.full(len(kept), np.nan, np.float32), truncated=len(kept) < len(tokens))

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for problem in self.problems:
            digest.update(f"{len(problem.worked)}:{problem.worked}".encode())
        return digest.hexdigest()

    def _text(self, problem: Problem) -> str:
        return problem.worked.removesuffix(self.prompter.specials.get(self.stop_id, ""))

    def _tokens(self, text: str) -> list[int]:
        after_speaker = "" if self.prompter.is_chat else " "
        return [*self.prompter.tokenizer.encode(after_speaker + text, add_special_tokens=False), self.stop_id]

    def _end_of_turn(self) -> int:
        """The stop token that the chat template puts after a response, which is not always the tokenizer's own."""
        prompter = self.prompter
        following: list[int] = []
        if prompter.is_chat:
            turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _MARK}]
            text = prompter.tokenizer.apply_chat_template(turns, chat_template=prompter.template, tokenize=False)
            following = prompter.tokenizer.encode(text.partition(_MARK)[2], add_special_tokens=False)
        candidates = (*following, prompter.tokenizer.eos_token_id, *prompter.stop_ids)
        return next(token for token in candidates if token in prompter.stop_ids)

    def _check(self) -> None:
        cut = []
        for problem in self.problems:
            text = self._text(problem)
            control = next((token for token in self.controls if token in text), None)
            require(not control, f"{problem.place}: the response holds the model's control token {control}. Remove it.")
            # A token is at least a byte, so most responses need no tokenizing.
            if len(text.encode()) + 3 > self.max_new_tokens and len(self._tokens(text)) > self.max_new_tokens:
                cut.append(problem.place)
        if cut:
            places = ", ".join(cut[:5]) + (", ..." if cut[5:] else "")
            log.warning("%d responses are cut at rollout.max_new_tokens=%d: %s", len(cut), self.max_new_tokens, places)
