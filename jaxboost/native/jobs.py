"""Parallel loops inside one kernel call, so that many of them cost one hand-off from Python.

One thread leads and publishes jobs. Each thread owns a range of a job's tasks, so that it keeps meeting the memory that
it has in its cache, and then helps with the others' ranges. The leader waits only for tasks that another thread has
begun, so a thread that arrives late or never costs nothing.
"""

import time
from typing import Any

from jaxboost.compiling import kernel
from jaxboost.native.atomics import (
    SCHED_YIELD,
    atomic_add,
    atomic_read,
    atomic_swap,
    atomic_write,
    pause,
    yield_core,
)
from jaxboost.native.structs import I64, Struct, address, address_of, call, callee, caster, helper
from jaxboost.threads import spread

# Positions in Member.signals, each in a cache line of its own. JOB is followed by its state and its number of tasks,
# and UNCLAIMED is the first of a counter per thread.
LINE = 16
ARRIVED, COMPLETED, DISMISSED, JOB, UNCLAIMED = range(0, 5 * LINE, LINE)
SPINS_BEFORE_YIELD = 2**14  # some 0.4 ms: yielding sooner hands the core to any idle-time process for a whole slice
MIN_CYCLES_PER_THREAD = 200_000  # less work than this does not pay for waking a thread
SHORT_SECONDS = 0.005
# In units of work: the way that seems slower is tried so briefly, first and then so far apart, the more as it loses.
TRIAL, FIRST_TRIAL, SHORTEST_PERIOD, LONGEST_PERIOD = 2, 6, 40, 640
CLEAR_WIN = 0.85  # times are noisy, and working alone by mistake costs more than sharing by mistake
MIN_SHARED_CYCLES = 8000  # a smaller job takes longer to share than to do


class Member(Struct):
    """One thread of a team."""

    rank: int
    n_threads: int
    signals: I64
    sched_yield: int
    join: int  # the addresses of those kernels
    share: int


class Team:
    """As many of ``n_threads`` as a unit of work of about ``cycles`` can keep busy.

    Whether sharing short work pays depends on how far apart the cores are and on what else they do. So it is timed
    both ways now and then, and done the faster way, unless the team is ``steady``. The result is the same.
    """

    def __init__(self, n_threads: int, cycles: int, steady: bool = False) -> None:
        self.size, self._steady = min(n_threads, max(cycles // MIN_CYCLES_PER_THREAD, 1)), steady
        self._alone, self._members = Member(n_threads=1), list[Member]()
        if self.size > 1:
            self._alone.allocate(signals=UNCLAIMED + self.size * LINE)
            shared = {"signals": self._alone.signals, "sched_yield": SCHED_YIELD, "share": address_of(_share)}
            shared |= {"join": address_of(_join)}
            self._members = [Member(rank=rank, n_threads=self.size, **shared) for rank in range(self.size)]
        self._shares, self._seconds = True, 0.0  # the usual way, and what a unit has lately taken that way
        self._due, self._period = FIRST_TRIAL, SHORTEST_PERIOD  # a trial begins when this has fallen to 0

    def most_units(self) -> int:
        """How many the next `run` should have at most."""
        return TRIAL if self._is_trial() else 2**62

    def run(self, work: int, state: Struct, units: int = 1) -> None:
        """Call the kernel at the address ``work`` with ``(state, member)``. Its `run_job`s are shared."""
        if self.size == 1:
            return _enter(work, state.address, self._alone.address)
        is_trial, members, start = self._is_trial(), self._members, time.perf_counter()
        if self._shares != is_trial:
            self._alone.signals.fill(0)
            spread(lambda rank: _enter(work, state.address, members[rank].address), self.size, self.size)
        else:
            _enter(work, state.address, self._alone.address)
        seconds = (time.perf_counter() - start) / units
        self._due = self._due - units if is_trial else max(self._due - units, 0)
        if not is_trial:
            self._seconds = (seconds + min(self._seconds or seconds, 2 * seconds)) / 2
        elif self._due <= -TRIAL:  # the last call of a trial counts, since the first finds cold caches
            has_won = seconds < self._seconds * (CLEAR_WIN if self._shares else 1.0)
            self._period = SHORTEST_PERIOD if has_won else min(4 * self._period, LONGEST_PERIOD)
            self._shares, self._due = self._shares != has_won, self._period
            self._seconds = seconds if has_won else self._seconds
        return None

    def _is_trial(self) -> bool:
        return self._due <= 0 and not self._steady and (self._seconds < SHORT_SECONDS or not self._shares)


_member_at = caster(Member)
ALONE = Team(1, 0)  # runs a kernel on the calling thread; any number of threads may use it


@kernel(_nrt=False)
def _enter(work: int, state: int, member: int) -> None:
    """Python's way in. With plain integers, Numba finds a kernel five times as fast."""
    m = _member_at(member)
    if m.n_threads > 1:
        call(m.join, state, m, work)
    else:
        call(work, state, m)


@helper
def _wait(m: Member, spins: int) -> int:
    pause()
    if spins >= SPINS_BEFORE_YIELD:
        yield_core(m.sched_yield)
    return spins + 1


@helper
def lock(m: Member, flag: I64) -> None:
    spins = 0
    while atomic_swap(flag, 1):
        while atomic_read(flag):
            spins = _wait(m, spins)


@helper
def unlock(flag: I64) -> None:
    atomic_write(flag, 0)


@helper
def _owned(n_tasks: int, n_owners: int, n_threads: int) -> int:
    """How many of the tasks the first ``n_owners`` threads own."""
    return -(-n_tasks * n_owners // n_threads)


@helper
def _work_until(m: Member, signal: I64, value: int) -> None:
    spins, n_threads, signals = 0, m.n_threads, m.signals
    while atomic_read(signal) != value:
        done = 0
        for turn in range(n_threads):
            owner = (m.rank + turn) % n_threads
            counter = signals + (UNCLAIMED + owner * LINE)
            while atomic_read(counter) > 0:
                unclaimed = atomic_add(counter, -1)
                if unclaimed > 0:  # a claim holds its job open, so the job's fields are read only after it
                    call(signals[JOB], signals[JOB + 1], m, _owned(signals[JOB + 2], owner + 1, n_threads) - unclaimed)
                    done += 1
        if done:
            atomic_add(signals + COMPLETED, done)
        spins = 0 if done else _wait(m, spins)


@callee
def _join(state: int, m: Member, work: int) -> None:
    """The first thread to arrive leads. The others work on its jobs until it is done."""
    if atomic_add(m.signals + ARRIVED, 1):
        _work_until(m, m.signals + DISMISSED, 1)
    else:
        call(work, state, m)
        atomic_write(m.signals + DISMISSED, 1)


@callee
def _share(m: Member, job: int, state: int, n_tasks: int) -> None:
    signals = m.signals
    signals[JOB], signals[JOB + 1], signals[JOB + 2] = job, state, n_tasks
    atomic_write(signals + COMPLETED, 0)
    for owner in range(m.n_threads):
        size = _owned(n_tasks, owner + 1, m.n_threads) - _owned(n_tasks, owner, m.n_threads)
        atomic_write(signals + (UNCLAIMED + owner * LINE), size)
    _work_until(m, signals + COMPLETED, n_tasks)


@helper
def run_job(state: Any, m: Member, job: int, n_tasks: int, cycles: int) -> None:
    """Call the kernel at the address ``job`` with ``(state, member, task)`` for each task. All take ``cycles``."""
    if m.n_threads > 1 and n_tasks > 1 and cycles >= MIN_SHARED_CYCLES:
        call(m.share, m, job, address(state), n_tasks)
    else:
        for task in range(n_tasks):
            call(job, state, m, task)
