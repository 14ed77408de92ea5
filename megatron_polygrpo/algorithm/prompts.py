"""The prompts of a polyglot group."""

import random
import re
from collections.abc import Mapping, Sequence

from megatron_polygrpo.base.errors import UserError
from megatron_polygrpo.base.languages import OWN_LANGUAGE, language_name, language_tag
from megatron_polygrpo.base.records import Problem
from megatron_polygrpo.config.settings import MethodConfig, PromptConfig


def draw_languages(
    method: MethodConfig, problem: Problem, seed: int, shares: Mapping[str, float] | None = None
) -> list[str | None]:
    """The language asked of each response, None for a free one. `shares` weigh the draw, which is else uniform."""
    rng = random.Random(seed)
    pool = [problem.language if name == OWN_LANGUAGE else language_tag(name) for name in method.languages]
    if shares:  # a race of exponential clocks is a weighted draw without replacement
        drawn = sorted(pool, key=lambda language: rng.expovariate(shares[str(language)]))[: method.constrained]
    else:
        drawn = _deal(pool, method.constrained, rng)
    return [None] * method.free + drawn


def draw_wordings(prompt: PromptConfig, languages: Sequence[str | None], seed: int) -> list[int]:
    """Which paraphrase of the instruction each response gets."""
    dealt = iter(_deal(range(prompt.wordings), len(languages), random.Random(seed)))
    return [next(dealt) if language else 0 for language in languages]


def conversation(prompt: PromptConfig, question: str, language: str | None, wording: int = 0) -> list[dict[str, str]]:
    turns = [] if prompt.system is None else [{"role": "system", "content": prompt.system}]
    for example in prompt.examples:
        turns += [_ask(prompt, example["question"], ""), {"role": "assistant", "content": example["response"]}]
    return [*turns, _ask(prompt, question, _instruction(prompt, language, wording) if language else "")]


def first_words(prompt: PromptConfig, language: str | None) -> str:
    """What a response is given to begin its thinking with."""
    return _in_language(prompt.prefix, language, "prompt.prefix") if prompt.prefix and language else ""


def _deal[T](pool: Sequence[T], count: int, rng: random.Random) -> list[T]:
    """None repeats while others are left."""
    dealt: list[T] = []
    while len(dealt) < count:
        dealt += rng.sample(pool, len(pool))
    return dealt[:count]


def _instruction(prompt: PromptConfig, language: str, wording: int) -> str:
    text = prompt.instruction
    if isinstance(text, list):
        text = text[wording]
    elif isinstance(text, dict):
        text = _in_language(text, language, "prompt.instruction")
    return text.replace("{language}", language_name(language))


def _in_language(texts: Mapping[str, str], language: str, key: str) -> str:
    """A variety never borrows its language's text, which would ask for another variety."""
    by_tag = {name if name == "default" else language_tag(name): text for name, text in texts.items()}
    if (text := by_tag.get(language, by_tag.get("default"))) is None:
        raise UserError(
            f"{key} has no text for {language}. Add one in that language, or a `default` for all the others."
        )
    return text


def _ask(prompt: PromptConfig, question: str, instruction: str) -> dict[str, str]:
    slots = {"{question}": question, "{instruction}": instruction}
    # One pass, and not str.format: templates and questions both hold LaTeX braces.
    return {"role": "user", "content": re.sub(r"\{(question|instruction)\}", lambda m: slots[m[0]], prompt.user_turn)}
