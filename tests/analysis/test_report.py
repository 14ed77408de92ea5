import base64
import csv
import json
import re
import shutil
import subprocess
import sys

import pytest
from playwright.sync_api import sync_playwright

from megatron_polygrpo.analysis.history import read_metrics
from megatron_polygrpo.analysis.looks import language_look
from megatron_polygrpo.base.languages import BENCHMARK_LANGUAGES
from megatron_polygrpo.base.run_folder import RunFolder
from megatron_polygrpo.cli import main
from megatron_polygrpo.evaluation.tables import Table, save_tables
from megatron_polygrpo.grading.language_id import LanguageDetector
from tests.detector import ENGLISH, GERMAN, LID_176
from tests.evaluation.folders import graded, write_evaluation, write_lines
from tests.sglang_envs import unavailable

# Model-written.
SCRIPTS = {
    "th": "เป็ดออกไข่วันละ 16 ฟอง ดังนั้นจึงเหลือไข่ 9 ฟอง ",
    "bn": "হাঁসগুলি প্রতিদিন ১৬টি ডিম পাড়ে, তাই ৯টি ডিম বাকি থাকে। ",
    "te": "బాతులు రోజుకు 16 గుడ్లు పెడతాయి, కాబట్టి 9 గుడ్లు మిగులుతాయి. ",
    "ar": "تضع البطات 16 بيضة كل يوم، لذلك تبقى 9 بيضات. ",
    "zh": "鸭子每天下16个蛋，所以还剩9个蛋。",
}
FONTS = {"th": "Thai", "bn": "Bengali", "te": "Telugu", "ar": "Arabic", "zh": "CJK SC"}
MARKUP = [
    "</script><script>document.title = 'ran'</script><!--",
    "<img src=x onerror=\"document.title = 'ran'\"><b>bold</b> &amp; {{ 7 * 7 }}",
    "=1+1",
    " @SUM(A1)",
    '-2, "quoted"\nnext line',
]
VALIDATED = ["validation/lenient", "validation/strict", "validation/lenient/de", "validation/lenient/th"]


def rollout(step, group, language, text, reward):
    row = {"step": step, "group": group, "question": text[:60], "question_language": "de", "answer": "9"}
    row |= {"language": language, "written_in": language, "response": text, "extracted": "9", "correct": reward > 1}
    row |= {"format": True, "truncated": False, "rewards": {"accuracy": reward - 1, "format": 1}}
    return row | {"reward": reward, "advantage": reward - 1.4}


def write_run(run, steps):
    """The first step's first two groups are SCRIPTS and MARKUP."""
    metrics = []
    for step in range(1, steps + 1):
        late = step / steps
        figures = dict.fromkeys(["accuracy", "format", "truncated", "too_short", "tied", "kl"], late)
        figures |= {"reward": 2 * late, "entropy": 1 - late / 2, "response_length": 300}
        figures |= {f"{name}/{code}": value for name, value in figures.items() for code in ("free", *SCRIPTS)}
        figures |= {"lr": 1e-6 * late, "grad_norm": 9 if step == 300 else step % 2, "sampler_gap": 0.01}
        figures |= {"seconds/step": 40, "seconds/sample": 30, "seconds/learn": 9, "seconds/publish": 1}
        figures |= {f"written_in/free/{code}": (1 - late) / 5 for code in SCRIPTS} | {"written_in/free/en": late}
        figures |= {f"written_in/{name}": 1 - late for name in ("as_asked", "as_question", "code_switched")}
        scores = dict.fromkeys(["eval/mgsm/strict/all", *VALIDATED], late) if step % 50 == 0 else {}
        metrics.append({"step": step, **figures, **scores})
        rows = [
            rollout(step, group, code, MARKUP[n] if (step, group) == (1, 1) else text * 15, 1 + n % 2)
            for group in range(8)
            for n, (code, text) in enumerate(SCRIPTS.items())
        ]
        write_lines(run / "rollouts" / f"step-{step:06}.jsonl", rows)
    write_lines(run / "metrics.jsonl", metrics)
    write_lines(run / "validation" / "step-000000" / "scores.json", [dict.fromkeys(VALIDATED, 0.25)])
    settings = {"model.path": MARKUP[1], "train.lr": 2e-6, "cluster.setup": ["export TOKEN=secret"]}
    (run / "run.json").write_text(json.dumps({"settings": settings}))
    return run


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    run, control = write_run(folder / "<i>run $1 $2", 700), write_run(folder / "ควบคุม", 3)
    write_evaluation(run / "eval" / "step-000700", graded("mgsm", 20, en=15, th=5), model=MARKUP[0])
    with (run / "metrics.jsonl").open("a") as live:
        live.write('{"step": 701, "rew')
    main(["report", str(run), "--against", f"_ควบคุม 中文={control}"])
    return run / "report.html"


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        unavailable("needs Debian's chromium, fonts-noto-core and fonts-noto-cjk")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def page(browser, report):
    page, trouble = browser.new_page(viewport={"width": 1400, "height": 900}), []
    page.on("pageerror", lambda error: trouble.append(error))
    page.on("request", lambda request: request.url.startswith("data:") or trouble.append(request.url))
    page.goto(report.as_uri())
    yield page
    assert trouble == [report.as_uri()]
    page.close()


def drawing(page, title):
    source = page.get_by_alt_text(title).first.get_attribute("src")
    return base64.b64decode(source.partition(",")[2]).decode()


def test_a_700_step_report_is_small_and_draws_one_group_at_a_time(page, report):
    assert report.stat().st_size < 5e6
    assert page.locator("article").count() == len(SCRIPTS)


def test_the_plots_are_there_and_drawn(page):
    titles = page.locator("figcaption").all_inner_texts()
    wanted = ["Policy entropy", "language of free responses", "Code-switched", "mgsm, strict", "Held-out lenient"]
    wanted += ["Learning rate", "Gradient norm", "Sampler gap", "A step's time"]
    assert all(any(part in title for title in titles) for part in wanted)
    assert page.evaluate("[...document.images].every((image) => image.naturalWidth > 100)")


def test_plots_fill_the_page_and_each_is_a_pdf_with_its_unit(page, report):
    boxes = [image.bounding_box() for image in page.locator("figure img").all()]
    assert 1350 < max(box["x"] + box["width"] for box in boxes) <= 1400
    files = list((report.parent / "plots").iterdir())
    assert len(files) == len(boxes) and all(path.read_bytes().startswith(b"%PDF") for path in files)
    texts = re.findall(r">([^<>]+)</text>", drawing(page, "Truncated"))
    assert {"Step (moving mean of 17)", "Truncated (%)", "100", "&lt;i&gt;run $1 $2", "_ควบคุม 中文"} <= set(texts)


def test_it_opens_with_what_was_run_and_how_it_came_out(page, report):
    summary = page.locator("section").first
    assert summary.locator("dd").all_inner_texts()[:3] == [
        *(MARKUP[1], "2e-06", "To step 700, not finished. The steps took 7.8 hours.")
    ]
    rows = [line.split("\t")[-3:] for line in summary.locator("tr").all_inner_texts()]
    assert ["held-out lenient accuracy (%)", "25.0", "100.0"] in rows and [
        "training accuracy (%)",
        "5.1",
        "95.1",
    ] in rows
    assert "secret" not in report.read_text()
    assert "| 40 | 75.0 | 22.5 | 2.5 |" in (report.parent / "tables" / "time.md").read_text()


def test_a_language_has_one_colour_and_series_differ_by_more(page):
    for title in ("Held-out accuracy by language", "The language of free responses"):
        assert all(
            language_look(code).colour in drawing(page, title) for code in (["th", "de"] if "Held" in title else ["th"])
        )
    looks = [language_look(code) for code in (*BENCHMARK_LANGUAGES, "yo", "am", "other", "none")]
    assert len({look.colour for look in looks}) == len({look[1:] for look in looks}) == len(looks)
    assert "stroke-dasharray" in drawing(page, "Reward") and "<pattern" in drawing(page, "A step's time")


def test_validation_begins_before_the_first_step(report):
    scores = read_metrics(RunFolder(report.parent), None)["validation/lenient"].dropna()
    assert (scores[0], scores[700], len(scores)) == (0.25, 1, 15)


def test_a_group_stands_side_by_side_in_its_own_scripts(page):
    cards = page.locator("article").all()
    assert len({card.bounding_box()["y"] for card in cards}) == 1
    headings = ["th: reward 1", "bn: reward 2", "te: reward 1", "ar: reward 2", "zh: reward 1"]
    assert page.locator("article h3").all_inner_texts() == headings
    assert [card.locator(".text").get_attribute("lang") for card in cards] == list(SCRIPTS)


@pytest.mark.parametrize("code", FONTS)
def test_a_script_is_drawn_in_its_own_font(page, code):
    installed = subprocess.check_output(["fc-list", ":", "family"], text=True) if shutil.which("fc-list") else ""
    if not re.search(f"Noto Sans {FONTS[code]}", installed):
        unavailable("needs Debian's fontconfig, fonts-noto-core and fonts-noto-cjk")
    tools = page.context.new_cdp_session(page)
    root = tools.send("DOM.getDocument")["root"]["nodeId"]
    tools.send("CSS.enable")
    node = tools.send("DOM.querySelector", {"nodeId": root, "selector": f"article [lang={code}]"})["nodeId"]
    used = [each["familyName"] for each in tools.send("CSS.getPlatformFontsForNode", {"nodeId": node})["fonts"]]
    # DejaVu Sans, the usual default, has Arabic too.
    assert any(FONTS[code] in name or (code == "ar" and "DejaVu" in name) for name in used), used


def test_markup_stays_text(page, report):
    page.click("#next")
    assert page.locator("article .text").all_text_contents() == MARKUP
    assert page.title() == page.inner_text("h1") == str(report.parent)
    assert not page.locator("b, i, article img").count()
    for _ in range(2):
        page.click("#previous")
    assert page.input_value("#shelf") == "step 700"


def test_formulas_stay_text_in_a_spreadsheet_and_markup_in_markdown(report, tmp_path):
    with (report.parent / "tables" / "responses.csv").open(encoding="utf-8-sig", newline="") as file:
        texts = [row["response"] for row in csv.DictReader(file)]
    assert texts[0] == SCRIPTS["th"] * 15
    assert texts[5:10] == [*MARKUP[:2], *(f"'{text}" for text in MARKUP[2:])]
    save_tables([Table("t", "T", [{"text": "a|<b>\n[c](d)", "change": -1.5}])], tmp_path)
    assert (tmp_path / "t.md").read_text().splitlines()[4] == r"| a\|\<b\><br>[c]\(d) | -1.5 |"
    assert (tmp_path / "t.csv").read_text().endswith(",-1.5\n")


def test_drift_and_switching_are_found_afterwards_with_a_detector(tmp_path):
    for step, texts in enumerate([[GERMAN, f"{GERMAN}\n{GERMAN}\n{ENGLISH}"], [ENGLISH, ENGLISH]], 1):
        rows = [rollout(step, group, None, text, 1) for group, text in enumerate(texts * 5)]
        write_lines(tmp_path / "rollouts" / f"step-{step:06}.jsonl", rows)
    write_lines(tmp_path / "metrics.jsonl", [{"step": 1, "reward": 1}, {"step": 2, "reward": 1}])
    metrics = read_metrics(RunFolder(tmp_path), LanguageDetector(LID_176)).fillna(0)
    assert metrics["written_in/free/de"].tolist() == [1, 0]
    assert metrics["written_in/code_switched"].tolist() == [0.5, 0]


def test_compare_and_report_need_no_torch(tmp_path):
    a, b = (str(write_evaluation(tmp_path / name, graded("mgsm", 9, en=n))) for name, n in (("a", 2), ("b", 5)))
    calls = "".join(f"main({json.dumps(words)}); " for words in (["compare", a, b], ["report", a]))
    code = f"import sys; from megatron_polygrpo.cli import main; {calls}assert 'torch' not in sys.modules"
    assert "33.3 [" in subprocess.check_output([sys.executable, "-c", code], text=True)
