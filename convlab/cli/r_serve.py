"""`convlab r-serve`, the process that `convlab_check` starts from R."""

import sys
from contextlib import redirect_stdout

from convlab.cli.shared import suspend_garbage_collection


def r_serve() -> int:
    """Check fits for an R session that is connected to standard input and output."""
    with suspend_garbage_collection():
        from convlab.interop.r_check import serve_checks
        from convlab.interop.r_session import RSession

    session = RSession(sys.stdin.buffer, sys.stdout.buffer)
    with redirect_stdout(sys.stderr):  # nothing else may write to R's pipe
        serve_checks(session)
    return 0
