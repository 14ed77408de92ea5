"""Which language a response reasons in, by CLD2 or a fastText model."""

import re
from collections import Counter
from dataclasses import replace
from functools import cache, lru_cache
from pathlib import Path

import fasttext
import pycld2
import regex

from megatron_polygrpo.base.errors import UserError
from megatron_polygrpo.base.hub import HUB_ID
from megatron_polygrpo.base.languages import language_code
from megatron_polygrpo.base.records import Problem, Response

# Bounded, so that an unclosed formula costs no more than its bound. "$5 and $6" is money and not a formula.
_NOT_PROSE = re.compile(
    r"\$\$[^$]{0,2000}+\$\$|\$(?![\d.,]+ [^\W\d]{2})[^$\n]{1,500}+\$(?!\d)"
    r"|\\\[(?:[^\\]|\\[^][]){0,2000}+\\\]|\\\((?:[^\\\n]|\\[^()]){0,500}+\\\)"
    r"|\\[a-zA-Z]+|<<[^<>\n]{0,200}+>>|</?\w{1,20}>|\[/?Thinking\]"
)
_SENTENCE_END = re.compile(r"[.!?](?=\s)|[\n。！？।]")
_NOT_LETTERS = regex.compile(r"[^\p{L}\p{M}'’,，、-]+|(?<![\p{L}\p{M}])['’,，、-]+")
_WORD = regex.compile(r"\p{L}\p{M}*\p{L}")
# A Chinese character says about as much as three Latin ones.
_DENSE = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}]")
_MIN_PASSAGE = 40  # detectors guess wildly on less


class LanguageDetector:
    """`model` is a fastText file, a Hub id that holds `model.bin`, or `owner/name:file`. Without one, it is CLD2."""

    def __init__(self, model: str | None = None) -> None:
        self.name = Path(model or "").name
        self._model = None
        labels = [code for name, code in pycld2.LANGUAGES if name in pycld2.DETECTED_LANGUAGES]
        if model:
            path = _model_file(model)
            try:
                self._model = fasttext.load_model(str(path))
                labels = self._model.predict("a test", k=-1, threshold=-1.0)[0]
            except (ValueError, MemoryError, RuntimeError) as error:
                raise UserError(f"{model} is not a fastText language-identification model: {error}") from error
        self._known = set(map(_code, labels))

    def knows(self, language: str) -> bool:
        return _code(language) in self._known

    def main_language(self, text: str) -> str | None:
        """None where the text holds only formulas, numbers and tags."""
        return self._label(" ".join(_sentences(text)))

    def shares(self, text: str) -> dict[str, float]:
        """Each language's share of the prose, passage by passage, the largest first."""
        sizes: Counter[str] = Counter()
        for passage in _passages(_sentences(text)):
            if language := self._label(passage):
                sizes[language] += _size(passage)
        return {language: size / sizes.total() for language, size in sizes.most_common()}

    def labelled(self, problem: Problem, response: Response) -> Response:
        """The response with its languages. Forced first words are not the model's, and do not count."""
        text = response.text.removeprefix(response.prompt.prefix)
        written_in = self.main_language(text)
        has_words = bool(_sentences(text))

        def is_in(language: str | None) -> bool | None:
            return _code(language) == written_in if language and self.knows(language) else None

        return replace(
            response,
            written_in=written_in,
            language_shares=self.shares(text),
            as_asked=is_in(response.prompt.language) if has_words else None,
            as_question=is_in(problem.language),
        )

    def _label(self, prose: str) -> str | None:
        if not prose:
            return None
        if self._model:
            labels = self._model.predict(prose)[0]
            return _code(labels[0]) if labels else None
        code = pycld2.detect(prose, isPlainText=True, bestEffort=True)[2][0][1]
        return None if code == "un" else _code(code)


def disobedience(obeyed: float, forced: bool = False) -> str:
    """The warning for a model that ignores most instructions. `forced` is whether its first words are."""
    found = f"only {obeyed:.0%} of responses were in the language asked for"
    if forced:
        return f"{found}, after their forced first words."
    return f"{found}: most instructions are ignored. variants/forced-prefix or variants/native-instruction may help."


def _model_file(model: str) -> Path:
    path = Path(model).expanduser()
    if path.is_file():
        return path
    repository, _, filename = model.partition(":")
    if not HUB_ID.fullmatch(repository) or repository.endswith((".bin", ".ftz")) or path.exists():
        raise UserError(f"The language detector {model} is not a file. Give a fastText model's path or its Hub id.")
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, filename or "model.bin"))
    except Exception as error:  # the Hub's client has no common base for its errors
        raise UserError(f"The language detector {model} could not be fetched from the Hub: {error}") from error


@cache
def _code(label: str) -> str:
    """`__label__de` in lid.176 and `__label__deu_Latn` in the NLLB model are both `de`."""
    tag = label.removeprefix("__label__")
    try:
        code = language_code(tag)
    except UserError:
        return tag.partition("_")[0]
    return "no" if code == "nb" else code  # detectors differ in what they call Bokmål


@lru_cache(maxsize=16)  # a response is labelled whole, and then by passage
def _sentences(text: str) -> list[str]:
    sentences = _SENTENCE_END.split(_NOT_PROSE.sub(" ", text))
    return [" ".join(_NOT_LETTERS.sub(" ", sentence).split()) for sentence in sentences if _WORD.search(sentence)]


def _passages(sentences: list[str]) -> list[str]:
    """Joins each short sentence to the next, and a short last one to the one before."""
    passages: list[str] = []
    for sentence in sentences:
        if passages and _size(passages[-1]) < _MIN_PASSAGE:
            passages[-1] += f" {sentence}"
        else:
            passages.append(sentence)
    if len(passages) > 1 and _size(passages[-1]) < _MIN_PASSAGE:
        passages[-2:] = [" ".join(passages[-2:])]
    return passages


def _size(prose: str) -> int:
    return len(prose) + 2 * len(_DENSE.findall(prose))
