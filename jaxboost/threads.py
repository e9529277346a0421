"""The thread pool behind every parallel kernel.

Numba's own threading layers are unsafe after a fork or under concurrent calls, so kernels are serial and run here.
"""

import itertools
import os
import threading
from collections.abc import Callable
from numbers import Integral

MAX_THREADS = 256


class _Helper:
    """A thread that sleeps on a lock. A `ThreadPoolExecutor` takes three times as long to hand it a task."""

    def __init__(self) -> None:
        self._wake, self._done = threading.Lock(), threading.Lock()
        self._wake.acquire()
        self._done.acquire()
        self._work: list[Callable[[], None]] = []  # empty once it is done
        threading.Thread(target=self._serve, name="jaxboost", daemon=True).start()

    def start(self, work: Callable[[], None]) -> None:
        """``work`` must not raise."""
        self._work.append(work)
        self._wake.release()

    def finish(self) -> None:
        """Wait for the work, or take it back if the thread has not yet woken."""
        if self._wake.acquire(blocking=False):
            self._work.clear()
        while self._work:
            self._done.acquire()

    def _serve(self) -> None:
        while self._wake.acquire():
            self._work[0]()
            self._work.clear()
            if self._done.locked():  # else an earlier signal was never waited for, and still stands
                self._done.release()


_idle: list[_Helper] = []  # the last is the warmest
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)


def _hire() -> _Helper:
    try:
        return _idle.pop()
    except IndexError:
        return _Helper()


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

    Tasks start in order, and task 0 runs on the calling thread. No task is running when this returns or raises,
    short of a second Ctrl-C.
    """
    tickets, errors = itertools.count(1), list[BaseException]()

    def work(index: int | None = None) -> None:
        try:
            index = next(tickets) if index is None else index
            while index < n_tasks and not errors:
                task(index)
                index = next(tickets)
        except BaseException as error:
            errors.append(error)

    helpers = [_hire() for _ in range(min(n_threads, n_tasks) - 1)]
    for helper in helpers:
        helper.start(work)
    work(0)
    while helpers:
        try:
            helpers[-1].finish()
            _idle.append(helpers.pop())
        except KeyboardInterrupt as interrupt:
            if errors:  # the user insists
                raise
            errors.append(interrupt)
    if errors:
        raise errors[0]
