"""A supervised child process for fits, so that a hang or crash affects only one row.

Parent and child exchange pickles over the child's standard input and output. The parent sends the
plan and then lists of tasks. The child sends its versions and then rows, or a float to reset the
timeout. It exits when its input closes, so it does not outlive a killed parent.
"""

import os
import pickle
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain
from queue import Empty, SimpleQueue
from tempfile import TemporaryDirectory
from typing import IO, Any

import psutil

from convlab.errors import ConvlabError
from convlab.study.columns import Row
from convlab.study.faults import EnvironmentFaultError
from convlab.study.measure import FitRunner
from convlab.study.plan import Plan, Task
from convlab.study.plugins import serialize_for_worker
from convlab.study.record import get_versions

_SINGLE_THREAD_ENVIRONMENT = dict.fromkeys(
    ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"), "1"
)
_STARTUP_TIMEOUT = 600.0
"""The seconds allowed for a child to import libraries and compile the common kernels."""
_EXIT_TIMEOUT = 1.0
"""The seconds allowed for a child that closed its output to exit with its own exit code."""
_POLL_INTERVAL = 0.25
"""The seconds between checks for suspension, and the most that one adds to a fit's time."""


class Worker:
    """A child process that runs the fits of `plan`. It is started, and restarted, on demand."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self._is_closed = plan, False
        self._process: subprocess.Popen[bytes] | None = None

    def run_tasks(self, tasks: Iterable[Task]) -> Iterator[Row]:
        """Yield a row for each fit of `tasks` as it finishes, times out or crashes."""
        pending_tasks, are_tasks_sent = deque(tasks), False
        while pending_tasks:
            row, are_tasks_sent = self._run_next_fit(pending_tasks, are_tasks_sent), True
            if row["outcome"] == "crash":  # another process may have killed the child: retry once
                row = self._run_next_fit(pending_tasks, are_tasks_sent)
            if self._is_closed:
                return
            task = pending_tasks.popleft()
            treatment_index, *remaining_indices = task.treatment_indices
            if remaining_indices:
                pending_tasks.appendleft(task._replace(treatment_indices=tuple(remaining_indices)))
            key = task.size, task.replicate, treatment_index, task.condition_index
            yield self.plan.get_fit_labels(*key) | row

    def _run_next_fit(self, pending_tasks: Iterable[Task], are_tasks_sent: bool) -> Row:
        """Return the child's next row, after sending `pending_tasks` if it does not have them."""
        if self._ensure_started() or not are_tasks_sent:
            self._send_message(pending_tasks)
        try:
            message = self._receive_message(self.plan.time_limit)
            while isinstance(message, float):
                message = self._receive_message(timeout=message)
        except TimeoutError:
            self._stop_process()
            return {"outcome": "timeout", "error": f"No result in {self.plan.time_limit:g} s."}
        if message is None:
            exit_code = self._stop_process(_EXIT_TIMEOUT)
            return {"outcome": "crash", "error": f"The worker died (exit code {exit_code})."}
        return message

    def _receive_message(self, timeout: float) -> Any:
        """Return the child's next message, or None if it has exited.

        Raises `TimeoutError` after `timeout` seconds of unsuspended time. Each poll counts as its
        nominal duration, which excludes a suspension of this process or of the machine. A poll
        does not count at all if the child or a descendant, such as R, is stopped.
        """
        while timeout > 0:
            interval = min(timeout, _POLL_INTERVAL)
            with suppress(Empty):
                return self._messages.get(timeout=interval)
            if not ((process := self._process) and _is_process_tree_suspended(process.pid)):
                timeout -= interval
        raise TimeoutError

    def _ensure_started(self) -> bool:
        """Start a child if there is none, and return whether one was started."""
        if self._process is not None:
            return False
        if self._is_closed:
            raise ConvlabError("The study was stopped.")
        # The parent owns this directory because a killed child cannot delete its temporary files.
        self._temporary_directory = TemporaryDirectory()
        paths = {"PYTHONPATH": os.pathsep.join(sys.path), "TMPDIR": self._temporary_directory.name}
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | _SINGLE_THREAD_ENVIRONMENT | paths,
            start_new_session=True,  # Ctrl-C must reach only the parent, or it would record a crash
        )
        self._messages = _start_reader_thread(self._process.stdout, on_close=lambda: None)
        self._send_message(serialize_for_worker(self.plan))
        with suppress(TimeoutError):
            child_versions = self._receive_message(_STARTUP_TIMEOUT)
            if child_versions == get_versions():
                return True
            if child_versions:
                self._stop_process()
                raise EnvironmentFaultError(
                    "convlab or one of its libraries has changed on disk since this process "
                    "started, so new fits would be made by other code. The finished fits are kept."
                )
        exit_code = self._stop_process(_EXIT_TIMEOUT)
        raise EnvironmentFaultError(f"A worker could not start (exit code {exit_code}).")

    def _send_message(self, message: Any) -> None:
        if process := self._process:
            with suppress(OSError, ValueError):  # _receive_message reports a dead child
                _write_message(process.stdin, message)

    def _stop_process(self, timeout: float = 0.0) -> int | None:
        """Kill the child unless it exits within `timeout` seconds, and return its exit code."""
        process, self._process = self._process, None
        if process is None:
            return None
        try:
            process.wait(timeout)
        except subprocess.TimeoutExpired:
            _kill_process_tree(process.pid)
        with suppress(OSError):
            process.stdin.close()  # type: ignore[union-attr]
        exit_code = process.wait()
        self._temporary_directory.cleanup()
        return exit_code

    def close(self) -> None:
        """Kill the child, from any thread. A fit in progress yields no row."""
        self._is_closed = True
        self._stop_process()


def _list_process_tree(pid: int) -> list[psutil.Process]:
    """Return the descendants of process `pid`, followed by the process itself."""
    process = psutil.Process(pid)
    return [*process.children(recursive=True), process]


def _is_process_tree_suspended(pid: int) -> bool:
    try:
        return any(process.status() == psutil.STATUS_STOPPED for process in _list_process_tree(pid))
    except psutil.Error:
        return False


def _kill_process_tree(pid: int) -> None:
    with suppress(psutil.Error):
        for process in _list_process_tree(pid):
            with suppress(psutil.Error):
                process.kill()


def _write_message(pipe: Any, message: Any) -> None:
    pipe.write(pickle.dumps(message))
    pipe.flush()


def _start_reader_thread(pipe: IO[bytes] | None, on_close: Callable[[], None]) -> SimpleQueue[Any]:
    """Return a queue that receives the messages from `pipe`, and then None when it closes."""
    messages: SimpleQueue[Any] = SimpleQueue()

    def read_messages() -> None:
        assert pipe is not None
        with pipe, suppress(EOFError, OSError, pickle.UnpicklingError):
            while True:
                messages.put(pickle.load(pipe))
        messages.put(None)
        on_close()

    threading.Thread(target=read_messages, daemon=True).start()
    return messages


def _serve_requests() -> None:
    """Run the child's main loop."""
    # Move the pipes off descriptors 0 and 1, which user code may read from or print to.
    request_pipe, response_pipe = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)

    requests = _start_reader_thread(request_pipe, on_close=lambda: _kill_process_tree(os.getpid()))
    plan = pickle.loads(requests.get())
    runner = FitRunner(plan, lambda seconds: _write_message(response_pipe, float(seconds)))
    runner.warm_up()
    with suppress(BrokenPipeError):
        _write_message(response_pipe, get_versions())
        for task in chain.from_iterable(iter(requests.get, None)):
            for row in runner.run_task(task):
                _write_message(response_pipe, row)


if __name__ == "__main__":
    _serve_requests()
