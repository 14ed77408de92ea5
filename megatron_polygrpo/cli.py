"""The `polygrpo` command."""

import argparse
import gc
import importlib
import os
import pkgutil
import re
import select
import signal
import sys
from collections.abc import Sequence
from importlib import metadata

from megatron_polygrpo import commands
from megatron_polygrpo.base.errors import RunError, Stopped, UserError, explain
from megatron_polygrpo.base.logs import start_logging
from megatron_polygrpo.config.other_trainers import equivalent

COMMANDS = [module.name for module in pkgutil.iter_modules(commands.__path__) if not module.name.startswith("_")]


def parse(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="polygrpo", description="Reinforcement learning for multilingual reasoning.")
    if "--version" in words[:1]:
        print(f"polygrpo {metadata.version('megatron-polygrpo')}")
        parser.exit()
    parser.add_argument("--version", action="store_true", help="print the version")
    choices = parser.add_subparsers(required=True, metavar="COMMAND")
    named = [word for word in words[:1] if word in COMMANDS]
    for name in named or COMMANDS:
        module = importlib.import_module(f"megatron_polygrpo.commands.{name}")
        command = choices.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    for word in words if named else ():
        _refuse_dashed_setting(command, word.partition("=")[0])
    # Intermixed, so that options may stand between overrides.
    return command.parse_intermixed_args(words[1:]) if named else parser.parse_args(words)


def _refuse_dashed_setting(command: argparse.ArgumentParser, option: str) -> None:
    is_own = any(known.startswith(option) for known in command._option_string_actions)  # argparse takes a prefix too
    if is_own or not option.startswith("--"):
        return
    if answer := equivalent(option, shortened=False):
        command.error(f"{answer} Write a setting as key=value, with no dashes.")
    if re.match(r"--\w+\.\w", option):
        command.error(f"a setting takes no dashes: write {option[2:]}=VALUE")


def _reader_has_left() -> bool:
    poll = select.poll()
    poll.register(sys.stdout, select.POLLERR)
    return bool(poll.poll(0))


def main(argv: Sequence[str] | None = None) -> None:
    args = parse(list(sys.argv[1:] if argv is None else argv))

    # Torch and Megatron make millions of lasting objects. Collecting among them costs seconds at start.
    gc.set_threshold(50_000)
    start_logging()
    try:
        args.run(args)
        sys.stdout.flush()
    except (UserError, RunError, OSError) as error:
        if isinstance(error, BrokenPipeError) and _reader_has_left():
            os._exit(128 + signal.SIGPIPE)  # as `cat` does before `head`; a flush at exit would fail again
        print(f"polygrpo: {explain(error)}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UserError) else 1)
    except Stopped as stop:
        print("polygrpo: stopped. The same command resumes.", file=sys.stderr)
        sys.exit(130 if stop.args[0] == signal.SIGINT else os.EX_TEMPFAIL)  # a job script requeues on the latter
    except KeyboardInterrupt:
        sys.exit(130)
