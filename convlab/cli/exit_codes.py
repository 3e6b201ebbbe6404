"""The exit codes of the commands."""

from enum import IntEnum


class ExitCode(IntEnum):
    """A command's exit code. Those above 128 are 128 plus a signal number, as in a shell."""

    OK = 0
    NOT_OK = 1
    BAD_INPUT = 2
    FAULT = 3
    """An internal error, or a fault of the environment that left a study's fits without results."""
    INTERRUPTED = 130
    BROKEN_PIPE = 141
