"""The thread pool behind every parallel kernel.

Numba's own threading layers are unsafe after a fork or under concurrent calls, so kernels are serial and run here.
"""

import itertools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from numbers import Integral

MAX_THREADS = 256


def _start_pool() -> None:
    global _pool
    _pool = ThreadPoolExecutor(MAX_THREADS, "jaxboost")  # threads start on demand


_pool: ThreadPoolExecutor
_start_pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_pool)


def thread_count(n_jobs: int | None) -> int:
    """The number of threads that ``n_jobs`` asks for: ``None`` and -1 are every core, -2 all but one."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if n_jobs is None:
        return min(cores, MAX_THREADS)
    if isinstance(n_jobs, bool) or not isinstance(n_jobs, Integral) or n_jobs == 0:
        raise ValueError(f"n_jobs must be a number of threads, or None or -1 for every core, but it is {n_jobs!r}.")
    return min(int(n_jobs) if n_jobs > 0 else max(1, cores + 1 + int(n_jobs)), MAX_THREADS)


def spread(task: Callable[[int], object], n_tasks: int, n_threads: int) -> None:
    """Run ``task(0)`` to ``task(n_tasks - 1)``, each once, on this thread and up to ``n_threads - 1`` others.

    Tasks start in order, and task 0 runs on the calling thread. No task is running when this returns or raises.
    """
    tickets, stopped = itertools.count(1), False

    def work() -> None:
        while not stopped and (index := next(tickets)) < n_tasks:
            task(index)

    helpers = [_pool.submit(work) for _ in range(min(n_threads, n_tasks) - 1)]
    try:
        if n_tasks:
            task(0)
        work()
    finally:
        stopped = True
        errors = [helper.exception() for helper in helpers if not helper.cancel()]
    for error in filter(None, errors):
        raise error
