"""R subprocesses that run server.R, and are reused between fits."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path
from typing import Any, Self

from convlab.errors import ConvlabError
from convlab.study.faults import EnvironmentFaultError

_RESPONSE_PREFIX = "convlab:"
_R_ENVIRONMENT_FAULT = re.compile(
    "cannot allocate|could not allocate|bad_alloc|out of memory|memory exhausted|memory limit"
    "|cannot open|there is no package|unable to load shared object"
)
"""Matches R's errors for failures of memory, I/O and installed packages."""


def build_r_environment() -> dict[str, str]:
    """Return environment variables under which R reads no startup file in the working directory.

    R prefers ./.Rprofile and ./.Renviron to those in the home directory unless these variables name
    other files. The home directory's files are kept because they may set library paths. Rscript
    never restores .RData.
    """
    return os.environ | {
        "R_PROFILE_USER": os.environ.get("R_PROFILE_USER", "~/.Rprofile"),
        # R treats an empty R_ENVIRON_USER as unset.
        "R_ENVIRON_USER": os.environ.get("R_ENVIRON_USER") or "~/.Renviron",
        "LANGUAGE": "en",  # messages are stored in rows and matched by _R_ENVIRONMENT_FAULT
    }


class RSession:
    """The process `rscript`, which searches the directory `library` first for packages."""

    def __init__(self, rscript: str = "Rscript", library: str | None = None) -> None:
        rscript_path = shutil.which(rscript)
        if rscript_path is None:
            raise EnvironmentFaultError(
                f"Cannot find {rscript}. Put Rscript on the PATH, or set the fitter's `rscript`."
            )
        if library is not None and not Path(library).is_dir():
            raise EnvironmentFaultError(f"The R library {library} is not a directory.")
        self._process = subprocess.Popen(
            [rscript_path, str(Path(__file__).with_name("server.R"))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=build_r_environment() | {"CONVLAB_R_LIBRARY": library or ""},
            encoding="utf-8",
            errors="replace",
        )

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def close(self) -> None:
        """Close R's input and wait for it to exit."""
        self._process.communicate()

    def send_request(self, operation: str, fitter: str, **arguments: Any) -> dict[str, Any]:
        """Run `operation` for `fitter` in R and return its response, or raise R's error."""
        assert self._process.stdin and self._process.stdout
        request = json.dumps({"operation": operation, "fitter": fitter, **arguments})
        print(request, file=self._process.stdin, flush=True)
        console_output = ""
        for line in self._process.stdout:
            if line.startswith(_RESPONSE_PREFIX):
                response = json.loads(line.removeprefix(_RESPONSE_PREFIX), object_hook=_decode)
                if "error" not in response:
                    return response
                is_fault = _R_ENVIRONMENT_FAULT.search(response["error"])
                error_type = EnvironmentFaultError if is_fault else ConvlabError
                raise error_type(f"{fitter}: {' '.join(response['error'].split())}")
            console_output += line
        exit_code = self._process.wait()
        raise EnvironmentFaultError(
            f"R exited with code {exit_code}. {console_output[-500:].strip()}"
        )


def _decode(content: dict[str, Any]) -> Any:
    """Convert server.R's encoding of a numeric vector to a number, a list or a dict by name."""
    if "hexadecimal" not in content:
        return content
    values = [float.fromhex("nan" if text == "NA" else text) for text in content["hexadecimal"]]
    if content["names"]:
        return dict(zip(content["names"], values, strict=True))
    return values[0] if len(values) == 1 else values


class RSessionPool:
    """An `RSession` for each installation, started on first use and restarted if it has exited."""

    def __init__(self) -> None:
        self._sessions: dict[tuple[str, str | None], RSession] = {}

    def get_session(self, rscript: str, library: str | None) -> RSession:
        """Return the running session for `rscript` and `library`."""
        key = rscript, library
        if key not in self._sessions or not self._sessions[key].is_running:
            self._sessions[key] = RSession(rscript, library)
        return self._sessions[key]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        while self._sessions:
            self._sessions.popitem()[1].close()
