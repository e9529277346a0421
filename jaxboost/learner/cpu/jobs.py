"""Parallel loops inside one kernel call, so that a tree costs one hand-off from Python however many levels it has.

One thread leads and publishes jobs; the others claim their tasks. The leader claims tasks too, and waits only for those
that another thread has begun, so a thread that arrives late or never costs nothing.
"""

import ctypes
import sys
from collections.abc import Callable

from jaxboost.learner.cpu.native import (
    I64,
    atomic_add,
    atomic_read,
    atomic_swap,
    atomic_write,
    call,
    call_c,
    helper,
    pause,
)
from jaxboost.learner.cpu.state import Scratch, State
from jaxboost.threads import spread

# Positions in State.signals, a cache line apart.
ARRIVED, UNCLAIMED, COMPLETED, DISMISSED, N_SIGNALS = range(0, 40, 8)
SPINS_BEFORE_YIELD = 512
MIN_SHARED_CYCLES = 8000  # a smaller job takes longer to share than to do

_yield = ctypes.windll.kernel32.SwitchToThread if sys.platform == "win32" else ctypes.CDLL(None).sched_yield
SCHED_YIELD = ctypes.cast(_yield, ctypes.c_void_p).value


def run_team(work: Callable[[State, Scratch], None], s: State, scratch: list[Scratch]) -> None:
    """Call the kernel ``work`` on a thread per scratch."""
    s.signals.fill(0)
    if len(scratch) == 1:
        work(s, scratch[0])
    else:
        spread(lambda thread: work(s, scratch[thread]), len(scratch), len(scratch))


@helper
def _wait(s: State, spins: int) -> int:
    pause()
    if spins >= SPINS_BEFORE_YIELD:
        call_c(s.sched_yield)
    return spins + 1


@helper
def lock(s: State, flag: I64) -> None:
    """Take a lock; writing 0 to ``flag`` releases it."""
    spins = 0
    while atomic_swap(flag, 1):
        while atomic_read(flag):
            spins = _wait(s, spins)


@helper
def _work_until(s: State, w: Scratch, signal: I64, value: int) -> None:
    spins = 0
    while atomic_read(signal) != value:
        # A claim holds its job open, so the job's fields are read only after it.
        unclaimed = atomic_add(s.signals + UNCLAIMED, -1) if atomic_read(s.signals + UNCLAIMED) > 0 else 0
        if unclaimed > 0:
            call(s.job, s, w, s.n_tasks - unclaimed)
            atomic_add(s.signals + COMPLETED, 1)
            spins = 0
        else:
            spins = _wait(s, spins)


@helper
def becomes_leader(s: State, w: Scratch) -> bool:
    """True for the first thread to arrive, which must `dismiss` the others. They work on its jobs until then."""
    if atomic_add(s.signals + ARRIVED, 1) == 0:
        return True
    _work_until(s, w, s.signals + DISMISSED, 1)
    return False


@helper
def dismiss(s: State) -> None:
    atomic_write(s.signals + DISMISSED, 1)


@helper
def run_job(s: State, w: Scratch, job: int, n_tasks: int, cycles: int) -> None:
    """Call the kernel at the address ``job`` with ``(s, w, task)`` for each task. All together take ``cycles``."""
    if s.n_threads == 1 or n_tasks == 1 or cycles < MIN_SHARED_CYCLES:
        for task in range(n_tasks):
            call(job, s, w, task)
        return
    s.job, s.n_tasks = job, n_tasks
    atomic_write(s.signals + COMPLETED, 0)
    atomic_write(s.signals + UNCLAIMED, n_tasks)
    _work_until(s, w, s.signals + COMPLETED, n_tasks)
