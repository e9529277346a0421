"""How this process's threads are scheduled while it trains with other processes. Only Linux has these controls."""

import contextlib
import os
import socket
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any


def _threads() -> list[int]:
    return [int(task.name) for task in Path("/proc/self/task").glob("*")]


def _change(
    threads: list[int], read: Callable[[int], Any], write: Callable[..., None], old: Any, new: Any
) -> list[int]:
    """Those of the threads that had the ``old`` setting get the ``new`` one, and are returned."""
    changed = []
    for thread in threads:
        with contextlib.suppress(OSError):  # the thread has ended
            if read(thread) == old:
                write(thread, new)
                changed.append(thread)
    return changed


def _set_policy(thread: int, policy: int) -> None:
    os.sched_setscheduler(thread, policy, os.sched_param(0))


@contextlib.contextmanager
def libraries_yield() -> Iterator[None]:
    """Keep the threads that libraries started from taking the core of one that is running.

    On a full machine, gloo's receiver otherwise displaces the sender and spins on its lock for a whole time slice,
    which triples the cost of a sum. The thread has no name.
    """
    ours = {thread.native_id for thread in threading.enumerate()}
    with contextlib.ExitStack() as undo:
        if theirs := [thread for thread in _threads() if thread not in ours]:
            changed = _change(theirs, os.sched_getscheduler, _set_policy, os.SCHED_OTHER, os.SCHED_BATCH)
            undo.callback(_change, changed, os.sched_getscheduler, _set_policy, os.SCHED_BATCH, os.SCHED_OTHER)
        yield


def renew_time_slice() -> None:
    """Before a collective. A sender whose slice runs out is displaced by that receiver all the same."""
    os.sched_yield()


@contextlib.contextmanager
def own_cores(rank: int, n_threads: int, gather: Callable[[Any], list[Any]]) -> Iterator[None]:
    """Divide cores evenly among the processes that were all given them, if each one's threads then fit.

    Processes that wake each other otherwise keep changing cores, and lose their caches.
    """
    cores = sorted(os.sched_getaffinity(0)) if _threads() else []
    every = gather(((socket.gethostname(), cores), n_threads))
    sharing = [other for other, (place, _) in enumerate(every) if place == every[rank][0]]
    share = len(cores) // len(sharing)
    with contextlib.ExitStack() as undo:
        if len(sharing) > 1 and all(every[other][1] <= share for other in sharing):
            own = set(cores[sharing.index(rank) * share :][:share])
            # Threads that start meanwhile inherit the share, so the list is made again.
            undo.callback(lambda: _change(_threads(), os.sched_getaffinity, os.sched_setaffinity, own, set(cores)))
            _change(_threads(), os.sched_getaffinity, os.sched_setaffinity, set(cores), own)
        yield
