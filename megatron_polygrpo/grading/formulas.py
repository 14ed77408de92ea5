"""A formula without the words around it, in the notation that math-verify reads."""

import regex

from megatron_polygrpo.grading.notation import without_text_commands
from megatron_polygrpo.grading.vocabulary import Vocabulary, folded

FUNCTION = r"(?:sqrt|(?:arc)?(?:sin|sen|cos|tan|cot|c?tg)h?|sec|csc|exp|log|l[gn]|pi)"
# Letters that multiply. Any other run of letters is a word, and ct, pt, qt and mt are units.
PRODUCT = r"(?:ab|abcd?|[ab]c|pq|uv|[xyz]{2,3}|(?<=\d)(?:mn|[abckmnpqr]{1,2}[xyz]|[abknruvxyz]t))(?![\p{L}\p{M}])"
_NOT_MATHS = r"[^\P{L}a-zA-Z\p{Greek}]"
_WORD = (
    rf"(?<![\\\p{{Latin}}{{])(?!{FUNCTION}[a-z]?\b|{PRODUCT})"
    rf"(?:[a-zA-Z]{{3}}|\p{{Greek}}{{3}}|[a-zA-Z]*+{_NOT_MATHS})[\p{{L}}\p{{M}}]*+"
)
PROSE = regex.compile(_WORD)
LABEL = regex.compile(r"^[\p{L}\p{M} ']{2,}:(?:- | )?")
_OPERATOR = r"[+*/=<>^_]|- |\\(?:cdot|times|in|[lg]eq?|ne)\b"
_SPOKEN = (
    rf"(?!{FUNCTION}[a-z]?\b|{PRODUCT})[\p{{Latin}}ʻ](?:[\p{{Latin}}\p{{M}}ʻʼ'-]++|(?<![a-zA-Z]))"
    rf"(?=[ ,])(?! (?:{_OPERATOR}))"
    r"|\p{Greek}{3,}+|[^\P{L}\p{Latin}\p{Greek}][\p{M}\p{Po}]*+"
)
# A lone letter is a word between words, or before a digit, as in "Il y a 5". So is the "a" of "igual a".
_OPENING_WORDS = regex.compile(
    rf"[¡¿]?(?:(?:\p{{L}}{{1,2}} )*?(?:{_SPOKEN})[ ,]*+)*+(?:(?<= )(?:(?:[a-z] )+(?=\d)|[aeo] (?=[\\√π])))?"
)
_CLOSING = regex.compile(r"(?:[^\d\\+*=<>^_{}()-]|(?<=\p{L})-(?=\p{L}{2})|(?<=[\p{L}\p{M}.] ?)\^\{?[23]\}?)*+")
_LETTER_RUN = regex.compile(
    r"(?<![\\a-zA-Z])(?<=[^\s=+*/^_{(,-] ?)(?:[^\P{L}\p{Greek}]|\p{Greek}{2}|μ(?=\.))[\p{L}\p{M}]*"
)
_SHORT_WORD = regex.compile(rf"(?<= )(?!{PRODUCT})\p{{L}}{{2}}(?: \p{{L}}|[.^])")  # "za mraba", "sm²"
_COMMAND = regex.compile(rf"\\[a-zA-Z]+|{FUNCTION}")
UNIT_LETTERS = frozenset("mglLhs")

_FUNCTION_NAMES = {"sen": "sin", "tg": "tan", "ctg": "cot", "cotg": "cot", "lg": "log"}
_NATIONAL_FUNCTION = regex.compile(
    r"(?:\\(?:operatorname|mathrm|text) ?\{|\\|(?<![a-z]))(arc)?(sen|[lt]g|co?tg)\b(\})?"
)
_ORDER = regex.compile(r"\\([lg])eq(?:q|slant)|([≦⩽])|[≧⩾]")
_INTERVAL = regex.compile(r"([][])([^][]+[;,][^][]+)([][])")
_POINT = regex.compile(r"(?:\b[A-Z] ?)?\(((?:[^()|]+?(?:\||\\mid\b)){1,2}[^()|]+)\)")
_DECIMAL_COMMA = regex.compile(r"(?<=\d),(?=\d)")


def variables(formula: str) -> set[str]:
    return set(regex.findall(r"[a-zA-Z]", _COMMAND.sub("", PROSE.sub("", formula))))


def without_words(answer: str, words: Vocabulary, keep: set[str]) -> str:
    """Takes off a label, a sentence's opening and a unit. Letters in `keep` are variables, and never a unit."""
    answer = LABEL.sub("", without_text_commands(answer))
    opening = _OPENING_WORDS.match(answer)[0]
    return without_unit(answer if words.or_word.search(opening, 1) else answer.removeprefix(opening), words, keep)


def without_unit(formula: str, words: Vocabulary, keep: set[str]) -> str:
    for run in _LETTER_RUN.finditer(formula):
        letters = run[0]
        start = run.start()
        if not _CLOSING.fullmatch(formula, start) or set(letters) <= keep or regex.fullmatch(FUNCTION, letters):
            continue
        # A single letter needs a space: 2m is as likely a product.
        is_unit = folded(letters) in words.units or (letters in UNIT_LETTERS and formula[start - 1] == " ")
        is_word = PROSE.match(formula, start) or _SHORT_WORD.match(formula, start)
        if (is_unit or is_word) and not words.or_word.match(formula, start):
            return formula[:start].rstrip()
    return formula


def in_english_notation(formula: str) -> str:
    """Rewrites what schools elsewhere teach: sen, tg, ≧, ]2 ; 7[ and (3|5)."""
    formula = _NATIONAL_FUNCTION.sub(_function, formula)
    formula = _ORDER.sub(lambda sign: rf"\{sign[1] or ('l' if sign[2] else 'g')}e ", formula)
    if point := _POINT.fullmatch(formula):
        formula = f"({regex.sub(r'\||\\mid', ';', point[1])})"
    if "\\sqrt[" not in formula:
        formula = _INTERVAL.sub(lambda ends: ends[1].replace("]", "(") + ends[2] + ends[3].replace("[", ")"), formula)
    # Where a semicolon separates, a comma is decimal: (0,5; 2).
    return with_decimal_points(formula).replace(";", ",") if ";" in formula else formula


def with_decimal_points(formula: str) -> str:
    return _DECIMAL_COMMA.sub(".", formula)


def _function(name: regex.Match[str]) -> str:
    unopened_brace = "}" if name[3] and "{" not in name[0] else ""
    return rf"\{name[1] or ''}{_FUNCTION_NAMES[name[2]]} {unopened_brace}"
