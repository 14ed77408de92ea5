"""Runs the commands that evaluate in the tests' own process."""

import signal

import pytest

from megatron_polygrpo.cli import main
from tests import tiny


@pytest.fixture(autouse=True)
def signal_handlers():
    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    yield
    for number, handler in before.items():
        signal.signal(number, handler)


def polygrpo(*words):
    main([str(word) for word in words])


def refusal(capsys, *words):
    with pytest.raises(SystemExit) as stop:
        polygrpo(*words)
    assert stop.value.code == 2
    return capsys.readouterr().err


def saved(folder):
    rows = tiny.read_lines(folder / "responses.jsonl")
    return sorted(rows, key=lambda row: (row["condition"], row["question_language"], row["problem"], row["sample"]))
