"""What the prompt's texts must satisfy. A slot that nothing fills would reach the model as it stands."""

import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from megatron_polygrpo.base.errors import UserError, require
from megatron_polygrpo.base.languages import OWN_LANGUAGE, language_tag
from megatron_polygrpo.config.settings import MethodConfig, PromptConfig

if TYPE_CHECKING:
    from megatron_polygrpo.base.records import Problem

_SLOT = re.compile(r"(?<!\\boxed)(?<!\\text)\{\s*(?:question|instruction|language)\s*\}", re.IGNORECASE)


def check_prompt(prompt: PromptConfig) -> None:
    require("{question}" in prompt.user_turn, "prompt.template has no {question} slot.")
    for example in prompt.examples:
        require(set(example) == {"question", "response"}, "Each of prompt.examples needs a question and a response.")
    instructions = list(_instructions(prompt).values())
    require(
        bool(instructions) and all(isinstance(text, str) for text in instructions),
        "prompt.instruction must be a text, a list of texts, or a mapping from languages to texts.",
    )
    for key, texts in (("instruction", prompt.instruction), ("prefix", prompt.prefix)):
        if isinstance(texts, dict):
            check_languages(f"prompt.{key}", [name for name in texts if name != "default"])
    for key, texts, filled in (
        ("template", [prompt.user_turn], ("{question}", "{instruction}")),
        ("instruction", instructions, ("{language}",)),
        ("system", [prompt.system or ""], ()),
        ("prefix", prompt.prefix.values(), ()),
        ("examples", [text for example in prompt.examples for text in example.values()], ()),
    ):
        for slot in _SLOT.findall("\n".join(texts)):
            require(
                slot in filled,
                f"prompt.{key} has {slot}, which nothing fills there. {{question}} and {{instruction}} go in "
                "prompt.template, and {language} goes in prompt.instruction.",
            )


def check_asks_for_language(prompt: PromptConfig) -> None:
    require("{instruction}" in prompt.user_turn, "prompt.template has no {instruction} slot to ask for a language in.")
    for name, text in _instructions(prompt).items():
        is_for_one_language = isinstance(prompt.instruction, dict) and name != "default"
        require(is_for_one_language or "{language}" in text, "prompt.instruction has no {language} slot.")


def check_languages(key: str, names: Iterable[str]) -> None:
    try:
        tags = [language_tag(str(name)) for name in names]
    except UserError as error:
        raise UserError(f"{key}: {error}") from None
    require(len(set(tags)) == len(tags), f"{key} names a language twice.")


def _instructions(prompt: PromptConfig) -> dict:
    texts = prompt.instruction
    return texts if isinstance(texts, dict) else dict(enumerate(texts if isinstance(texts, list) else [texts]))


def languages_asked(method: MethodConfig, problems: Sequence[Problem]) -> list[str]:
    """Every language that a response may be told. Refuses a problem with none, if its own is asked for."""
    names = method.languages if method.constrained else []
    codes = {language_tag(name) for name in names if name != OWN_LANGUAGE}
    for problem in problems if OWN_LANGUAGE in names else ():
        require(
            problem.language is not None,
            f"method.languages asks for the question's language, and {problem.place} has none. "
            "Add a language column to the data.",
        )
        codes.add(str(problem.language))
    return sorted(codes)
