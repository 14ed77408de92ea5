"""Compares formulas with math-verify, in worker processes that a hard one cannot outlast.

math-verify's own time limit is an alarm signal: it works on the main thread only, and not inside a long multiplication.
"""

import atexit
import json
import os
import subprocess
import sys
import threading
import unicodedata
from functools import lru_cache
from pathlib import Path

import regex

from megatron_polygrpo.base.errors import RunError

CPU_SECONDS = 3.0
MEMORY_BYTES = 2**30
WORKERS = 4
_SLOTS = threading.BoundedSemaphore(WORKERS)

_COMMANDS = {
    "∞": "infty",
    "×": "times",
    "·": "cdot",
    "±": "pm",
    "∓": "mp",
    "≤": "le",
    "≥": "ge",
    "≠": "ne",
    "∪": "cup",
    "∩": "cap",
    "∈": "in",
    "∉": "notin",
    "∖": "setminus",
    "⊂": "subset",
    "⊆": "subseteq",
    "∅": "emptyset",
    "⌊": "lfloor",
    "⌋": "rfloor",
    "⌈": "lceil",
    "⌉": "rceil",
    "⟨": "langle",
    "⟩": "rangle",
    "∠": "angle",
    "λ": "lambda",
    "Δ": "Delta",
    "Ω": "Omega",
    **{letter: unicodedata.name(letter).split()[-1].lower() for letter in "αβγδεζηθκμνξπρστφχψω"},
}
_LATEX = str.maketrans({sign: rf"\{name} " for sign, name in _COMMANDS.items()} | {"÷": "/", "°": r"^\circ "})
# math-verify would read sin x · cos x as the sine of a product.
_FACTOR = regex.compile(r"(\\(?:sin|cos|tan|cot|ln)) +([a-z]|\\[a-z]++) *(?=\*|\\cdot|\\times)")
_NEGATIVE_CUBE_ROOT = regex.compile(r"\\sqrt\[3\]\{-([\d.]+)\}")  # SymPy takes a complex root
_VARIANT = regex.compile(r"\\var(?=phi|theta|epsilon)")
_ROOT = regex.compile(r"(?:√|(?<![\\a-z])sqrt) ?(?:(\(((?:[^()]++|(?1))*+)\))|(\d+(?:\.\d+)?|\w))")
_EXPONENT = regex.compile(r"^(-?[\d.]+)[eE](-\d\d|-[4-9])$")  # 2e-1 may mean Euler's number
_BARE_COMMAND = regex.compile(r"(?<![\\a-zA-Z{])(pi\b|(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?|log|ln)(?=[a-z]?(?![a-z]))")


class _Worker:
    def __init__(self) -> None:
        lifeline, self._lifeline = os.pipe()
        script = Path(__file__).with_name("symbolic_worker.py")
        self._process = subprocess.Popen(
            [sys.executable, "-P", script, str(lifeline), str(CPU_SECONDS), str(MEMORY_BYTES)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            pass_fds=[lifeline],
            start_new_session=True,  # Ctrl-C is the parent's to handle
        )
        os.close(lifeline)
        # Without this check, a broken installation would mark every formula wrong.
        if not self.compare("x+x", "2x"):
            self.stop()
            raise RunError("math-verify did not start, so formulas cannot be graded. Its own error is above.")

    def compare(self, gold: str, answer: str) -> bool | None:
        assert self._process.stdin and self._process.stdout
        try:
            self._process.stdin.write(json.dumps([gold, answer]).encode() + b"\n")
        except BrokenPipeError:
            return None
        return json.loads(self._process.stdout.readline() or "null")

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def stop(self) -> None:
        self._process.kill()
        self._process.communicate()
        os.close(self._lifeline)


_idle: list[_Worker] = []
os.register_at_fork(after_in_child=_idle.clear)


@atexit.register
def stop_workers() -> None:
    while _idle:
        _idle.pop().stop()


def _take_worker() -> _Worker:
    try:
        while not (worker := _idle.pop()).is_alive():
            worker.stop()
    except IndexError:
        return _Worker()
    return worker


@lru_cache(maxsize=4096)
def equivalent(gold: str, answer: str) -> bool | None:
    """Whether two formulas are equal, or None where finding out takes too much time or memory."""
    with _SLOTS:
        worker = _take_worker()
        verdict = worker.compare(as_latex(gold), as_latex(answer))
        if verdict is None:
            worker.stop()
        else:
            _idle.append(worker)
        return verdict


def as_latex(formula: str) -> str:
    formula = _ROOT.sub(r"\\sqrt{\2\3}", _EXPONENT.sub(r"\1\\times10^{\2}", formula).replace("**", "^"))
    formula = _NEGATIVE_CUBE_ROOT.sub(r"(-\\sqrt[3]{\1})", formula)
    formula = _VARIANT.sub(r"\\", formula).replace("\\varnothing", "\\emptyset")
    formula = _BARE_COMMAND.sub(r"\\\1 ", formula).translate(_LATEX)
    return _FACTOR.sub(r"\1(\2)", formula)
