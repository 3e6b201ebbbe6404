"""Studies whose processes are killed, suspended or disconnected."""

import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pandas as pd
import psutil
import pytest

import convlab
from convlab.cli import main
from convlab.study.record import get_versions
from tests.study.helpers import PENICILLIN, drop_timings, make_study

pytestmark = pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")

STUDY = f"""
sizes = [100, 1000]
replicates = 6
arithmetics = ["stable", "sequential"]
optimizers = ["newton", "bobyqa"]
data = {{source = "resample", table = "Penicillin"}}
models = [{{formula = "{PENICILLIN}"}}]
"""


@pytest.fixture(scope="module")
def study_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("study") / "study.toml"
    path.write_text(STUDY)
    return path


@pytest.fixture(scope="module")
def expected_fits(study_path):
    return drop_timings(
        convlab.study.run(study_path, study_path.parent / "out", workers=1, report=False)
    )


def read_journal_lines(directory):
    journal = directory / "journal.jsonl"
    return journal.read_bytes().splitlines() if journal.exists() else []


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_killed_study_resumes_to_same_table(
    study_path, expected_fits, tmp_path, capsys, monkeypatch
):
    # The figures are built but not rendered, which would take seconds.
    monkeypatch.setattr(
        "convlab.report.study.study_report.add_figures", lambda figures, *_: list(figures)
    )
    command = ["study", str(study_path), "--out", str(tmp_path), "--workers", "2"]
    with subprocess.Popen(
        [sys.executable, "-m", "convlab.cli", *command, "--replicates", "5"]
    ) as run:
        try:
            wait_until(lambda: len(read_journal_lines(tmp_path)) >= 2 or run.poll() is not None)
            children = psutil.Process(run.pid).children(recursive=True)
        finally:
            run.kill()
    wait_until(lambda: all(map(has_exited, children)))
    initial_lines = read_journal_lines(tmp_path)
    assert children and 2 <= len(initial_lines) < 30

    assert main(command) == 0
    assert f"{len(initial_lines)} of 36 fits already done" in capsys.readouterr().out
    assert (
        read_journal_lines(tmp_path)[: len(initial_lines)] == initial_lines
        and len(read_journal_lines(tmp_path)) == 36
    )
    written = pd.read_csv(tmp_path / "fits.csv", dtype=str)
    assert drop_timings(written).equals(
        drop_timings(pd.read_csv(study_path.parent / "out/fits.csv", dtype=str))
    )
    assert (tmp_path / "report.html").exists()


def test_hang_and_worker_death_are_recorded(tmp_path):
    def block_forever(problem):
        print("Printing must not disturb the rows.")
        threading.Event().wait()

    def kill_own_process(problem):
        os.kill(os.getpid(), signal.SIGKILL)

    study = make_study(
        sizes=[100],
        replicates=1,
        optimizers=[block_forever, "newton", kill_own_process],
        time_limit=4,
    )
    with pytest.warns(convlab.ConvergenceWarning, match="1 of 3 fits have no result"):
        fits = convlab.study.run(study, tmp_path, report=False)
    assert fits["outcome"].tolist() == ["timeout", "ok", "crash"]
    assert fits["error"][::2].tolist() == ["No result in 4 s.", "The worker died (exit code -9)."]


@pytest.mark.parametrize(
    ("statement", "outcome"),
    [("raise MemoryError", "fault"), ("os.kill(os.getpid(), signal.SIGKILL)", "crash")],
)
def test_environment_fault_exits_3_and_is_retried(
    statement, outcome, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr("convlab.report.study.write_report", lambda *_: None)
    (tmp_path / "mine.py").write_text(
        "import os, signal\nfrom convlab.optimizers import Nlminb\n"
        "def minimize(problem):\n"
        f"    if os.getenv('INJECT_FAULT'): {statement}\n"
        "    return Nlminb().minimize(problem)\n"
    )
    (tmp_path / "study.toml").write_text(
        'sizes = [100]\nreplicates = 1\noptimizers = ["newton", "mine:minimize"]\n'
        'data = {source = "resample", table = "Penicillin"}\n'
        f'models = [{{formula = "{PENICILLIN}"}}]'
    )
    output_directory = tmp_path / "out"
    command = ["study", str(tmp_path / "study.toml"), "--out", str(output_directory)]
    monkeypatch.setenv("INJECT_FAULT", "1")
    assert main(command) == 3
    assert "Run the study again to retry" in capsys.readouterr().err
    assert convlab.study.load(output_directory)["outcome"].tolist() == ["ok", outcome]
    monkeypatch.delenv("INJECT_FAULT")
    assert main(command) == 0
    assert "1 of 2 fits already done" in capsys.readouterr().out
    assert convlab.study.load(output_directory)["outcome"].tolist() == ["ok", "ok"]


SUSPENDING_STUDY = """
import os, pathlib, signal, sys, time
import convlab
from convlab.optimizers import Nlminb
from tests.study.helpers import make_study

directory, suspend_parent = sys.argv[1], sys.argv[2] == "True"

def suspend_once(problem):
    if not (pid_path := pathlib.Path(directory, "worker_pid")).exists():
        pid_path.write_text(str(os.getpid()))
        if suspend_parent:
            os.kill(os.getppid(), signal.SIGSTOP)
        os.kill(os.getpid(), signal.SIGSTOP)
        time.sleep(0.3)  # a parent with an expired deadline would now record a timeout
    return Nlminb().minimize(problem)

study = make_study(sizes=[100], replicates=1, optimizers=[suspend_once], time_limit=4)
convlab.study.run(study, f"{directory}/out", report=False)
"""


@pytest.mark.parametrize("suspend_parent", [False, True])
def test_suspension_does_not_count_towards_time_limit(suspend_parent, tmp_path):
    command = [sys.executable, "-c", SUSPENDING_STUDY, str(tmp_path), str(suspend_parent)]
    pid_path = tmp_path / "worker_pid"
    with subprocess.Popen(command, cwd=Path(__file__).parents[2]) as process:
        try:
            wait_until(lambda: pid_path.exists() or process.poll() is not None)
            time.sleep(5)  # longer than time_limit
            process.send_signal(signal.SIGCONT)
            os.kill(int(pid_path.read_text()), signal.SIGCONT)
            assert process.wait(300) == 0
        finally:
            process.kill()
    assert convlab.study.load(tmp_path / "out")["outcome"].tolist() == ["ok"]


def test_changed_code_adds_no_rows(tmp_path, monkeypatch):
    monkeypatch.setitem(get_versions(), "scipy", "0.1")
    with pytest.raises(convlab.ConvlabError, match="changed on disk"):
        convlab.study.run(make_study(), tmp_path, workers=1, report=False)
    assert convlab.study.load(tmp_path).empty


def test_cluster_worker_loss_gives_same_table(study_path, expected_fits, tmp_path):
    distributed = pytest.importorskip("distributed")
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
    with distributed.LocalCluster(n_workers=2, **options) as cluster:
        worker_pid, row_counts_at_kill = cluster.workers[0].pid, []

        def kill_worker():
            wait_until(lambda: len(read_journal_lines(tmp_path)) >= 2)
            os.kill(worker_pid, signal.SIGKILL)
            row_counts_at_kill.append(len(read_journal_lines(tmp_path)))

        threading.Thread(target=kill_worker, daemon=True).start()
        fits = convlab.study.run(
            study_path, tmp_path, scheduler=cluster.scheduler_address, report=False
        )
    assert row_counts_at_kill and row_counts_at_kill[0] < len(fits)
    pd.testing.assert_frame_equal(drop_timings(fits), expected_fits, check_exact=True)


def test_scheduler_loss_stops_study_and_keeps_rows(study_path, tmp_path):
    distributed = pytest.importorskip("distributed")
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
    with (
        pytest.importorskip("dask").config.set({"distributed.comm.timeouts.connect": "2s"}),
        distributed.LocalCluster(
            n_workers=1, processes=False, protocol="tcp", **options
        ) as cluster,
    ):

        def close_scheduler():
            wait_until(lambda: read_journal_lines(tmp_path))
            cluster.sync(cluster.scheduler.close)

        threading.Thread(target=close_scheduler, daemon=True).start()
        with pytest.raises(convlab.ConvlabError, match="scheduler was lost"):
            convlab.study.run(
                study_path, tmp_path, scheduler=cluster.scheduler_address, report=False
            )
    assert 0 < len(convlab.study.load(tmp_path)) < 36
