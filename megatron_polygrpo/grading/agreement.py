"""Whether responses give one answer, where there is no gold to go by."""

from megatron_polygrpo.grading.comparison import MAX_ANSWER_CHARACTERS, is_gold
from megatron_polygrpo.grading.notation import tidy
from megatron_polygrpo.grading.quantities import Quantity, read_gold, read_quantities


def are_same(a: str | None, b: str | None, a_language: str | None, b_language: str | None) -> bool:
    """Each is read in its own language. No answer agrees with nothing."""
    if not (a and b):
        return False
    if a == b:
        return True
    first = _number(a, a_language)
    second = _number(b, b_language)
    if first and second:  # taken as a gold answer, either would be read as English
        return first.equals(second)
    languages = tuple(language for language in (a_language, b_language) if language)
    return bool(is_gold(a, b, languages) or is_gold(b, a, languages))


def _number(answer: str, language: str | None) -> Quantity | None:
    """Its one value, where it is a number among words."""
    if len(answer) > MAX_ANSWER_CHARACTERS:
        return None
    answer = tidy(answer)
    found = read_quantities(answer, (language,) if language else ())
    if not found or len(found) > 1:
        return None
    # Short words may be variables, as in 2ab.
    return found[0] if read_gold(answer) or not answer.isascii() or " " in answer else None
