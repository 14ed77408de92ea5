"""The words that bear on an answer's value. CLDR supplies them for every language, and a few lists fill its gaps."""

import re
import unicodedata
from collections.abc import Container, Iterable
from functools import cache
from typing import NamedTuple

import regex
from babel import Locale

from megatron_polygrpo.base.languages import BENCHMARK_LANGUAGES, cldr_locale
from megatron_polygrpo.grading.numerals import HAN_UNITS

_LAKH = ("lakh", "lakhs", "laki", "লক্ষ", "లక్ష", "லட்சம்", "ಲಕ್ಷ", "ലക്ഷം")
_CRORE = ("crore", "crores", "కోటి", "కోట్ల", "கோடி", "ಕೋಟಿ", "കോടി")
_LACKING_SCALES = (
    dict.fromkeys(_LAKH, 10**5)
    | dict.fromkeys(_CRORE, 10**7)
    | {"백": 100, "వేల": 1000, "వెయ్యి": 1000, "ngàn": 1000, "tỉ": 10**9}
    | dict.fromkeys(("hundred", "hundert", "honderd", "сотен", "сотни", "सौ", "শত", "వందల", "ratus", "መቶ"), 100)
    | dict.fromkeys(("ሺህ", "ሽህ", "ሺሕ", "thousands", "tausende", "milliers", "millier", "ألفا", "সহস্র"), 1000)
    | dict.fromkeys(("ሚልዮን", "ሚሊየን", "ሚልየን", "মিলিয়ন", "मिलियन", "ملین", "మిలియన్ల"), 10**6)
    | dict.fromkeys(("ቢልዮን", "ቢሊየን", "বিলিয়ন", "बिलियन", "بلین", "بليون", "مليارات", "milyar", "millardos"), 10**9)
)
# These count only in their own language. CLDR has none of them, or only their singular.
_OWN_SCALES = {
    "ak": {100: "ɔha aha", 10**6: "mpempem"},
    "ee": {100: "alafa", 1000: "akpewo", 10**6: "miliɔnwo"},
    "en": {1000: "grand", 10**6: "mn", 10**9: "bn"},
    "ha": {100: "ɗari dari", 1000: "dubbai", 10**6: "miliyoyi"},
    "ig": {100: "narị"},
    "lg": {
        100: "kikumi bikumi ebikumi",
        1000: "lukumi olukumi nkumi enkumi",
        10**4: "mutwalo omutwalo mitwalo emitwalo",
    }
    | {10**6: "kakadde akakadde bukadde obukadde", 10**9: "kawumbi akawumbi buwumbi obuwumbi"},
    "ln": {100: "nkama kama", 1000: "nkoto koto bankoto", 10**6: "milio bamilio efuku", 10**9: "miliare"},
    "om": {100: "dhibba", 10**6: "miliyoona miliyoonii", 10**9: "biliyoona biliyoonii"},
    "rw": {100: "ijana magana", 1000: "igihumbi ibihumbi", 10**6: "miliyoni", 10**9: "miliyari"},
    "sn": {100: "zana mazana", 1000: "chiuru zviuru churu zvuru", 10**6: "miriyoni mamiriyoni"}
    | {10**9: "bhiriyoni mabhiriyoni"},
    "st": {100: "lekgolo makgolo lekholo makholo", 1000: "sekete dikete likete"}
    | {10**6: "milione dimilione limilione", 10**9: "bilione dibilione libilione"},
    "sw": {100: "mia", 1000: "maelfu", 10**6: "mamilioni"},
    "ar": {100: "مئة مائة مئات"},
    "pt": {10**6: "mi", 10**9: "bi"},
    "th": {100: "ร้อย"},
    "vi": {100: "trăm", 10**4: "vạn"},
    "wo": {100: "téeméer", 1000: "junni", 10**6: "milyoŋ miliyoŋ million tamndareet", 10**9: "milyaar miliyaar"},
    "xh": {100: "ikhulu amakhulu", 1000: "iwaka amawaka lamawaka", 10**6: "isigidi izigidi yezigidi sezigidi"}
    | {10**9: "ibhiliyoni iibhiliyoni"},
    "yo": {100: "ọgọrun", 10**6: "milionu miliọnu"},
    "zu": {100: "ikhulu amakhulu", 1000: "izinkulungwane eziyizinkulungwane", 10**6: "izigidi eziyizigidi"}
    | {10**9: "ibhiliyoni amabhiliyoni"},
}
# CLDR lists the formal conjunctions only. These are patterns.
_LACKING_AND = ("と", "又", "与", "與", "[과와]", "กับ", r"\boraz\b", r"\bও\b", r"(?<=\d )e(?= [iy] ?=)")
_LACKING_OR: tuple[str, ...] = (
    r"か(?=[\s,]*(?:$|[\d\\-]|[a-z] ?=))",
    "或者",
    "[还還]是",
    "あるいは",
    "もしくは",
    "혹은",
    r"\bঅথবা\b",
)
_LACKING_OR += ("要[么麼]", "抑或", "それとも", "아니면", r"\b(?:либо|albo|oppure|cyangwa|okanye|yookaan|kapa)\b")
_OWN_OR = {"lg": "oba", "ln": "to", "ee": "alo", "om": "ykn", "sn": "kana", "wo": "walla", "zu": "noma"}
_MAYBE = (
    r"[也或][许許]|可能|说不定|不是(?=.{1,20}就是)|たぶん|多分|おそらく|かも|大概|ひょっと|아마|어쩌면|อาจ|บางที"
    r"|\b(?:maybe|perhaps|possibly|alternatively"
    r"|probably|(?:could|might) (?:also )?be|vielleicht|eventuell|möglicherweise"
    r"|peut-être|quizás?|tal ?vez|forse"
    r"|misschien|może|возможно|может быть|labda|pengine|mungkin|có lẽ|belki|शायद|হয়তো|బహుశా|ربما|شاید|ምናልባት)\b"
)

# CLDR has no words for operations.
MINUS = (
    r"[负負]|マイナス|마이너스|ติดลบ|\b(?:minus|negative|минус|hasi|ঋণাত্মক|మైనస్|माइनस|سالب|eksi|âm|meno"
    r"|(?<!\b(?:al|lo|pelo|ao|au|du|o|ou) )(?:menos|moins))"  # "al menos" is "at least"
)
_ROOT_OF = regex.compile(
    r"(?:根[号號]|ルート|루트|ราก(?:ที่สอง)?(?:ของ)?|\b(?:(?:square )?root of|(?:квадратный )?корень из"
    r"|\w*wurzel(?: aus| von)?|pierwiastek z|wortel (?:van|uit)"
    r"|ra[íi]z (?:[cq]uadrada )?de|racine (?:carrée )?de|radice (?:quadrata )?di"
    r"|akar (?:kuadrat )?dari|căn(?: bậc hai)?(?: của)?|(?:mzizi|kipeuo)(?: \w+a| pili){1,3}|جذر))"
    r" ?([\d.,]*\d|[一二三四五六七八九十百]+)"
    r"|([\d.,]*\d) ?(?:[的の]平方根|의 제곱근|का वर्गमूल|এর বর্গমূল|యొక్క వర్గమూలం)",
    regex.IGNORECASE,
)
_POWER = regex.compile(
    r"(?<=\d) ?(?:的平方|の[2二]乗|의 제곱|squared|в квадрате|zum Quadrat|au carré|a[lo] [cq]uadra[dt]o"
    r"|(的立方|の[3三]乗|의 세제곱|cubed|в кубе|au cube|a[lo] cubo))$"
)
_MULTIPLES = {
    r"\frac{1}{2}": r"half of|hälfte von|moitié de|m(?:itad|etade) de|metà di|половина(?: от)?|nusu ya|setengah dari"
    r"|ครึ่ง(?:หนึ่ง)?ของ",
    r"\frac{1}{3}": "third of|drittel von|tiers de|ter(?:cio|ço) de|треть(?: от)?|theluthi ya",
    r"\frac{1}{4}": "quarter of|viertel von|quart de|[cq]uarto de|четверть(?: от)?|robo ya",
    "2": "twice|doppelte von|double (?:de|of)|dob(?:le|ro) de",
}
_MULTIPLE = regex.compile(
    rf"(?<!\p{{Latin}})(?:a |one[ -])?(?:{'|'.join(f'({words})' for words in _MULTIPLES.values())})"
    r" ?\p{Sc}?(?=\d)",
    regex.IGNORECASE,
)
_HALVED = regex.compile(r"(?<=\d) ?(?:的一半|の半分|의 절반)$")

_EVERYDAY_UNIT = re.compile(
    r"(?:length|area|volume|mass|speed|duration)-.*"
    r"(?:meter|liter|gram|inch|foot|yard|mile|gallon|ounce|pound|second|minute|hour|day|week|month|year)"
)
_UNSPACED = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]")
_LETTERS = regex.compile(r"[\p{L}\p{M}]*")
# Marks that writers often leave out: Latin accents and tones, Arabic vowels, and the nukta.
_OPTIONAL_MARKS = regex.compile(r"(?<=\p{Latin})\p{Mn}+|[\u064b-\u0655\u093c]")
_LONGEST_PHRASE = 32
_FALSE_FRIENDS = ("조각", "만두", "만큼", "พันธ", "ร้อยละ")  # nouns that only begin like a scale word: 조각 is a slice


class Vocabulary(NamedTuple):
    """What a response may say, given the languages in play. The tables' words are `folded`."""

    scales: dict[str, int]  # million, тыс, লাখ, 만
    units: frozenset[str]  # cm, Stunden, ตร.ซม
    and_word: regex.Pattern[str]
    or_word: regex.Pattern[str]
    hedge_word: regex.Pattern[str]  # "or", or "maybe" in the group of that name


@cache
def vocabulary(languages: tuple[str, ...]) -> Vocabulary:
    """All the words of these languages and English, and the unmistakable ones of the benchmarks' languages."""
    own = [locale for tag in (*languages, "en") for name in (tag, tag.split("-")[0]) if (locale := cldr_locale(name))]
    others = [locale for code in BENCHMARK_LANGUAGES if (locale := cldr_locale(code))]
    units = frozenset().union(*map(_units, own))
    scales = {folded(word): scale for word, scale in _LACKING_SCALES.items()}
    for locale in reversed(others):
        scales |= {word: scale for word, scale in _scales(locale).items() if word not in units}  # mil is also a mile
    for locale in reversed(own):  # the first language decides a word such as "billion"
        scales |= _scales(locale)
    codes = [tag.split("-")[0] for tag in (*languages, "en")]
    for code in codes:
        for scale, names in _OWN_SCALES.get(code, {}).items():
            scales = dict.fromkeys(map(folded, names.split()), scale) | scales

    def conjunction(kind: str, lacking: Iterable[str]) -> regex.Pattern[str]:
        words = {word for locale in own for word in _conjunctions(locale, kind)}
        # A short word of another language may be anything: "of" is Dutch for "or".
        words |= {w for locale in others for w in _conjunctions(locale, kind) if len(w) > 2 or not w.isascii()}
        patterns = [*lacking, *map(_whole_word, sorted(words, key=lambda word: (-len(word), word)))]
        return regex.compile("|".join(patterns), regex.IGNORECASE)

    or_word = conjunction("or", [*_LACKING_OR, *(_whole_word(_OWN_OR[code]) for code in codes if code in _OWN_OR)])
    hedge_word = regex.compile(f"(?P<maybe>{_MAYBE})|{or_word.pattern}", regex.IGNORECASE)
    return Vocabulary(scales, units, conjunction("standard", _LACKING_AND), or_word, hedge_word)


def folded(text: str) -> str:
    """The spelling by which a word is looked up."""
    if text.isascii():
        return text.lower()
    return unicodedata.normalize("NFC", _OPTIONAL_MARKS.sub("", unicodedata.normalize("NFKD", text.casefold())))


def leading_word(text: str, words: Container[str]) -> tuple[str, str] | None:
    """The longest of `words` that folded text begins with, perhaps inflected, and the text after it."""
    if text.startswith(_FALSE_FRIENDS):
        return None
    for end in range(min(len(text), _LONGEST_PHRASE), 0, -1):
        if (word := text[:end]) in words:
            if _UNSPACED.match(word):
                return word, text[end:]
            ending = _LETTERS.match(text, end)[0]
            may_inflect = len(word) >= (6 if word.isascii() else 3)  # "miles" is no form of "mil"
            if len(ending) <= (2 if may_inflect else 0):
                return word, text[end + len(ending) :]
    return None


def with_operators(answer: str) -> str:
    """Writes "the root of 7", "half of 7" and "7 squared" as formulas, so that none passes for 7."""
    answer = _MULTIPLE.sub(lambda words: rf"{[*_MULTIPLES][words.lastindex - 1]} \cdot ", _HALVED.sub("/2", answer))
    return _POWER.sub(lambda power: "^3" if power[1] else "^2", _ROOT_OF.sub(r" \\sqrt{\1\2}", answer)).strip()


def _whole_word(word: str) -> str:
    escaped = regex.escape(word)
    return escaped if _UNSPACED.match(word) else rf"(?<![\p{{L}}\p{{M}}\\]){escaped}(?![\p{{L}}\p{{M}}])"


@cache
def _scales(locale: Locale) -> dict[str, int]:
    words: dict[str, int] = {}
    for length, plural_forms in locale.compact_decimal_formats.items():
        for patterns in plural_forms.values():
            for magnitude, pattern in patterns.items():
                text = pattern.pattern.partition(";")[0]
                word = " ".join(folded(regex.sub(r"0|'\.?'|\p{Cf}", "", text)).split()).rstrip(".")
                # Abbreviations such as M and K are also metres and kelvins.
                is_clear = len(word) >= 3 or (length == "long" and (len(word) == 2 or not word.isascii()))
                if word and is_clear and "0" in text and word[0] not in HAN_UNITS:
                    words.setdefault(word, int(magnitude) // 10 ** (text.count("0") - 1))
    return words


@cache
def _units(locale: Locale) -> frozenset[str]:
    # Babel has no public way to list a language's units.
    units = (lengths for name, lengths in locale._data["unit_patterns"].items() if _EVERYDAY_UNIT.fullmatch(name))
    patterns = (pattern for lengths in units for forms in lengths.values() for pattern in forms.values())
    words = (folded(regex.sub(r"\{0\}|[²³]", "", pattern)).strip(". ") for pattern in set(patterns) if "{0}" in pattern)
    return frozenset(word for word in words if len(word) > 1 or word and not word.isascii())


@cache
def _conjunctions(locale: Locale, kind: str) -> set[str]:
    patterns = locale.list_patterns.get(kind, {})
    pieces = (piece for place in ("2", "end") for piece in regex.split(r"\{[01]\}", patterns.get(place, "")))
    words = {regex.sub(r"^[\s,،、]+|[\s,،、]+$|\p{Cf}", "", unicodedata.normalize("NFKC", piece)) for piece in pieces}
    # Welsh has "a(c)": a or ac.
    spellings = {regex.sub(r"\((\w)\)", ending, word) for word in words for ending in ("", r"\1")}
    return {word for word in spellings if word}
