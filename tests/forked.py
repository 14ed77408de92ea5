"""Runs the command in a fork of a process that has imported everything: a second, where a new one takes ten.

Each run is still a process of its own, which can be killed. It is for runs on the CPU.
"""

import multiprocessing
import os
import sys
import tempfile
from pathlib import Path

import pytest

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["tests.preloaded"])


def _run(arguments, output, folder, variables, prelude):
    from megatron_polygrpo.cli import main

    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    with Path(output).open("a") as file:
        os.dup2(file.fileno(), sys.stdout.fileno())
        os.dup2(file.fileno(), sys.stderr.fileno())
    exec(prelude, {})
    main(arguments)


def start(output, *arguments, prelude=""):
    """`prelude` is Python that injects a fault."""
    process = CONTEXT.Process(target=_run, args=([*map(str, arguments)], output, Path.cwd(), dict(os.environ), prelude))
    return _started(process)


def _call(function, arguments, variables):
    os.environ.update(variables)
    function(*arguments)


def call(function, *arguments, variables):
    return _started(CONTEXT.Process(target=_call, args=(function, arguments, variables)))


def _started(process):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))  # for the server, which the first start makes
        process.start()
    return process


def attempt(*arguments, prelude=""):
    """The exit status, and both streams of output."""
    with tempfile.NamedTemporaryFile("r") as output:
        process = start(output.name, *arguments, prelude=prelude)
        process.join(600)
        process.kill()
        text = output.read()
    assert "Traceback" not in text, text
    return process.exitcode, text


def polygrpo(*arguments, status=0, prelude=""):
    found, text = attempt(*arguments, prelude=prelude)
    assert found == status, text
    return text
