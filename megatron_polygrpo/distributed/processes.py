"""Child processes and threads that cannot outlive this one."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import IO

from megatron_polygrpo.base.errors import Stopped
from megatron_polygrpo.distributed.waiting import wait_until

POLYGRPO = [sys.executable, "-P", "-m", "megatron_polygrpo"]
# It waits for a pipe from us to close, as it does however we die, and then kills its process group.
WATCHER = ["/bin/sh", "-c", "trap '' TERM INT HUP USR1; read -r line; kill -KILL 0"]


@contextmanager
def last_words(message: str) -> Iterator[None]:
    """Prints the message if this process dies inside the block without a chance to say anything."""
    script = """trap '' TERM INT HUP USR1; read -r line || printf '%s\\n' "$0" >&2"""
    witness = subprocess.Popen(["/bin/sh", "-c", script, message], stdin=subprocess.PIPE, process_group=0)
    try:
        yield
    finally:
        witness.communicate(b"\n")


class Child:
    """A command and all its descendants, in a process group of their own."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str], output: IO[bytes] | int) -> None:
        self.watcher = subprocess.Popen(WATCHER, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, process_group=0)
        try:
            self.process = subprocess.Popen(
                command,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                process_group=self.watcher.pid,
            )
        except OSError:
            self.watcher.communicate()
            raise

    def stop(self) -> None:
        """Asks, and waits: a run saves first."""
        self.process.terminate()
        self.process.wait()

    def kill(self) -> None:
        if self.watcher.returncode is not None:
            return
        with suppress(ProcessLookupError):
            os.killpg(self.watcher.pid, signal.SIGKILL)
        self.process.wait()
        self.watcher.communicate()


def in_background[T](action: Callable[[], T]) -> Future[T]:
    """Runs on a thread that cannot keep the process alive, as an executor's would if the action never returned."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(action())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def run_polygrpo(arguments: Sequence[str]) -> int:
    """Runs a command in a process of its own, which hands back every GPU when it ends. Returns its status."""
    child = Child([*POLYGRPO, *arguments], os.environ, sys.stderr.fileno())
    try:
        wait_until(lambda: child.process.poll() is not None)
    except Stopped:
        child.stop()
        raise
    finally:
        child.kill()
    return child.process.returncode
