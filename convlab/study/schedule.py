"""Distributing tasks over local worker processes or over a Dask cluster."""

import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Any

import cloudpickle
from joblib import Parallel, delayed

from convlab.errors import ConvlabError, create_missing_extra_error
from convlab.study.columns import Row
from convlab.study.faults import EnvironmentFaultError
from convlab.study.plan import Plan, Task
from convlab.study.plugins import serialize_for_worker
from convlab.study.record import get_versions
from convlab.study.worker import Worker

_MAX_BATCH_SIZE = 32
_MIN_BATCHES_PER_WORKER = 16
"""The remaining tasks are split into at least this many batches per worker, to balance the load."""
_MAX_PENDING_BATCHES = 1000
"""Bounds the number of futures, and so the memory of the Dask scheduler."""

_worker_pools: dict[str, dict[int, Worker]] = {}
"""The workers of this process, by run identifier and then by supervising thread."""


def _split_into_batches(tasks: Sequence[Task], worker_count: int) -> Iterator[Sequence[Task]]:
    """Yield batches of decreasing size (guided self-scheduling)."""
    start = 0
    while start < len(tasks):
        guided_size = 1 + (len(tasks) - start) // (_MIN_BATCHES_PER_WORKER * worker_count)
        batch_size = min(guided_size, _MAX_BATCH_SIZE)
        yield tasks[start : start + batch_size]
        start += batch_size


def _run_batch(run_id: str, plan: Plan, batch: Sequence[Task]) -> Iterator[Row]:
    """Run `batch` on the calling thread's worker, which is created on first use."""
    pool, thread_id = _worker_pools[run_id], threading.get_ident()
    if thread_id not in pool:
        pool[thread_id] = Worker(plan)
    return pool[thread_id].run_tasks(batch)


def _close_workers(run_id: str) -> None:
    for worker in list(_worker_pools.pop(run_id, {}).values()):
        worker.close()


def run_locally(
    plan: Plan, tasks: Sequence[Task], worker_count: int, store_row: Callable[[Row], None]
) -> None:
    """Run `tasks` on `worker_count` processes, and pass each row to `store_row` as it arrives."""
    run_id = uuid.uuid4().hex
    _worker_pools[run_id] = {}

    def process_batch(batch: Sequence[Task]) -> None:
        for row in _run_batch(run_id, plan, batch):
            store_row(row)

    try:
        batches = _split_into_batches(tasks, worker_count)
        Parallel(worker_count, backend="threading")(map(delayed(process_batch), batches))
    finally:
        _close_workers(run_id)


@contextmanager
def connect_to_scheduler(address: str) -> Iterator[Any]:
    """Yield a client of the Dask scheduler at `address`, after checking its workers' versions."""
    try:
        from distributed import Client
    except ImportError:
        raise create_missing_extra_error("A cluster", "dask") from None
    try:
        client = Client(address, set_as_default=False)
    except (OSError, ValueError) as error:
        raise ConvlabError(f"Cannot connect to a Dask scheduler at {address}: {error}") from None
    with client:
        client.run(_check_versions, get_versions())
        yield client


def _check_versions(expected_versions: dict[str, str]) -> None:
    versions = get_versions()
    if mismatches := [name for name in versions if versions[name] != expected_versions[name]]:
        raise ConvlabError(f"A Dask worker has other versions of: {', '.join(mismatches)}.")


def _run_remote_batch(
    run_id: str, plan_and_versions: tuple[Plan, dict[str, str]], batch: Sequence[Task]
) -> list[Row]:
    """Run `batch` on a Dask worker, and both publish and return its rows.

    A published row survives the loss of the worker, but only the return value is sure to arrive.
    """
    from distributed import get_worker

    plan, expected_versions = plan_and_versions
    _check_versions(expected_versions)
    _worker_pools.setdefault(run_id, {})
    for other_run_id, pool in list(_worker_pools.items()):
        # A run whose client was killed has not closed its workers.
        if other_run_id != run_id and (stale_worker := pool.pop(threading.get_ident(), None)):
            stale_worker.close()
    rows = []
    for row in _run_batch(run_id, plan, batch):
        get_worker().log_event(run_id, row)
        rows.append(row)
    return rows


def run_on_cluster(
    plan: Plan, tasks: Sequence[Task], client: Any, store_row: Callable[[Row], None]
) -> None:
    """Run `tasks` through the Dask `client`, and pass each row to `store_row` at least once."""
    from distributed import KilledWorker, as_completed

    run_id = uuid.uuid4().hex
    batches = _split_into_batches(tasks, max(sum(client.nthreads().values()), 1))
    # Unlike scattered data, a task's result is recomputed if every worker that holds it is lost.
    payload = serialize_for_worker((plan, get_versions()))
    plan_and_versions = client.submit(cloudpickle.loads, payload, pure=False)
    client.subscribe_topic(run_id, lambda event: store_row(_remove_worker_address(event[1])))
    pending_futures: set[Any] = set()

    def submit_batches(batch_count: int) -> list[Any]:
        futures = [
            client.submit(_run_remote_batch, run_id, plan_and_versions, batch, pure=False)
            for batch in islice(batches, batch_count)
        ]
        pending_futures.update(futures)
        return futures

    advice = "Run the study again to resume it."
    try:
        completed_futures = as_completed(submit_batches(_MAX_PENDING_BATCHES), loop=client.loop)
        for future in completed_futures:
            pending_futures.remove(future)
            for row in future.result():
                store_row(row)
            completed_futures.update(submit_batches(1))
    except KilledWorker:
        # Fits run in child processes, so no fit caused this and no row records it.
        raise EnvironmentFaultError(f"Several Dask workers were lost. {advice}") from None
    except CancelledError:
        raise EnvironmentFaultError(f"The Dask scheduler was lost or restarted. {advice}") from None
    finally:
        if client.status == "running":  # these calls block if the scheduler is unreachable
            with suppress(OSError):
                client.unsubscribe_topic(run_id)
                client.cancel(list(pending_futures))
                client.run(_close_workers, run_id, on_error="ignore")


def _remove_worker_address(row: Row) -> Row:
    """Return `row` without the key that the scheduler adds to every event."""
    return {name: value for name, value in row.items() if name != "worker"}
