"""The language that a file's, a folder's or a Hub config's name gives."""

import re
from pathlib import Path

from babel import Locale

from megatron_polygrpo.base.errors import UserError
from megatron_polygrpo.base.languages import cldr_locale, language_code
from megatron_polygrpo.data.files import COMPRESSIONS, FORMATS

_SPLITS = ("train", "test", "validation", "dev")
# Codes that data sets' names mostly use as words. These count only before a script, as in sat_Olck,
_NEVER_ALONE = {"run", "sat", "geo", "div", "per", "may", "mar", "lat", "mon", "sun", "ice", "mac", "arm"}
# these also as a whole name, as in id.jsonl,
_ONLY_WHOLE = {"id", "an", "as", "be", "is", "no", "or", "to", "fin", "cat", "lin", "lit", "ind", "est", "que", "nor"}
# and these also last: my_data.csv is not Burmese, and mgsm_my.tsv is.
_NOT_FIRST = {"my", "so", "am", "ml", "cs"}


def language_of_path(path: Path) -> str | None:
    """From the file's name, or its folder's, or from that above a split's folder."""
    folder = path.absolute().parent
    names = [path.name, folder.name, *([folder.parent.name] if folder.name in _SPLITS else [])]
    return next(filter(None, map(language_of_name, names)), None)


def language_of_name(name: str) -> str | None:
    """The language that begins or ends a name, as in mgsm_de.tsv, zh-CN.jsonl, yor_Latn and test_German.json.gz."""
    tag = re.search(r"(?<![A-Za-z])([a-z]{2,3})[-_]([A-Z][a-z]{3})(?![A-Za-z])", name)
    if tag and tag[2] in Locale("en").scripts:
        return _code(tag[1])
    without_region = re.sub(r"(?<![A-Za-z])([a-z]{2})[-_][A-Z]{2}(?![A-Za-z])", r"\1", name)
    words = re.findall(r"[^\W_]+", without_region.casefold())
    while words and f".{words[-1]}" in (*FORMATS, *COMPRESSIONS):
        words.pop()
    ends = {*words[:1], *words[-1:]}
    ends -= _NEVER_ALONE | (_ONLY_WHOLE | (_NOT_FIRST - {words[-1]}) if words[1:] else set())
    found = set(filter(None, map(_code, ends)))
    return found.pop() if len(found) == 1 else None


def _code(word: str) -> str | None:
    """Only languages that CLDR describes: it names hundreds more, by codes such as `new` and `bin`."""
    try:
        code = language_code(word)
    except UserError:
        return None
    return code if cldr_locale(code) else None
