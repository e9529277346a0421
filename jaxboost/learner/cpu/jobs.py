"""Parallel loops inside one kernel call, so that a tree costs one hand-off from Python however many levels it has.

One thread leads and publishes jobs. Each thread owns a range of a job's tasks, so that it keeps meeting the memory that
it has in its cache, and then helps with the others' ranges. The leader waits only for tasks that another thread has
begun, so a thread that arrives late or never costs nothing.
"""

import time
from collections.abc import Callable

from jaxboost.learner.cpu.atomics import (
    SCHED_YIELD,
    atomic_add,
    atomic_read,
    atomic_swap,
    atomic_write,
    pause,
    yield_core,
)
from jaxboost.learner.cpu.native import I64, call, helper
from jaxboost.learner.cpu.state import Scratch, State
from jaxboost.threads import spread

# Positions in State.signals, each in a cache line of its own. UNCLAIMED is the first of a counter per thread.
LINE = 16
ARRIVED, COMPLETED, DISMISSED, UNCLAIMED = range(0, 4 * LINE, LINE)
SPINS_BEFORE_YIELD = 2**14  # some 0.4 ms: yielding sooner hands the core to any idle-time process for a whole slice
MIN_CYCLES_PER_THREAD = 400_000  # less work than this does not pay for waking a thread
SHORT_SECONDS = 0.005
TRIAL_PERIOD = 40  # calls; two of them try the way that seems slower
MIN_SHARED_CYCLES = 8000  # a smaller job takes longer to share than to do


class Team:
    """The threads that work on a state: as many of ``n_threads`` as a call of about ``cycles`` can keep busy.

    Whether sharing a short call pays depends on how far apart the cores are and on what else they do. So short calls
    are timed both ways now and then, and run the faster way. The result is the same.
    """

    def __init__(self, s: State, n_threads: int, cycles: int) -> None:
        s.update(n_threads=min(n_threads, max(cycles // MIN_CYCLES_PER_THREAD, 1)), sched_yield=SCHED_YIELD)
        s.allocate(signals=UNCLAIMED + s.n_threads * LINE)
        self.state, self.members = s, [Scratch(rank=rank) for rank in range(s.n_threads)]
        for w in self.members:
            w.allocate(bins=s.shard_rows)
        self._calls, self._size = 0, len(self.members)
        self._seconds: dict[int, float] = {}  # by the number of threads

    def run(self, work: Callable[[State, Scratch], None]) -> None:
        """Call the kernel ``work`` on each thread."""
        s, size = self.state, self._next_size()
        s.n_threads = size
        s.signals.fill(0)
        start = time.perf_counter()
        if size == 1:
            work(s, self.members[0])
        else:
            spread(lambda rank: work(s, self.members[rank]), size, size)
        if self._calls and size == self._size:  # the first call after a change finds cold caches
            elapsed = time.perf_counter() - start
            self._seconds[size] = (elapsed + self._seconds.get(size, elapsed)) / 2
        self._calls, self._size = self._calls + 1, size

    def _next_size(self) -> int:
        size, everyone = min(self._seconds, key=self._seconds.__getitem__, default=self._size), len(self.members)
        if self._seconds.get(size, 0.0) > SHORT_SECONDS or self.state.is_distributed:
            return everyone
        return everyone + 1 - size if self._calls % TRIAL_PERIOD in (3, 4) else size


@helper
def _wait(s: State, spins: int) -> int:
    pause()
    if spins >= SPINS_BEFORE_YIELD:
        yield_core(s.sched_yield)
    return spins + 1


@helper
def lock(s: State, flag: I64) -> None:
    spins = 0
    while atomic_swap(flag, 1):
        while atomic_read(flag):
            spins = _wait(s, spins)


@helper
def unlock(flag: I64) -> None:
    atomic_write(flag, 0)


@helper
def _share(n_tasks: int, n_owners: int, n_threads: int) -> int:
    """How many of the tasks the first ``n_owners`` threads own."""
    return -(-n_tasks * n_owners // n_threads)


@helper
def _work_until(s: State, w: Scratch, signal: I64, value: int) -> None:
    spins, n_threads, signals = 0, s.n_threads, s.signals
    while atomic_read(signal) != value:
        done = 0
        for turn in range(n_threads):
            owner = (w.rank + turn) % n_threads
            counter = signals + (UNCLAIMED + owner * LINE)
            while atomic_read(counter) > 0:
                unclaimed = atomic_add(counter, -1)
                if unclaimed > 0:  # a claim holds its job open, so the job's fields are read only after it
                    call(s.job, s, w, _share(s.n_tasks, owner + 1, n_threads) - unclaimed)
                    done += 1
        if done:
            atomic_add(signals + COMPLETED, done)
        spins = 0 if done else _wait(s, spins)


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
    for owner in range(s.n_threads):
        size = _share(n_tasks, owner + 1, s.n_threads) - _share(n_tasks, owner, s.n_threads)
        atomic_write(s.signals + (UNCLAIMED + owner * LINE), size)
    _work_until(s, w, s.signals + COMPLETED, n_tasks)
