"""The process behind symbolic.py: reads a pair of formulas a line, and answers true or false.

Time and orphanhood end it by signals that it does not handle, so the kernel acts even while Python is busy.
"""

import fcntl
import json
import logging
import os
import resource
import signal
import sys
from dataclasses import replace


def die_with_parent(lifeline: int) -> None:
    """Nothing is ever written to this pipe, so its only event is the parent's end closing."""
    signal.signal(signal.SIGIO, signal.SIG_DFL)
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


def die_when_out_of_memory() -> None:
    """math-verify swallows a MemoryError and answers false, which would hide the failure."""

    def on_raise(code: object, offset: int, error: BaseException) -> None:
        if isinstance(error, MemoryError):
            os._exit(1)

    tool = sys.monitoring.OPTIMIZER_ID
    sys.monitoring.use_tool_id(tool, "polygrpo")
    sys.monitoring.register_callback(tool, sys.monitoring.events.RAISE, on_raise)
    sys.monitoring.set_events(tool, sys.monitoring.events.RAISE)


def are_unequal_and_tiny(gold: list, answer: list) -> bool:
    """math-verify rounds to six decimals, so it takes any two tiny numbers for equal."""
    left, right = (getattr(parsed[0], "rhs", parsed[0]) for parsed in (gold, answer))
    if not all(getattr(side, "is_number", False) for side in (left, right)):
        return False
    left = left.evalf(30)
    right = right.evalf(30)
    if not (left.is_comparable and right.is_comparable):  # a zero that SymPy cannot prove
        return False
    size = max(abs(left), abs(right))
    return bool(size < 1e-3 and abs(left - right) > size / 10**5)


def serve(cpu_seconds: float, memory_bytes: int) -> None:
    from math_verify import LatexExtractionConfig, parse, verify

    # Its rule for units takes the m off 2m. comparison.py has already dealt with them.
    default = LatexExtractionConfig()
    latex = [
        replace(
            default, boxed_match_priority=0, normalization_config=replace(default.normalization_config, units=False)
        )
    ]

    def read(formula: str) -> list:
        return parse(rf"$\boxed{{{formula}}}$", latex, "first_match", "first_match", None, raise_on_error=True)

    logging.disable()
    verify(read("x"), read("1"), timeout_seconds=None)  # the first call loads the grammar, off the clock
    resource.setrlimit(resource.RLIMIT_DATA, (memory_bytes, memory_bytes))
    die_when_out_of_memory()
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    for line in sys.stdin:
        gold, answer = json.loads(line)
        # CPU time, so that a verdict does not depend on how busy the machine is.
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
        verdict: bool | None
        try:
            pair = read(gold), read(answer)
            verdict = bool(verify(*pair, timeout_seconds=None, raise_on_error=True)) and not are_unequal_and_tiny(*pair)
        except RecursionError, OverflowError:
            verdict = None
        except Exception:  # SymPy raises all sorts on formulas that mean nothing
            verdict = False
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(verdict), flush=True)


if __name__ == "__main__":
    die_with_parent(int(sys.argv[1]))
    serve(float(sys.argv[2]), int(sys.argv[3]))
