import multiprocessing

import pytest


@pytest.fixture(autouse=True)
def _ends_its_workers():
    """An error keeps its loader's iterator until a garbage collection, which then waits 5 s for each worker."""
    before = set(multiprocessing.active_children())
    yield
    for worker in set(multiprocessing.active_children()) - before:
        worker.terminate()
        worker.join()
