"""Failures that are reported as one message, without a traceback."""

import errno


class UserError(Exception):
    """Bad input. The message names the cause and, where there is one, the remedy."""


class Damaged(UserError):
    """A checkpoint is not as it was written."""


class RunError(Exception):
    """A run cannot go on without being wrong."""


class SamplerLost(RunError):
    """A sampler died, hung or lost its weights. Restarting it may help."""


class Stopped(Exception):
    """A signal, whose number is the argument, asked the run to stop."""


def explain(error: BaseException) -> str:
    """The message for a user. A failed write names neither its file nor a remedy by itself."""
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return (
            f"{error.filename or 'A file'} could not be written: {error.strerror}. Its disk or quota is full. "
            "What was saved is intact; make room and run the same command again."
        )
    return str(error)


def require(condition: bool, message: str) -> None:
    if not condition:
        raise UserError(message)
