import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from jaxboost.threads import spread


@pytest.mark.parametrize(("n_tasks", "n_threads"), [(0, 2), (1, 4), (2, 2), (50, 1), (50, 7)])
def test_every_task_runs_once_and_the_first_here(n_tasks, n_threads):
    for _ in range(200):
        ran = []
        spread(lambda i, ran=ran: ran.append((i, threading.get_ident())), n_tasks, n_threads)
        assert sorted(i for i, _ in ran) == list(range(n_tasks))
        assert dict(ran).get(0, threading.get_ident()) == threading.get_ident()


def test_tasks_run_at_once():
    barrier, arrived = threading.Barrier(3, timeout=60), []
    spread(lambda _: arrived.append(barrier.wait()), 3, 3)
    assert sorted(arrived) == [0, 1, 2]


@pytest.mark.parametrize("failing", [0, 1])
@pytest.mark.parametrize("kind", [ValueError, KeyboardInterrupt])
def test_an_error_is_raised_once_no_task_is_running(failing, kind):
    barrier, ended = threading.Barrier(2, timeout=60), []

    def task(i):
        barrier.wait()
        if i == failing:
            raise kind
        time.sleep(0.02)
        ended.append(i)

    with pytest.raises(kind):
        spread(task, 2, 2)
    assert ended == [1 - failing]


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="needs POSIX signals")
def test_an_interrupt_while_waiting_is_raised_once_no_task_is_running():
    script = """
import signal, threading, time
from jaxboost.threads import spread
barrier, ended = threading.Barrier(2), []
def task(i):
    if barrier.wait() >= 0 and i:
        time.sleep(0.05)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        time.sleep(0.05)
        ended.append(i)
signal.signal(signal.SIGINT, signal.default_int_handler)
for _ in range(3):
    try:
        spread(task, 2, 2)
    except KeyboardInterrupt:
        print(len(ended), threading.active_count(), end=" ")
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "1 2 2 2 3 2 "


def test_nested_and_concurrent_calls():
    def count(_):
        ran = []
        spread(lambda i: spread(lambda j: ran.append((i, j)), 5, 3), 5, 3)
        return sorted(ran)

    with ThreadPoolExecutor(4) as pool:
        assert all(ran == [divmod(i, 5) for i in range(25)] for ran in pool.map(count, range(100)))
