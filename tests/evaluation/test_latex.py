"""Every kind of table is compiled by a real TeX."""

import random
import re
import shutil
import subprocess

import pytest

from megatron_polygrpo.analysis.comparison import Comparison
from megatron_polygrpo.analysis.names import Labelled
from megatron_polygrpo.evaluation import latex
from megatron_polygrpo.evaluation.benchmark_tables import benchmark_tables
from megatron_polygrpo.evaluation.benchmarks import HUB
from megatron_polygrpo.evaluation.measures import measure_tables
from megatron_polygrpo.evaluation.scores import Scores
from megatron_polygrpo.evaluation.statistics import Estimate
from megatron_polygrpo.evaluation.tables import Best, Table, save_tables
from megatron_polygrpo.evaluation.thinking import thinking_tables
from tests.evaluation.folders import graded, response, write_evaluation

LANGUAGES = HUB["polymath-low"][1].split()
# Model-written.
LABELS = ["基线模型 v2", "ควบคุม", "نموذج 2 أساسي", "পরীক্ষা", "తెలుగు", "Модель $1", "Tiếng Việt", "한국어 🙂", "ሞዴል"]
LABELS += ["[a]_b & 5% \\input{x} #~^<", "W" * 90, "很长的名字" * 12, "a\x00\x7f\u202eb\U0010fffd", '"Größe" ?`']


def random_tables():
    rng = random.Random(0)
    native = re.findall(f"[{latex._NATIVE}]", "".join(map(chr, range(0x2100))))
    for number in range(12):
        alphabet = rng.choice([native, "MWm@%&", "il. ", "".join(LABELS), rng.sample(native, 2)])
        names = ["".join(rng.choices(alphabet, k=rng.randint(1, 40))) for _ in range(rng.randint(2, 12))]
        keys = rng.randint(0, len(names))
        rows = [
            {name: "".join(rng.choices(alphabet, k=rng.randint(0, 30))) for name in names[:keys]}
            | {name: rng.choice([Best(1), Best(-1, -1, -1), Estimate(0.5), 10**9, 1e-9]) for name in names[keys:]}
            for _ in range(rng.choice([1, 3, 50] if alphabet != "".join(LABELS) else [2]))
        ]
        yield Table(f"random-{number}", names[0], rows)


@pytest.fixture(scope="module")
def tables(tmp_path_factory):
    if not shutil.which("pdflatex"):
        pytest.skip("needs a TeX with booktabs, such as Debian's texlive-latex-recommended")
    folder = tmp_path_factory.mktemp("latex")
    given = []
    for place, label in enumerate(LABELS):
        rows = graded("polymath-medium", 3, **{code: (n + place) % 4 for n, code in enumerate(LANGUAGES)})
        given.append(Labelled(write_evaluation(folder / str(place), rows), label))
    rows = [
        row
        for name in ("mgsm", "math500", "polymath-medium", "xcsqa")
        for row in graded(name, 2, **dict.fromkeys(LANGUAGES, 1))
    ]
    many = Scores(write_evaluation(folder / "many", rows))
    rows = [
        response("mgsm", n, code, n == 0 or (n == 1 and asked == code), condition="matrix", language=asked)
        for n in range(3)
        for code in LANGUAGES
        for asked in (*LANGUAGES, None)
    ]
    thinking = thinking_tables(Scores(write_evaluation(folder / "think", rows, kind="think")))
    made = [*Comparison(given).tables()[-4:], *Comparison(given[:5]).gains()[:1], *benchmark_tables(many), *thinking]
    save_tables([*made, *measure_tables(many), *random_tables()], folder / "tables")
    return folder / "tables"


@pytest.mark.parametrize(("engine", "size"), [("pdflatex", 10), ("pdflatex", 12), ("xelatex", 11), ("lualatex", 10)])
def test_every_table_compiles_and_fits_an_articles_page(tables, tmp_path, engine, size):
    if not shutil.which(engine):
        pytest.skip(f"needs {engine}")
    inputs = [f"\\input{{{path}}}\\clearpage" for path in sorted(tables.glob("*.tex"))]
    floating = f"\\begin{{table}}\\centering\\input{{{tables}/matrix-strict}}\\caption{{A}}\\end{{table}}"
    opening = f"\\documentclass[{size}pt]{{article}}\\usepackage{{booktabs}}\\begin{{document}}"
    (tmp_path / "paper.tex").write_text("\n".join([opening, *inputs, floating, "\\end{document}"]))
    result = subprocess.run([engine, "-interaction=batchmode", "paper"], cwd=tmp_path, capture_output=True)
    log = (tmp_path / "paper.log").read_text(errors="replace")
    assert not re.findall(r"(?m)^(?:!|Overfull|Missing character|.*Float too large).*", log)
    assert result.returncode == 0 and len(inputs) > 25


def test_a_wide_table_keeps_every_cell_and_repeats_its_names(tmp_path):
    rows = [{"model": name} | {code: Estimate(n / 100) for n, code in enumerate(LANGUAGES)} for name in ("a" * 20, "b")]
    save_tables([Table("t", "T", rows)], tmp_path)
    lines = [line.removesuffix(r" \\").split(" & ") for line in (tmp_path / "t.tex").read_text().splitlines()]
    panels = [cells[1:] for cells in lines if cells[0] == "b"]
    assert len(panels) == 2 and sum(panels, []) == [f"{n}.0" for n in range(18)]
