"""One spelling for an answer: ASCII digits and signs, without Markdown or LaTeX's decoration."""

import unicodedata
from fractions import Fraction

import regex

from megatron_polygrpo.grading.numerals import ethiopic_value

_SIGNS = str.maketrans(
    dict.fromkeys("−‐‒–—", "-")
    | dict.fromkeys("٬،、⹁፣", ",")
    | dict.fromkeys("٫。۔።", ".")
    | {"٪": "%", "⁄": "/", "∕": "/", "∗": "*", "⋅": "·", "∙": "·", "∶": ":", "∣": "|", "’": "'", "፦": ":"}
)
_INVISIBLE = regex.compile(r"[\p{Default_Ignorable_Code_Point}\u2800]+")
_RAISED = regex.compile(r"[⁺⁻⁽]*[⁰¹²³⁴-⁹ⁿⁱˣʸᵏᵐᵗ][⁰¹²³⁴-⁹ⁿⁱˣʸᵏᵐᵗ⁺⁻⁽⁾]*")
_LOWERED = regex.compile(r"[₀-₉ₐₖₘₙₓᵢ][₀-₉ₐₖₘₙₓᵢ₊₋]*")
_VULGAR_FRACTION = regex.compile(r"([¼-¾⅐-⅞])(?=((?<!\d.)[π√])?)")
_ETHIOPIC = regex.compile(r"[፩-፼]+")
_NATIVE_DIGIT = regex.compile(r"[^\D0-9]")
# `**` between two operands is a power, unless it closes an earlier one.
_EMPHASIS = regex.compile(r"(?<![0-9a-zA-Z)])(\*{1,3}|_{1,2})(?=[^\s*_])(.+?)(?<=\S)\1|`+")
_TAG = regex.compile(r"</?(?:answer|b|strong|em|p|br|s)\s*/?>|<\|\w+\|>")
_STYLE = regex.compile(r"\\(?:boxed|fbox|mathbf|mathbb|mathit|boldsymbol|bm|underline)\s*(\{((?:[^{}]++|(?1))*+)\})")
_MATHS_DELIMITER = regex.compile(r"(?<!\\)(?:\$+|\\[()\[\]])|\\displaystyle")
_LATEX_SPACE = regex.compile(
    r"(?<!\\)\\(?:[,;: ]|q?quad|$)|~|\\(?:m?(?:left|right)|middle|[bB]igg?[lrm]?)(?![a-zA-Z])\.?"
)
_NAMED_BRACKET = regex.compile(r"\\(?:[lr](?:vert|brace|brack|paren)|vert)(?![a-zA-Z])")
_BRACKETS = {"lbrace": r"\{", "rbrace": r"\}", "lbrack": "[", "rbrack": "]", "lparen": "(", "rparen": ")"}
_LONG_DASH = regex.compile(r"(?<=[\p{L}\p{M}]) ?(?:[—―─]{2,}|⸺|--(?!-))")  # Chinese sets it where English has a colon
_GLUED_FUNCTION = regex.compile(
    r"(?<![\\a-zA-Z])(?:arc)?(?:sin|sen|cos|tan|cot|c?tg|sec|csc|log|ln)(?=\p{Greek})|(?<=\p{Greek})(?:sin|cos|tan|cot|log|ln)"
)
_HIGHER_ROOT = regex.compile(
    r"(?:(∛)|∜|(?<![\w)}])\^\{(\w+)\}√) ?(?:(\(((?:[^()]++|(?3))*+)\))|((?:-?\d+(?:\.\d+)?|\w)(?:\^\{\w+\})?))"
)
_LATEX_TEXT = regex.compile(r"\\(?:text(?:bf|it|rm|normal)?|mbox|mathrm)\s*\{([^{}]*)\}")
# 0.1\overline{6}, 0,1(6), 0.\dot{1}\dot{2}, and the same with a combining bar or dot
_REPEATING = regex.compile(
    r"(\d+)[.,](\d*?)(\\(?:overline|bar) ?(?:\{\d+\}|\d)|\(\d+\)"
    r"|(?:\\dot ?(?:\{\d\}|\d)\d*){1,2}|(?:\d[\u0305\u0307]\d*?)+)"
)
# 0.666... and 0.1212\ldots: the period is written at least twice. The zeros of "1,000..." are no period.
_TRAILING_OFF = regex.compile(r"(?<!\d)(\d++)[.,](\d{0,12}?)(?!0++\D)(\d{1,12}?)\3++ ?(?:\.{3}|\\[lc]?dots\b)")
_LATEX_SEPARATOR = regex.compile(r"\{([.,])\}|(,?)\\!\s*")


def visible(text: str) -> str:
    return text if text.isascii() else _INVISIBLE.sub("", text)


def tidy(answer: str) -> str:
    """The answer in ASCII digits and signs, with whatever only decorates it taken away."""
    if not answer.isascii():
        answer = _fold_unicode(answer)
    if "*" in answer or "_" in answer or "`" in answer:
        answer = _EMPHASIS.sub(r"\2", answer).strip("* ")
    if "<" in answer:
        answer = _TAG.sub("", answer)
    if "\\" in answer or "{" in answer or "~" in answer:
        answer = _STYLE.sub(r"\2", _STYLE.sub(r"\2", answer))
        answer = _LATEX_SEPARATOR.sub(r"\1\2", _LATEX_SPACE.sub(" ", answer))
        answer = _NAMED_BRACKET.sub(lambda name: _BRACKETS.get(name[0][1:], "|"), answer)
    if "\\" in answer or "$" in answer:
        answer = _MATHS_DELIMITER.sub("", answer).replace("\\$", "")
    if "\\" in answer or "(" in answer or not answer.isascii():
        answer = _REPEATING.sub(_as_fraction, answer)
    if "..." in answer or "dots" in answer:
        answer = _TRAILING_OFF.sub(_as_fraction, answer)
    return " ".join(answer.split()).removeprefix(":- ").lstrip(": ").rstrip(". ।")


def without_text_commands(answer: str) -> str:
    return " ".join(_LATEX_TEXT.sub(r" \1 ", answer).split()) if "\\" in answer else answer


def _as_fraction(decimal: regex.Match[str]) -> str:
    whole = decimal[1]
    fixed = decimal[2]
    period = regex.sub(r"\D", "", decimal[3])
    value = (int(whole + fixed) + Fraction(int(period), 10 ** len(period) - 1)) / 10 ** len(fixed)
    return rf"\frac{{{value.numerator}}}{{{value.denominator}}}"


def _fold_unicode(text: str) -> str:
    # NFKC alone would turn 2³ into 23 and 1½ into 11/2.
    text = _RAISED.sub(r"^{\g<0>}", _LONG_DASH.sub(":", visible(text)))
    text = _LOWERED.sub(r"_{\g<0>}", text)
    text = _VULGAR_FRACTION.sub(lambda part: f"({part[1]})" if part[2] else f" {part[1]}", text)
    text = _ETHIOPIC.sub(lambda numeral: str(ethiopic_value(numeral[0])), text)
    text = unicodedata.normalize("NFKC", text).translate(_SIGNS)
    text = _NATIVE_DIGIT.sub(lambda digit: str(unicodedata.decimal(digit[0], 0)), text)
    return _HIGHER_ROOT.sub(_as_root, _GLUED_FUNCTION.sub(r"\\\g<0> ", text))


def _as_root(root: regex.Match[str]) -> str:
    degree = root[2] or (3 if root[1] else 4)
    return rf"\sqrt[{degree}]{{{root[4] or root[5]}}}"
