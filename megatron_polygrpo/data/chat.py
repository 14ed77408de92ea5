"""Prompts and replies as text, for a model whose tokenizer and chat template are behind an endpoint."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated

import msgspec
import numpy as np

from megatron_polygrpo.algorithm.prompts import conversation, draw_wordings
from megatron_polygrpo.base.errors import require
from megatron_polygrpo.base.records import Completion, Problem, Prompt
from megatron_polygrpo.config.settings import PromptConfig

_NO_TOKENS = np.empty(0, np.int32)
_BROKEN_OFF = ("abort", "error", "insufficient_system_resource")  # the server gave up, and not the model


@dataclass(frozen=True, slots=True)
class ChatPrompt(Prompt):
    """A prompt before any chat template. It has no tokens."""

    turns: list[dict[str, str]] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class Reply(Completion):
    """What an endpoint wrote. It has no tokens."""

    text: str = ""
    length: int | None = None  # in the endpoint's tokens, if it counts them
    refused: bool = False  # by the provider's filter


class ChatPrompter:
    """Asks as `Prompter` does, and leaves the chat template to the endpoint."""

    def __init__(self, config: PromptConfig) -> None:
        require(
            not config.prefix,
            'An endpoint cannot be given the first words of its response. Set "prompt.prefix={}", and ask for a '
            "language in prompt.instruction, as variants/native-instruction does.",
        )
        self.config = config

    def prompts(self, question: str, languages: Sequence[str | None], seeds: Sequence[int]) -> list[Prompt]:
        prompts: list[Prompt] = []
        wordings = draw_wordings(self.config, languages, seeds[0])
        for language, wording, seed in zip(languages, wordings, seeds, strict=True):
            turns = conversation(self.config, question, language, wording)
            # Ended as a template would, so that a question's last word is not taken for an open <think>.
            text = "".join(f"{turn['content']}\n\n" for turn in turns) + "Assistant:"
            prompts.append(ChatPrompt(language, text, _NO_TOKENS, seed, self.config.style, turns=turns))
        return prompts

    def usable(self, problems: Sequence[Problem], languages: Sequence[str | None], limit: int) -> list[int]:
        """All, since only the endpoint can count their tokens. A language with no instruction is refused."""
        self.prompts("", languages, range(len(languages)))
        return list(range(len(problems)))

    def read(self, completion: Completion) -> tuple[str, int | None]:
        assert isinstance(completion, Reply)
        return completion.text, completion.length

    def fingerprint(self) -> str:
        return "the endpoint's own"


class _Part(msgspec.Struct):
    type: str = "text"
    text: str = ""


class _Message(msgspec.Struct):
    content: str | list[_Part] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    refusal: str | None = None


class _Choice(msgspec.Struct):
    message: _Message | None = None
    finish_reason: str | None = None


class _Usage(msgspec.Struct):
    completion_tokens: int | None = None


class _Body(msgspec.Struct):
    choices: Annotated[list[_Choice], msgspec.Meta(min_length=1)]
    usage: _Usage | None = None


def read_reply(content: bytes) -> Reply | None:
    """None where the body is no chat completion, or one that the server broke off."""
    try:
        body = msgspec.json.decode(content, type=_Body)
    except msgspec.DecodeError, UnicodeDecodeError:
        return None
    choice = body.choices[0]
    if choice.finish_reason in _BROKEN_OFF:
        return None
    return Reply(
        _NO_TOKENS,
        _NO_TOKENS,
        truncated=choice.finish_reason == "length",
        text=_as_written(choice.message or _Message()),
        length=(body.usage.completion_tokens or None) if body.usage else None,
        refused=choice.finish_reason == "content_filter",
    )


def _as_written(message: _Message) -> str:
    """A server may take the thinking out of a response, or leave out the <think> that its template wrote."""
    content = message.content or message.refusal or ""
    if isinstance(content, list):
        content = "".join(part.text for part in content if part.type == "text")
    if thinking := (message.reasoning_content or message.reasoning or "").strip():
        return f"<think>\n{thinking}\n</think>\n\n{content.lstrip()}" if content.strip() else f"<think>\n{thinking}"
    return f"<think>\n{content}" if "</think>" in content and "<think>" not in content else content
