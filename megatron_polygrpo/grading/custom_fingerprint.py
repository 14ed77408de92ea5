"""Tells whether the code of users' rewards has changed, whichever Python reads it."""

import ast
import hashlib
import site
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib.util import find_spec, resolve_name
from pathlib import Path

_LIBRARY_FOLDERS = (*site.getsitepackages(), site.getusersitepackages())


def custom_fingerprint(rewards: Mapping[str, Callable[..., object]]) -> str:
    """Of each function's name, its file's code, and that of the user's modules which that imports, however deep.

    Files may move, and their comments, quotes and spacing may change.
    """
    digest = hashlib.sha256()
    for entry, function in rewards.items():
        source, _, name = entry.strip().rpartition(":")
        home = str(getattr(function, "__module__", ""))
        digest.update(repr((name, sorted(map(_code_digest, _reachable_code(source, home))))).encode())
    return digest.hexdigest()


def _reachable_code(source: str, home: str) -> Iterator[ast.Module]:
    """An installed library is left out, unless the reward is a part of it. `home` is the module that defines it."""
    own_packages = {home.partition(".")[0]}
    names = [home]
    files: list[tuple[Path, str]] = []  # each with its package
    if source.endswith(".py"):
        files.append((Path(source).expanduser(), ""))
    else:
        names.append(source)
        own_packages.add(source.partition(".")[0])
    seen: set[Path] = set()
    while names or files:
        if names:
            files += _module_files(names.pop(), own_packages)
            continue
        path, package = files.pop()
        if path.resolve() not in seen:
            seen.add(path.resolve())
            try:
                tree = ast.parse(path.read_bytes())
            except SyntaxError:  # in a module that is named but never imported, since the reward did load
                continue
            names += _imported_names(tree, package)
            yield tree


def _module_files(name: str, own_packages: set[str]) -> Iterator[tuple[Path, str]]:
    """Those that importing the name would run, found without running them."""
    top, *inner = name.split(".")
    if top in ("", __name__.partition(".")[0], "__main__") or top in sys.stdlib_module_names:
        return
    try:
        spec = find_spec(top)
    except ValueError:  # a module that was made by hand has no file
        return
    if spec is None:
        return
    stems = [Path(folder) for folder in spec.submodule_search_locations or [str(spec.origin).removesuffix(".py")]]
    for stem in stems:
        if top not in own_packages and any(stem.is_relative_to(folder) for folder in _LIBRARY_FOLDERS):
            continue
        for depth in range(len(inner) + 1):
            path = stem.joinpath(*inner[:depth])
            parts = [top, *inner[:depth]]
            if (path / "__init__.py").is_file():
                yield path / "__init__.py", ".".join(parts)
            elif Path(f"{path}.py").is_file():
                yield Path(f"{path}.py"), ".".join(parts[:-1])


def _imported_names(tree: ast.Module, package: str) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            try:
                module = resolve_name("." * node.level + (node.module or ""), package)
            except ImportError:
                continue
            yield from (f"{module}.{alias.name}" for alias in node.names)


def _code_digest(tree: ast.Module) -> str:
    """A field that a later Python adds is empty in code that does not use it, so empty ones are left out."""

    def outline(value: object) -> object:
        if isinstance(value, list):
            return [outline(item) for item in value]
        return type(value).__name__ if isinstance(value, ast.AST) else value

    digest = hashlib.sha256()
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant):
            digest.update(ascii([node.value]).encode())
        else:
            digest.update(ascii([(field, outline(value)) for field, value in ast.iter_fields(node) if value]).encode())
    return digest.hexdigest()


def format_2_fingerprints(entries: Sequence[str]) -> set[str]:
    """What format 2 may have stored: the hash of each reward's own file, as some Python 3.12 unparsed it."""
    as_later = hashlib.sha256()
    as_early = hashlib.sha256()
    for source, _, name in (entry.strip().rpartition(":") for entry in entries):
        spec = None if source.endswith(".py") else find_spec(source)
        path = Path(spec.origin if spec and spec.origin else source).expanduser()
        later = early = source
        if path.suffix == ".py":
            tree = ast.parse(path.read_bytes())
            later = ast.unparse(tree)
            early = ast.unparse(_EarlyFStrings().visit(tree))
        as_later.update(repr((name, later)).encode())
        as_early.update(repr((name, early)).encode())
    return {as_later.hexdigest(), as_early.hexdigest()}


class _EarlyFStrings(ast.NodeTransformer):
    """Writes f-strings out as early releases of 3.12 did, which chose the quotes with no regard to the fields."""

    def visit_JoinedStr(self, node: ast.JoinedStr) -> ast.Name:
        blank = ast.FormattedValue(ast.Name("\0"), -1)
        blanked = [blank if isinstance(part, ast.FormattedValue) else part for part in node.values]
        fields = [self._written(part) for part in node.values if isinstance(part, ast.FormattedValue)]
        texts = ast.unparse(ast.JoinedStr(blanked)).split("{\0}")
        return ast.Name("".join(text + field for text, field in zip(texts, [*fields, ""], strict=True)))

    def _written(self, part: ast.expr) -> str:
        if isinstance(part, ast.Constant):  # in a format
            return str(part.value).replace("{", "{{").replace("}", "}}").replace("\n", "\\n")
        assert isinstance(part, ast.FormattedValue)
        field = ast.unparse(ast.FormattedValue(self.visit(part.value), part.conversion))
        if not isinstance(part.format_spec, ast.JoinedStr):
            return field
        return f"{field[:-1]}:{''.join(map(self._written, part.format_spec.values))}}}"
