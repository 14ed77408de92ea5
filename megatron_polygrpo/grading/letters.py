"""The multiple-choice letters that an answer names."""

import regex

from megatron_polygrpo.grading.formulas import FUNCTION

# The A of "B. A dog" is an article.
_CHOICE = regex.compile(r"(?<![\p{Latin}\d])(?!(?<=[A-H][.):] )A \p{Ll})[A-H](?![\p{Latin}\d'])")
_CYRILLIC_TWINS = str.maketrans("АВСЕ", "ABCE")
_ARROW = regex.compile(r"[-=]+>|\\(?:[Ll]ong)?[Rr]ightarrow|\\(?:to|implies|therefore|checkmark)\b")
_SIGN = r"[+*/^_×·÷±<>≤≥≠|]"
# What makes a letter part of a formula. After a word or a full stop, a dash is punctuation: "Answer - B", "B. -5".
_FORMULA_BEFORE = regex.compile(
    rf"(?:(?:{_SIGN}|[√∛∜¬°∠]|\\[a-zA-Z]+(?:\[\d\])?|\b{FUNCTION}|(?:^|[\d=)}}] ?|\b[a-z] ?)-|\}}(?=\{{)) ?[({{\[ ]*"
    r"|(?<![\p{Latin}\p{Cyrillic}])-\(?|\d |(?:\d|\b[a-z])\()$"
)
_FORMULA_AFTER = regex.compile(
    rf" ?(?:{_SIGN}|[√π%\\]|, ?\d+\)|[a-z]$|- ?(?:[\d\\(]|[a-z]\b))"
    rf"|\([\da-z]\)|\)(?:{_SIGN}| ?(?:[-+*/×] |\\(?:cdot|times)))"
)


def named_choices(answer: str) -> set[str]:
    """Empty where a letter is a variable, as in A+1."""
    letter = answer.strip("()[] ")
    if len(letter) == 1:
        return {letter.upper().translate(_CYRILLIC_TWINS)}
    answer = _ARROW.sub(":", answer)
    letters = list(_CHOICE.finditer(answer))
    for found in letters[:1]:  # what follows the first may be its option's text
        if _FORMULA_BEFORE.search(answer[: found.start()]) or _FORMULA_AFTER.match(answer, found.end()):
            return set()
    return {found[0] for found in letters}
