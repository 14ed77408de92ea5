"""The import rules of docs/architecture.md."""

import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

import megatron_polygrpo

PACKAGE = Path(megatron_polygrpo.__file__).parent
FOLDERS = {path.parent.name for path in PACKAGE.glob("*/__init__.py")} - {"conf"}
ROOT = Path(__file__).parents[1]
LAYERS = re.findall(r"(?m)^\| `(\w+)/` \|", (ROOT / "docs" / "architecture.md").read_text())


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def importers(*prefix):
    """The folders, or top-level files, that import anything under the prefix."""
    return {
        path.relative_to(PACKAGE).parts[0]
        for path in PACKAGE.rglob("*.py")
        if any(tuple(name[: len(prefix)]) == prefix for name in imports(path))
    }


def modules():
    """Each module of the package, with those that it imports, inside functions too."""
    paths = {".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")}
    return {
        module: {".".join(name[:end]) for name in imports(path) for end in (-1, None)} & paths.keys()
        for module, path in paths.items()
    }


def test_each_folder_imports_only_those_above_it_in_the_docs():
    assert set(LAYERS) == FOLDERS
    for place, folder in enumerate(LAYERS):
        assert not importers("megatron_polygrpo", folder) & set(LAYERS[:place]), folder


def test_no_files_import_each_other():
    graph = modules()
    assert "megatron_polygrpo.base.errors" in graph["megatron_polygrpo.cli"]
    graphlib.TopologicalSorter(graph).prepare()


def test_the_tests_mirror_the_folders_and_the_tools_do_not_import_them():
    assert {path.parent.name for path in ROOT.glob("tests/*/test_*.py")} <= {*FOLDERS, "gpu"}
    assert not [path for path in ROOT.glob("tools/**/*.py") if any(name[0] == "tests" for name in imports(path))]


def test_every_public_class_says_what_it_is_for():
    trees = [ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")]
    classes = [node for tree in trees for node in tree.body if isinstance(node, ast.ClassDef)]
    assert [node.name for node in classes if not (node.name.startswith("_") or ast.get_docstring(node))] == []


def test_only_the_learner_imports_megatron():
    assert importers("megatron") == {"learner"}


def test_nothing_imports_the_commands_or_the_tests():
    assert importers("megatron_polygrpo", "commands") == {"commands", "cli.py"}
    assert not importers("tests")


@pytest.mark.parametrize(
    ("command", "status"),
    [
        ("--help", 0),
        ("train {toy} train.stepz=1", 2),
        ("train {toy} parallel.tp=3", 2),
        ("eval {toy.parent}/model eval.limt=1", 2),
        ("think {toy.parent}/model eval.limt=1", 2),
        ("study {toy} train.stepz=1", 2),
        ("plan {toy}", 0),
        ("status {toy.parent}", 2),
        ("submit {toy} --dry-run", 0),
        ("data {toy.parent}/problems.jsonl", 0),
        ("score {answers}", 0),
    ],
)
def test_a_command_that_needs_no_model_does_not_import_torch(toy, tmp_path, command, status):
    words = [word.format(toy=toy, answers=Path(__file__).parent / "grading/answers.jsonl") for word in command.split()]
    program = [sys.executable, "-X", "importtime", "-m", "megatron_polygrpo", *words]
    result = subprocess.run(program, capture_output=True, text=True, cwd=tmp_path)
    loaded = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == status and "megatron_polygrpo.cli" in loaded and "torch" not in loaded


def test_every_folder_of_source_is_a_package_and_so_is_in_the_wheel():
    sources = (Path(__file__).parents[1] / "megatron_polygrpo").rglob("*.py")
    assert not [source for source in sources if not source.with_name("__init__.py").exists()]
