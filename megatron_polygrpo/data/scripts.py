"""Builds the masks of `method.script_constrained`: the text that each script allows, and a tokenizer's bytes."""

import json
import re
import string
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import regex
from babel.core import get_global

from megatron_polygrpo.base.errors import UserError, require
from megatron_polygrpo.base.styles import STYLES
from megatron_polygrpo.base.token_masks import FORBIDDEN, FREE, TokenMasks

_MIXED = {"Jpan": ("Hani", "Hira", "Kana"), "Kore": ("Hang", "Hani")}
_CHINESE = {"Hans": "gb2312", "Hant": "big5"}  # Unicode has one Han script, so their national character sets part them
_LAST_CHARACTER = 0x323AF  # of any script
# Digits, punctuation, mathematics, currencies, and the joiners that Indic and Arabic scripts need.
_SHARED = (
    r"\t\n -@\[-`{-~\xa0-©«-´¶-¹»-¿×÷\u200c\u200d\u2010-\u2027\u202f-\u2033\u2070-\u208e\u20a0-\u20bf\u2190-\u22ff"
    r"αβγδθλμπσφωΔΣ！％（）＊＋，－．／０-９：；＜＝＞？"
)
_LATEX = (
    "alpha angle approx ast begin beta binom boxed cap cdot cdots circ cos cot cup delta Delta dfrac div dots end "
    "equiv frac gamma gcd ge geq implies in infty int lambda lceil ldots le left leq lfloor lim ln log mathbb mathbf "
    "mathrm max min mod mu ne neq omega overline phi pi pm pmod prod quad rceil rfloor right Rightarrow rightarrow "
    "sigma sin sqrt subset sum tan text tfrac theta times to triangle vec"
)
# Another script allows a run of Latin letters only if it is one letter, or one of these after its character.
_WORDS_AFTER = {
    "\\": _LATEX.split(),
    "{": ["aligned", "bmatrix", "cases", "pmatrix"],
    "[": [STYLES["paper"].tag.strip("[]")],
    "<": [STYLES["r1"].tag.strip("<>")],
    "/": [STYLES["r1"].tag.strip("<>")],
}
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


def scripts_of(language: str) -> tuple[str, ...]:
    """By the tag's own script, or else by CLDR's likeliest."""
    code, *variety = language.split("-")
    likely = get_global("likely_subtags")
    usual = likely.get("_".join([code, *variety])) or likely.get(code, "")
    script = next((part for part in (*variety, *usual.split("_")) if len(part) == 4), None)
    require(script is not None, f"The script of {language} is not known. Name it in method.languages: {code}-Latn.")
    return _MIXED.get(str(script), (str(script),))


def script_masks(
    languages: Iterable[str], tokens: Sequence[bytes], stop_ids: Sequence[int], stop_strings: Sequence[str] = ()
) -> tuple[TokenMasks, dict[str, int]]:
    """With the state in which a response in each language begins."""
    scripts = {language: scripts_of(language) for language in languages}
    automaton = _Automaton(stop_strings)
    starts = {each: automaton.add_script(each) for each in dict.fromkeys(scripts.values())}
    masks = TokenMasks(
        moves=np.array(automaton.moves, np.int32),
        may_stop=np.array(automaton.may_stop),
        text=np.frombuffer(b"".join(tokens), np.uint8),
        bounds=np.cumsum([0, *map(len, tokens)]),
        stop_ids=np.array(stop_ids),
    )
    return masks, {language: starts[each] for language, each in scripts.items()}


def token_bytes(tokenizer: Any, vocab: int) -> list[bytes]:
    """Empty for a control token, and for a row of the model's head that the tokenizer lacks."""
    decoder = json.dumps(json.loads(tokenizer.backend_tokenizer.to_str())["decoder"])
    is_byte_level = '"ByteLevel"' in decoder
    require(
        is_byte_level or '"ByteFallback"' in decoder,
        "method.script_constrained needs a tokenizer that can write any byte, and this model's cannot.",
    )
    # GPT-2's alphabet: a printable byte stands for itself, and the others follow from U+0100.
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = (byte for byte in range(256) if byte not in printable)
    alphabet = {0x100 + place: byte for place, byte in enumerate(others)}
    added = tokenizer.added_tokens_decoder
    tokens = [b""] * vocab
    for piece, token in tokenizer.get_vocab().items():
        if token >= vocab:
            continue
        if token in added:
            is_text = not added[token].special or piece in ("<think>", "</think>")
            tokens[token] = piece.encode() if is_text else b""
        elif is_byte_level:
            tokens[token] = piece.translate(alphabet).encode("latin-1")
        elif byte := _BYTE_TOKEN.fullmatch(piece):
            tokens[token] = bytes.fromhex(byte[1])
        else:
            tokens[token] = piece.replace("▁", " ").encode()
    return tokens


class _Automaton:
    """For each state, the state that each byte leads to."""

    def __init__(self, stop_strings: Sequence[str]) -> None:
        self.moves = [[FREE] * 256]
        self.may_stop = [True]
        # A base model ends its turn by beginning the next.
        self.words_after = _WORDS_AFTER | {stop[0]: re.findall("[A-Za-z]+", stop) for stop in stop_strings}
        self.within_character: dict[tuple[int, ...], int] = {}

    def add_script(self, scripts: tuple[str, ...]) -> int:
        """Returns the state in which a response begins."""
        own = _own_characters(scripts)
        start = self._add([], may_stop=True)
        between = self.moves[start] = self._characters(_encoded(own + _find(f"[{_SHARED}]")), start)
        if "Latn" in scripts:
            return start
        # Rows are copied from `between`, so every character that can open a word needs its state first.
        for opener in self.words_after:
            between[ord(opener)] = self._add([], may_stop=True)
        without_letters = between.copy()
        word_end = self._add(without_letters, may_stop=True)
        for letter in string.ascii_letters:
            between[ord(letter)] = word_end
        for opener, words in self.words_after.items():
            row = self.moves[between[ord(opener)]] = between.copy()
            for letter, rests in _by_first_letter(words).items():
                row[ord(letter)] = self._rest_of_word(["", *rests], word_end)
        return self._opening(self._characters(_encoded(filter(str.isalpha, own)), start))

    def _opening(self, first_letter: list[int]) -> int:
        """After any thinking tag comes a letter of the script. A model that prefers English would write only sums."""
        after_tag = self._after_spaces(first_letter)
        tag_or_letter = first_letter.copy()
        for first, *rest in (style.tag.encode() for style in STYLES.values()):
            state = after_tag
            for byte in reversed(rest):
                state = self._add([state if each == byte else FORBIDDEN for each in range(256)], may_stop=False)
            tag_or_letter[first] = state
        return self._after_spaces(tag_or_letter)

    def _after_spaces(self, row: list[int]) -> int:
        """A state that allows what the row does, after at most two spaces or line breaks."""
        state = self._add(row, may_stop=False)
        for _ in range(2):
            state = self._add([state if byte in b" \n" else move for byte, move in enumerate(row)], may_stop=False)
        return state

    def _characters(self, encoded: list[bytes], end: int) -> list[int]:
        """The row that begins any of these sorted byte strings. States with the same future are one state."""
        row = [FORBIDDEN] * 256
        for byte, alike in groupby(encoded, lambda each: each[0]):
            rests = [each[1:] for each in alike]
            if rests == [b""]:
                row[byte] = end
                continue
            inner = self._characters(rests, end)
            if tuple(inner) not in self.within_character:
                self.within_character[tuple(inner)] = self._add(inner, may_stop=False)
            row[byte] = self.within_character[tuple(inner)]
        return row

    def _rest_of_word(self, rests: list[str], word_end: int) -> int:
        if not any(rests):
            return word_end
        may_end = "" in rests
        row = self.moves[word_end].copy() if may_end else [FORBIDDEN] * 256
        for letter, further in _by_first_letter(rests).items():
            row[ord(letter)] = self._rest_of_word(further, word_end)
        return self._add(row, may_end)

    def _add(self, row: list[int], may_stop: bool) -> int:
        self.moves.append(row)
        self.may_stop.append(may_stop)
        return len(self.moves) - 1


def _by_first_letter(words: Iterable[str]) -> dict[str, list[str]]:
    grouped = groupby(sorted(filter(None, words)), lambda word: word[0])
    return {letter: [word[1:] for word in alike] for letter, alike in grouped}


def _own_characters(scripts: tuple[str, ...]) -> list[str]:
    characters: list[str] = []
    for script in scripts:
        try:
            found = _find(rf"\p{{Script_Extensions={'Hani' if script in _CHINESE else script}}}")
        except regex.error:
            raise UserError(f"method.script_constrained does not know the script {script}.") from None
        characters += (each for each in found if each.encode(_CHINESE.get(script, "utf-8"), "ignore"))
    return characters


def _find(pattern: str) -> list[str]:
    return regex.findall(pattern, "".join(map(chr, range(_LAST_CHARACTER + 1))))


def _encoded(characters: Iterable[str]) -> list[bytes]:
    return sorted({character.encode() for character in characters})
