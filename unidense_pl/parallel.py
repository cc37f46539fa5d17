"""Work on all cores, or beside the main thread."""

import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor

# Python's default, a fork server, would import torch again for each worker, and would die of a signal to the whole job.
PROCESSES = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def parallel_map[Item, Result](
    work: Callable[[Item], Result], items: Iterable[Item], workers: int | None = None
) -> Iterator[Result]:
    """Results in order. It reads only a few items ahead, so memory stays flat."""
    workers = workers or cores()
    return _ahead(ProcessPoolExecutor(workers, PROCESSES, initializer=_follow_parent), work, items, 4 * workers)


def background_map[Item, Result](work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Results in order, from a thread that works an item ahead of the caller. For reading and writing files."""
    return _ahead(ThreadPoolExecutor(1), work, items, 1)


def _ahead[Item, Result](
    pool: Executor, work: Callable[[Item], Result], items: Iterable[Item], most: int
) -> Iterator[Result]:
    """`Executor.map` has a `buffersize` for this, but not in the Python 3.12 of GPU images."""
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > most:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def _follow_parent() -> None:
    """Leave Ctrl-C to the parent, and end with it even if it is killed."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    parent = multiprocessing.parent_process()
    assert parent is not None

    def wait() -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=wait, daemon=True).start()
