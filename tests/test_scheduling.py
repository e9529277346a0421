import os
import threading

import pytest

from jaxboost.scheduling import own_cores

CORES = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
pytestmark = pytest.mark.skipif(len(CORES) < 2, reason="needs two cores and Linux")
HALF = len(CORES) // 2


@pytest.mark.parametrize(
    ("rank", "other_host", "other_threads", "expected"),
    [
        (0, False, 1, CORES[:HALF]),
        (1, False, HALF, CORES[HALF : 2 * HALF]),
        (0, False, HALF + 1, CORES),
        (0, True, 1, CORES),
    ],
)
def test_processes_on_one_host_divide_its_cores_for_a_while(rank, other_host, other_threads, expected):
    def gather(own):
        other = (("elsewhere", CORES) if other_host else own[0]), other_threads
        return [other, own] if rank else [own, other]

    done = threading.Event()
    late = threading.Thread(target=done.wait, daemon=True)
    with pytest.raises(ZeroDivisionError), own_cores(rank, 1, gather):
        late.start()
        assert sorted(os.sched_getaffinity(0)) == expected
        raise ZeroDivisionError
    assert sorted(os.sched_getaffinity(0)) == sorted(os.sched_getaffinity(late.native_id)) == CORES
    done.set()
