"""Kinds of answer that are easy to misjudge. The verdicts are model-labelled, and the words model-written."""

import json
from pathlib import Path

import pytest

from megatron_polygrpo.grading.grader import grade

CASES = [json.loads(line) for line in Path(__file__).with_name("kinds.jsonl").read_text("utf-8").splitlines()]

# Language, gold, right answers, wrong answers.
CHOICES = [
    (
        "en",
        "B",
        ["B. 3x+1", "B) -5", "(B) -5", r"(B) \frac{1}{2}", "B: 12", "B - hospital", "Answer - B", "12 (B)", "B (12)"],
        ["B+1", "B - 1", "2B", "2 B", "B^2", "B²", "B/2", "1/B", "|B|", "f(B)", "2(B)", "(B)+1", "(B)^2", "B_1"],
    ),
    (
        "en",
        "A",
        [r"\Rightarrow A", "-> A", r"\textbf{(A)}\ \sqrt{2}", r"\mathrm{A}", "A!", "The answer is (A).", "A = 5"],
        [
            r"\frac{A}{2}",
            r"\frac{1}{A}",
            r"A \cdot 2",
            r"2 \times A",
            "√A",
            r"\sin A",
            "sin A",
            r"\overline{A}",
            "A(x)",
        ],
    ),
    (
        "en",
        "C",
        ["Option C, 25", "[C]"],
        ["5°C", r"3\mathrm{C}", "x - C", "x + C", "The answer is -C", r"C\sqrt2", "C<3"],
    ),
    ("zh", "D", ["选D", "答案：D", "D选项", "答案——D", "D、-3"], ["答案是-D", "D×2", "答案：D+1", "－D"]),
    ("de", "C", ["Antwort C", "Lösung: C) 3/4"], ["Die Antwort ist C*3", "C ÷ 2"]),
    ("ru", "B", ["Ответ — B"], ["Ответ: -B"]),
]
UNKNOWNS = [
    (
        "en",
        "x=3, y=7",
        ["y = 7, x = 3", "x = 3 and y = 7", "(3, 7)", "3, 7", "3 and 7", "(x, y) = (3, 7)", "(y, x) = (7, 3)"],
        [
            "x=7, y=3",
            "7, 3",
            "7 and 3",
            "3 or 7",
            "x=3 or y=7",
            "(y, x) = (3, 7)",
            "x=3",
            "3",
            "7",
            "y=3, 7",
            "3, 7, 1",
        ],
    ),
    ("en", "x=3,y=7", ["So y=7, x=3", "Answer: x=3; y=7", r"\boxed{y=7}, \boxed{x=3}"], [r"\boxed{7}, \boxed{3}"]),
    ("en", "x = 3 and y = 7", ["(3,7)", "y=7,x=3"], ["(7,3)"]),
    ("en", "x=3, y=7", [r"\boxed{3} and \boxed{7}"], [r"\boxed{3} or \boxed{7}", r"\{7, 3\}"]),
    ("en", "a=1, b=-2, c=\\frac12", ["c=0.5, a=1, b=-2", "(1, -2, 1/2)"], ["(1, 1/2, -2)", "a=1, b=1/2, c=-2"]),
    ("en", "(x, y) = (3, 7)", ["y=7, x=3", "(3,7)"], ["x=7, y=3", "(7,3)", "7, 3"]),
    ("en", "(3, 7)", ["x=3, y=7", "y=7, x=3"], ["x=7, y=3", "y=3, x=7"]),
    ("en", "x_1=2, x_2=3", ["3, 2", "x=3 or x=2", "x_1=3, x_2=2"], ["2, 4"]),
    ("es", "x=3, y=7", ["x = 3 e y = 7", "x = 3 y y = 7", "y = 7 y x = 3"], ["3 o 7", "x = 7, y = 3"]),
    ("de", "x=1.5, y=2", ["y = 2 und x = 1,5", "(1,5; 2)", "x = 1,5, y = 2"], ["1,5 oder 2", "(2; 1,5)"]),
    ("zh", "m=2, n=5", ["n=5，m=2", "解得m=2，n=5"], ["2或5", "m=5，n=2"]),
]
IDENTITIES = [
    (
        "en",
        "x^2+6x+9",
        ["x^2+6x+9 = (x+3)^2", "f(x) = (x+3)^2 = x^2+6x+9", "= (x+3)^2", "(x+3)² ≡ x²+6x+9", "y = x^2+6x+9"],
        ["(x+2)^2 = x^2+6x+9", "(x+3)^2 = x^2+9", "x^2+6x+9 = 0", "= x^2+9"],
    ),
    ("fr", "(x-3)(x+3)", ["x^2 - 9 = (x-3)(x+3)", "Réponse : x²-9 = (x+3)(x-3)"], ["x^2 + 9 = (x-3)(x+3)"]),
    ("en", "a^2+2ab+b^2", ["(a+b)^2 = a^2+2ab+b^2"], ["(a-b)^2 = a^2+2ab+b^2"]),
    ("en", "1", [r"\sin^2 x + \cos^2 x = 1", "= 1"], ["2x = 1"]),
    ("en", "2x", [r"\frac{d}{dx} x^2 = 2x", "f'(x) = 2x", "x + x = 2x"], ["x + 1 = 2x"]),
    ("de", r"L=\{17\}", ["17", r"L = \{17\}", r"\{17\}"], ["x = 18", "17 oder 18"]),
    ("de", "17", [r"L = \{17\}", "𝕃 = {17}", r"\mathbb{L}=\{17\}"], [r"L=\{17; 18\}"]),
    ("fr", r"S=\{-2; 3\}", ["x = -2 ou x = 3", "3 et -2", r"\{3, -2\}"], ["x = 3", "2 et 3"]),
]
LISTS = [
    (
        "en",
        "12, 5",
        ["Height: 12 cm, Width: 5 cm", "width 5 cm and height 12 cm", "h = 12 cm, w = 5 cm", "12 apples, 5 pears"],
        ["Height = 12 cm, Width = 6 cm", "Height 12 cm", "Height 12 cm, Width 12 cm", "Height 12, Width 5, Depth 3"],
    ),
    ("en", "12,5", ["Side 1: 12, Side 2: 5", "Tom has 12 and Ann has 5"], ["Tom has 12 or 13, Ann has 5"]),
    ("de", "12.5, 5", ["Höhe 12,5 cm, Breite 5 cm", "Höhe: 12,5 cm; Breite: 5 cm"], ["Höhe 12 cm, Breite 5 cm"]),
    ("fr", "12, 5", ["longueur = 12 m et largeur = 5 m"], ["longueur = 12 m et largeur = -5 m"]),
    ("zh", "12, 5", ["长12厘米，宽5厘米", "长：12，宽：5"], ["长12厘米，宽6厘米"]),
    ("ja", "12, 5", ["縦12cm、横5cm"], []),
    ("ru", "12, 5", ["высота 12 см, ширина 5 см"], ["высота 12 см, ширина 5 тысяч"]),
    ("es", "(12, 5)", ["alto 12 cm, ancho 5 cm"], ["alto 5 cm, ancho 12 cm"]),
    ("en", r"2\sqrt2, \pi", [r"Side = \sqrt{8}, Area = \pi"], [r"Side = \sqrt{2}, Area = \pi"]),
    ("de", "Height = 12, Width = 5", ["Höhe = 12, Breite = 5", "width = 5, height = 12"], ["Height = 5, Width = 12"]),
]
NOTATION = [
    (
        "en",
        "(x+1)(x-4)",
        [r"\Bigl(x+1\Bigr)\Bigg(x-4\Bigg)", r"\biggl(x-4\biggr)(x+1)"],
        [r"\big(x+1\big)\big(x+4\big)"],
    ),
    ("en", r"\Big[1, 3\Big)", ["[1,3)", r"\bigl[1,3\bigr)", r"\lbrack 1,3)"], [r"\big(1,3\big)"]),
    ("en", "|x|", [r"\lvert x \rvert", r"\big|x\big|"], []),
    ("en", r"\frac{4}{11}", ["(4)/11", "4/(11)", "{4}/{11}", "4÷11", r"\big(4\big)/\big(11\big)"], ["(11)/(4)"]),
    ("en", "-4/11", ["(-4)/(11)", "-(4)/(11)", "(4)/(-11)", "-(4/11)"], ["(4)/(11)"]),
    ("en", "4", ["(8)/(2)"], ["(4)/(11)", "-(4)", "∛4", "∜4", "⌊4/3⌋", "4ⁿ", "sin4"]),
    ("en", r"2\sin\alpha\cos\beta", ["2sinαcosβ", "2·sin α·cos β", "2 sin(α) cos(β)"], ["2sinβcosα"]),
    ("zh", "tanφ", [r"\tan\varphi", r"\tan \phi", "答案是tanφ"], [r"\tan\theta", "cotφ"]),
    ("en", r"\sin x", ["sinx"], ["cosx"]),
    ("en", r"\alpha+\beta", ["β+α"], ["α-β"]),
    ("en", r"2\omega", ["2ω"], ["2"]),
    ("en", r"\mathbb{Z}", ["ℤ"], ["ℝ", "ℕ"]),
    ("en", r"x \in \mathbb{R}", ["x∈ℝ"], []),
    ("en", r"\mathbb{R} \setminus \{0\}", ["ℝ∖{0}"], []),
    ("en", r"\emptyset", ["∅", r"\varnothing"], ["0"]),
    ("en", "2", ["∜16", "∛8", "∛(4+4)", "³√8", "⁵√32"], ["∛2", "∜8"]),
    ("en", r"2\sqrt[3]{2}", ["∛16", "2∛2"], ["2√2"]),
    ("en", "2^{n+1}", ["2ⁿ⁺¹", "2⋅2ⁿ"], ["2ⁿ"]),
    ("en", "e^x", ["eˣ"], []),
    ("en", "1.5", ["√2.25"], []),
    ("en", r"\log_2 3", ["log₂3"], []),
]
HEDGES = [
    (
        "zh",
        "6",
        ["也许是6个", "三个人一共6个"],
        ["可能是四个，可能是6个", "要么四个要么6个", "不是四个就是6个", "或许五个，或许6个", "6个，也可能是四个"],
    ),
    ("ja", "6", ["たぶん6個"], ["四個かもしれないし、6個かもしれない", "四個それとも6個"]),
    (
        "en",
        "6",
        ["Maybe 6", "It is perhaps 6", "6 (six)", "6 boys or girls", "more or less 6"],
        [
            "four or 6",
            "6 or four",
            "maybe four, maybe 6",
            "6, perhaps seven",
            r"\boxed{4}, maybe \boxed{6}",
            "6 or more",
        ],
    ),
    ("de", "6", ["vielleicht 6"], ["vier oder 6", "vielleicht vier, vielleicht 6", r"\boxed{4}, vielleicht \boxed{6}"]),
    ("fr", "6", [], ["quatre ou 6", "6, peut-être quatre"]),
    ("ru", "6", [], ["либо четыре, либо 6", "6 или семь"]),
    ("ko", "6", [], ["다섯 아니면 6"]),
    ("zu", "6", [], [r"\boxed{4} noma \boxed{6}"]),
]
LABELS = [
    (
        "zh",
        "18",
        ["星期五：18", "第3天：18", "第三天：18个", "答案——18", "三月份：18元"],
        ["周三：19", "结果——-18", "17或：18"],
    ),
    ("zh", "-18", ["周三：-18", "结果——-18", "结果是-18"], ["结果——18"]),
    ("zh", "3", [], ["周三：18"]),
    ("en", "18", ["Day 3: 18", "Total after 2 weeks: 18"], ["at 3:18", "Maybe 17: 18"]),
    ("ja", "3", ["1週間3日", "1日3回", "1か月3冊"], ["1時間3分", "1年3か月"]),
    ("zh", "3", ["1天3小时", "一天3小时"], []),
    ("ko", "3", ["1일 3시간"], []),
]
# Language, a number with a scale word, and its value.
SCALES = [
    *(("am", "5 ሚሊየን ብር", 5e6), ("am", "5 መቶ", 500), ("rw", "miliyoni 5", 5e6), ("rw", "amafaranga ibihumbi 5", 5e3)),
    *(("zu", "izigidi ezi-5", 5e6), ("zu", "izinkulungwane ezingu-5", 5e3), ("xh", "amawaka ama-5", 5e3)),
    *(("sn", "zviuru 5", 5e3), ("sn", "mamiriyoni 5", 5e6), ("st", "dikete tse 5", 5e3), ("ln", "nkóto 5", 5e3)),
    *(("lg", "emitwalo 5", 5e4), ("lg", "obukadde 5", 5e6), ("wo", "5 junni", 5e3), ("om", "kuma 5", 5e3)),
    *(("ha", "dubu 5", 5e3), ("ig", "puku 5", 5e3), ("ee", "akpe 5", 5e3), ("ak", "mpem 5", 5e3)),
    *(("yo", "ẹgbẹ̀rún 5", 5e3), ("sw", "mia 5", 500), ("sw", "milioni 5 na elfu 200", 5.2e6), ("en", "5 hundred", 500)),
    *(("bn", "৫ মিলিয়ন", 5e6), ("hi", "5 मिलियन", 5e6), ("vi", "5 vạn", 5e4), ("id", "5 milyar", 5e9)),
]
FURTHER = [
    ("en", "x=3, y=7", [r"\begin{cases} x=3 \\ y=7 \end{cases}", r"x=3 \quad y=7"], ["a=3, b=7", "[7, 3]"]),
    ("en", "12, 5", ["a) 12 b) 5", "(a) 12, (b) 5", "12 cm, 5 cm", "Height: 12 cm Width: 5 cm"], ["from 12 to 5"]),
    ("th", "12, 5", ["สูง 12 ซม. กว้าง 5 ซม."], []),
    ("en", "-3", ["∛-27", "∛(-27)"], ["∛27"]),
    ("en", r"\frac{\pi}{2}", ["½π"], ["¼π"]),
    ("es", r"\sin\theta", ["senθ"], ["tgθ"]),
    ("zh", "6", ["周三 6", "结果--6"], ["四个？6个？", "大概四个，大概6个", "四个吧，也可以是6个"]),
    ("en", "6", [], ["6 apples or four", "could be four, could be 6"]),
]
KINDS = [*FURTHER, *CHOICES, *UNKNOWNS, *IDENTITIES, *LISTS, *NOTATION, *HEDGES, *LABELS]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["response"].rpartition("####")[2])
def test_labelled_cases(case):
    result = grade(case["response"], case["answer"], asked=case["language"])
    assert (result.correct, result.format) == (case["correct"], case["format"])


@pytest.mark.parametrize(("language", "gold", "right", "wrong"), KINDS, ids=[f"{row[0]} {row[1]}" for row in KINDS])
def test_each_kind(language, gold, right, wrong):
    results = {answer: grade(f"#### {answer}", gold, asked=language) for answer in right + wrong}
    assert not [answer for answer, result in results.items() if result.failed or result.correct != (answer in right)]


def test_boxes_that_offer_a_choice_do_not_name_two_unknowns():
    assert grade(r"So \boxed{3} and \boxed{7}", "x=3, y=7").correct
    assert not grade(r"So \boxed{3} or \boxed{7}", "x=3, y=7").correct


@pytest.mark.parametrize(("language", "answer", "value"), SCALES)
def test_a_scale_word_that_cldr_lacks_counts(language, answer, value):
    assert grade(f"#### {answer}", str(int(value)), asked=language).correct
    assert not grade(f"#### {answer}", "5", asked=language).correct
