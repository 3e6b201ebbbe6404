import errno
import pickle
from pathlib import Path

import numpy as np
import pytest

import convlab
from convlab.cli import main
from convlab.errors import translate_memory_error

OVERSIZED_SHAPE = (2**40, 2**18)  # 2 EiB of doubles, beyond any address space


def run_failing_command(monkeypatch, error):
    def datasets():
        raise error

    monkeypatch.setattr("convlab.cli.datasets.datasets", datasets)
    return main(["datasets"])


@pytest.mark.parametrize(
    "error",
    [
        ZeroDivisionError("division by zero"),
        ValueError("operands could not be broadcast"),
        OSError("could not load a shared library"),
        FileNotFoundError(errno.ENOENT, "Absent", str(Path(convlab.__file__).with_name("a.csv"))),
    ],
    ids=lambda error: type(error).__name__,
)
def test_internal_error_exits_3_with_traceback(monkeypatch, capsys, error):
    assert run_failing_command(monkeypatch, error) == 3
    stderr = capsys.readouterr().err
    assert "Traceback" in stderr and str(error) in stderr
    assert stderr.splitlines()[-1].startswith("Internal error")


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (PermissionError(errno.EACCES, "Permission denied", "data.csv"), "data.csv"),
        (OSError(errno.ENOSPC, "No space left on device"), "No space"),
        (MemoryError(), "not enough memory"),
    ],
)
def test_file_or_resource_error_exits_2_without_traceback(monkeypatch, capsys, error, message):
    assert run_failing_command(monkeypatch, error) == 2
    stderr = capsys.readouterr().err
    assert stderr.startswith("Error:") and message in stderr and "Traceback" not in stderr


def test_allocation_failure_names_innermost_subject_and_array_size():
    @translate_memory_error("the outer computation")
    def allocate_array():
        with translate_memory_error("the design matrix"):
            np.empty(OVERSIZED_SHAPE)

    with pytest.raises(convlab.ConvlabError, match=r"for the design matrix: .*2\.00 EiB") as raised:
        allocate_array()
    assert isinstance(pickle.loads(pickle.dumps(raised.value)), MemoryError)
