"""Languages' codes, names and number conventions, from CLDR."""

import re
import unicodedata
from functools import cache

from babel import Locale, UnknownLocaleError, localedata
from babel.core import get_global

from megatron_polygrpo.base.errors import UserError

OWN_LANGUAGE = "question"  # in method.languages, it stands for the question's own
FEWEST_JUDGED = 10  # a rate of languages written that rests on fewer responses with words is unmeasured
# The languages of MGSM, PolyMath and X-CSQA. Any other that CLDR knows works too.
BENCHMARK_LANGUAGES = (
    *("en", "ar", "bn", "de", "es", "fr", "hi", "id", "it", "ja", "ko"),
    *("ms", "nl", "pl", "pt", "ru", "sw", "te", "th", "ur", "vi", "zh"),
)
_ENGLISH = Locale("en")
# CLDR says "Bangla"; the benchmarks and the paper say "Bengali".
_NAMES: dict[str, str] = {**_ENGLISH.languages, "bn": "Bengali"}
_VARIETIES = {name.casefold(): tag for tag, name in _NAMES.items() if "_" in tag}
_CODES = {name.casefold(): tag.partition("_")[0] for tag, name in _NAMES.items()}
_CODES |= {"bangla": "bn", "kiswahili": "sw", "mandarin": "zh", "farsi": "fa", "jap": "ja", "jp": "ja"}
_TAG = re.compile(r"([a-z]{2,3})(?:[-_][a-z0-9]{2,8})*(?:\.utf-?8)?")


@cache
def language_code(text: str) -> str:
    """The code for a code, a locale tag or an English name: `de` for `deu`, `de-AT` or `German`."""
    spelled = _spelling(text)
    if tag := _TAG.fullmatch(spelled):
        code = get_global("language_aliases").get(tag[1], tag[1]).partition("_")[0]
        if code in _NAMES:
            return code
    if code := _CODES.get(spelled) or _CODES.get(spelled.partition(" (")[0]):
        return code
    raise UserError(f"{text[:40]!r} is not a known language. Give a code, a tag or an English name: de, de-AT, German.")


@cache
def language_tag(text: str) -> str:
    """Like `language_code`, but keeps a script and a region: `zh-Hant` for `zho_Hant` or `Traditional Chinese`."""
    code = language_code(text)
    spelled = _spelling(text)
    if not _TAG.fullmatch(spelled):
        spelled = _VARIETIES.get(spelled, code)
    parts = re.split("[-_]", spelled.partition(".")[0])[1:]
    scripts = [part.title() for part in parts if part.title() in _ENGLISH.scripts]
    regions = [part.upper() for part in parts if part.upper() in _ENGLISH.territories]
    # deu_Latn is plain German, but Simplified Chinese and Cyrillic Serbian are each one of two.
    usual = get_global("likely_subtags").get(code, "").split("_")
    scripts = [script for script in scripts if script not in usual or localedata.exists(f"{code}_{script}")]
    return "-".join([code, *scripts[:1], *regions[:1]])


def _spelling(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split()).removesuffix(".")


def language_name(text: str) -> str:
    """The English name, with its variety: Brazilian Portuguese, or Serbian (Latin)."""
    tag = language_tag(text).replace("-", "_")
    code, *variety = tag.split("_")
    details = ", ".join(_ENGLISH.scripts.get(part) or _ENGLISH.territories[part] for part in variety)
    return _NAMES.get(tag) or f"{_NAMES[code]} ({details})"


@cache
def cldr_locale(tag: str) -> Locale | None:
    """None for a language that CLDR names but does not describe."""
    try:
        return Locale.parse(tag, sep="-")
    except UnknownLocaleError, ValueError:
        return None


@cache
def writes_decimal_comma(language: str | None) -> bool:
    """Whether the language does, or this variety of it."""
    locales = (cldr_locale(language), cldr_locale(language_code(language))) if language else ()
    for locale in filter(None, locales):
        systems = ("latn", locale.other_numbering_systems.get("native"))
        if any(locale.number_symbols.get(system, {}).get("decimal") == "," for system in systems):
            return True
    return False
