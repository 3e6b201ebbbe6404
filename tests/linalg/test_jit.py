"""The choice of compiler, the compile cache, and isolation from other numba code."""

import importlib.util
import os
import subprocess
import sys

import numba
import numpy as np
import pytest

from convlab.linalg import compile_cache
from convlab.linalg.jit import TESTED_NUMBA_VERSIONS, monitor_compilation

KERNEL_SOURCE = """
from convlab.linalg.indexing import view
from convlab.linalg.jit import jit_no_alloc

@jit_no_alloc
def read_entry(vector):
    return view(vector, 1, 2)[1]
"""


@pytest.fixture
def run_kernel(tmp_path, monkeypatch):
    """Return a function that reimports a kernel, runs it, and tells whether it was compiled."""
    source = tmp_path / "kernels.py"
    source.write_text(KERNEL_SOURCE)
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))

    def run_kernel():
        compile_cache._hash_sources.cache_clear()
        specification = importlib.util.spec_from_file_location("convlab.test_kernels", source)
        module = importlib.util.module_from_spec(specification)
        monkeypatch.setitem(sys.modules, specification.name, module)
        specification.loader.exec_module(module)
        assert module.read_entry(np.arange(4.0)) == 2
        return bool(module.read_entry.stats.cache_misses)

    return run_kernel


def run_python(source, tmp_path, **variables):
    """Run `source` as a script in a new process, and return the completed process."""
    script = tmp_path / "script.py"
    script.write_text(source)
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **variables}
    process = subprocess.run(
        [sys.executable, script], env=environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    return process


def flip_bit(content):
    index = content.index(b"read_entry", len(content) // 8)
    return content[:index] + bytes([content[index] ^ 1]) + content[index + 1 :]


@pytest.mark.parametrize(
    "damage",
    [lambda content: b"", lambda content: content[:100], lambda content: content[:-1], flip_bit],
    ids=["empty", "truncated", "last byte missing", "bit flipped"],
)
def test_damaged_cache_file_is_recompiled_and_rewritten(run_kernel, tmp_path, damage):
    assert run_kernel()
    (path,) = (tmp_path / "cache").rglob("*.nb[ic]")
    path.write_bytes(damage(path.read_bytes()))
    assert [run_kernel(), run_kernel()] == [True, False]


def test_cache_file_that_cannot_be_read_or_written_costs_a_compilation(run_kernel, tmp_path):
    run_kernel()
    (path,) = (tmp_path / "cache").rglob("*.nbc")
    path.unlink()
    path.mkdir()
    assert run_kernel()


@pytest.mark.parametrize("edited_directory", ["linalg", "."])
def test_kernel_is_recompiled_when_linalg_or_its_own_directory_changes(
    run_kernel, tmp_path, monkeypatch, edited_directory
):
    (tmp_path / "linalg").mkdir()
    monkeypatch.setattr(compile_cache, "__file__", str(tmp_path / "linalg" / "compile_cache.py"))
    assert [run_kernel(), run_kernel()] == [True, False]
    (tmp_path / edited_directory / "helpers.py").write_text("SIZE = 2\n")
    assert [run_kernel(), run_kernel()] == [True, False]
    assert len(list((tmp_path / "cache").rglob("*.nbc"))) == 1


def test_compile_message_is_logged_once_and_only_when_compiling(run_kernel, tmp_path, caplog):
    compile_cache._log_compile_message.cache_clear()
    run_kernel()
    (tmp_path / "helpers.py").write_text("SIZE = 2\n")
    assert run_kernel()
    compile_cache._log_compile_message.cache_clear()
    assert not run_kernel()
    assert caplog.messages == ["Compiling numerical kernels (first run only, about 10 s)."]


def test_monitor_reports_compilation_and_counts_cache_loads(run_kernel):
    states = []
    with monitor_compilation(states.append) as monitor:
        run_kernel()
    assert states[0] and not states[-1] and all(states[:-1])
    final_count, states = monitor.event_count, []
    with monitor_compilation(states.append) as load_monitor:
        run_kernel()
    assert load_monitor.event_count > 0 and not states
    assert monitor.event_count == final_count


@pytest.mark.parametrize(
    ("version", "stock_variable"), [("0.999.0", ""), (max(TESTED_NUMBA_VERSIONS), "1")]
)
def test_untested_version_or_environment_variable_selects_stock_numba(
    tmp_path, version, stock_variable
):
    source = f"import sys, numba, numpy\nnumba.__version__ = {version!r}\n{KERNEL_SOURCE}"
    source += "print(read_entry(numpy.arange(4.0)), 'convlab.linalg.pipeline' in sys.modules)"
    assert run_python(source, tmp_path, CONVLAB_STOCK_NUMBA=stock_variable).stdout == "2.0 False\n"


ISOLATION_SOURCE = """
import collections, gc, re
import numba, numpy as np
from numba.core import event
from numba.core.datamodel import default_manager
from numba.core.registry import cpu_target

Record = collections.namedtuple("Record", "vector position", module="convlab.user_code")

def compile_user_function():
    namespace = {}  # its function has no module
    exec("def read(x): return x.vector[x.position:], x.vector[x.position]", namespace)
    function = numba.njit(namespace["read"])
    assert function(Record(np.arange(3.0), -1))[1] == 2
    (code,) = function.inspect_llvm().values()
    return re.findall(r"^  (?:%\\S+ = )?(\\w+)", code, re.MULTILINE)  # the opcodes

def get_global_state():
    listeners = {kind: list(each) for kind, each in event._registered.items() if each}
    context = cpu_target.target_context
    flags = context.enable_nrt, context.enable_boundscheck, context.fastmath, context.error_model
    return listeners, flags, gc.isenabled(), gc.get_threshold(), gc.get_freeze_count()

opcodes = compile_user_function()
state, models = get_global_state(), dict(default_manager._handlers)
import convlab.linalg.cholesky, convlab.linalg.covariance_derivatives
KERNEL_SOURCE
assert read_entry(np.arange(4.0)) == 2
assert get_global_state() == state
assert models.items() <= default_manager._handlers.items()
assert len(opcodes) > 100 and compile_user_function() == opcodes
"""


def test_other_numba_code_compiles_identically(tmp_path):
    run_python(ISOLATION_SOURCE.replace("KERNEL_SOURCE", KERNEL_SOURCE), tmp_path)
