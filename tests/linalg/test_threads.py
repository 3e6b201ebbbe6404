"""The BLAS thread limit."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from threadpoolctl import ThreadpoolController, threadpool_info

from convlab.linalg.threads import single_threaded_blas


def get_thread_counts():
    return {each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas"}


def set_thread_count(library, count):
    library.set_num_threads(count)
    getattr(library, "clear_controlling_thread", lambda: None)()  # other threads may set it too


@pytest.fixture(autouse=True)
def use_two_threads():
    libraries = ThreadpoolController().select(user_api="blas").lib_controllers
    original_counts = [each.get_num_threads() for each in libraries]
    for library in libraries:
        set_thread_count(library, 2)
    yield
    for library, count in zip(libraries, original_counts, strict=True):
        set_thread_count(library, count)


def test_thread_counts_are_restored_by_the_last_thread_to_exit():
    with ThreadPoolExecutor(1) as executor:
        single_threaded_blas.__enter__()
        executor.submit(single_threaded_blas.__enter__).result()
        single_threaded_blas.__exit__()
        assert 1 in get_thread_counts()
        executor.submit(single_threaded_blas.__exit__).result()
        assert get_thread_counts() == {2}


def test_multithreading_is_enabled_on_request_except_inside_throughout():
    with single_threaded_blas:
        single_threaded_blas.set_blas_multithreading(True)
        assert get_thread_counts() == {2}
    with single_threaded_blas.enforce_strictly():
        single_threaded_blas.set_blas_multithreading(True)
        assert 1 in get_thread_counts()
    assert get_thread_counts() == {2}
