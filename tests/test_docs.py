"""What the docs name exists: commands, options, settings, recipes, files and links."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

from megatron_polygrpo import cli
from megatron_polygrpo.analysis.sweep import split_values
from megatron_polygrpo.config.migration import REMOVED
from megatron_polygrpo.config.other_trainers import EQUIVALENTS
from megatron_polygrpo.config.reading import TYPES, apply_overrides
from megatron_polygrpo.config.settings import Config
from tests import guides
from tools.generate import generated

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
SETTING = re.compile(rf"(?<![\w./-])(?:{'|'.join(vars(Config()))})\.\w+")
FILE_ENDINGS = (".yaml", ".json", ".jsonl", ".py", ".md", ".bin", ".sbatch")
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def code(page):
    """Each command of a shell block, and each inline span."""
    text = page.read_text()
    blocks = "".join(body for kind, body in FENCED.findall(text) if not kind)
    return [*blocks.replace("\\\n", " ").splitlines(), *re.findall(r"`([^`]+)`", FENCED.sub("", text))]


def commands(page):
    found = (re.search(r"(?:^| )polygrpo (\w.*)", line, re.DOTALL) for line in code(page))
    return [shlex.split(match[1], comments=True) for match in found if match]


def anchors(page):
    titles = re.findall(r"^#+ (.*)", FENCED.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@each_page
def test_commands_parse_and_their_settings_apply(page, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    shutil.copy(ROOT / "launch" / "cluster.yaml", tmp_path)
    for name, content in guides.FILE.findall(page.read_text()):
        Path(name).write_text(content)
    for words in commands(page):
        assert words[0] in cli.COMMANDS
        if words[1:] and not {"N", "--help"} & set(words):  # more than a name, and no placeholder for a number
            args = vars(cli.parse(words))
            given = [args.get("config", "CONFIG"), *args.get("extras", []), *args.get("settings", [])]
            given = [word for word in given if not (word.isupper() or word.startswith("runs/"))]
            if words[0] == "sweep":
                given = [split_values(word)[0] for word in given]
            apply_overrides(Config(), given)


def test_every_command_is_shown():
    assert {words[0] for page in PAGES for words in commands(page) if words[1:]} == set(cli.COMMANDS)


@each_page
def test_settings_exist(page, tmp_path):
    named = {key for line in code(page) for key in SETTING.findall(line) if not key.endswith(FILE_ENDINGS)}
    theirs = (
        {name for row in EQUIVALENTS for name in SETTING.findall(row.verl)} if page.stem == "configuration" else set()
    )
    assert named - theirs <= TYPES.keys() | (REMOVED.keys() if page.name == "CHANGELOG.md" else set())
    for body in (body for kind, body in FENCED.findall(page.read_text()) if kind == "yaml"):
        (tmp_path / "shown.yaml").write_text(body)
        assert apply_overrides(Config(), [str(tmp_path / "shown.yaml")]) != Config()


@each_page
def test_files_and_links_exist(page):
    for line in code(page):
        for name in re.findall(r"(?<![\w./])(?:tools|tests|launch|conf|requirements|megatron_polygrpo)/[\w./-]*", line):
            assert (ROOT / name).exists()
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{name}#{anchor}"


def test_pages_that_messages_name_exist_and_the_readme_lists_every_page():
    source = "".join(path.read_text() for path in (ROOT / "megatron_polygrpo").rglob("*.py"))
    pages = {f"docs/{page.name}" for page in ROOT.glob("docs/*.md")}
    assert set(re.findall(r"docs/[\w-]+\.md", source)) <= pages
    assert set(re.findall(r"docs/[\w-]+\.md", (ROOT / "README.md").read_text())) == pages


def test_generated_files_are_current():
    for path, text in generated().items():
        assert path.read_text() == text, "run python tools/generate.py"
