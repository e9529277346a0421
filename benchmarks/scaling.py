"""Start-up time, and how time and memory grow with rows, threads and processes. Each figure is from a new process.

python benchmarks/scaling.py [startup | rows | threads | processes ...]
"""

import ctypes
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

FIRST_FIT = """
import jax.numpy as jnp, numpy as np, jaxboost as jb
X = np.random.default_rng(0).normal(size=(2000, 10))
jb.train(lambda p, y: jnp.logaddexp(0, p) - y * p, X, X[:, 0] + X[:, 1] > 0, n_estimators=100).predict(X)
"""


def megabytes(field):
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) / 1024


def measure(booster, n, threads, rounds, apart, rank, size, port):
    """Fit the dense task in this process. Memory is the peak beyond the input and the warmed-up library.

    Processes that work ``apart`` start together, and each fits a model of its own.
    """
    import jax

    if size > 1:
        address = f"127.0.0.1:{port}"
        jax.distributed.initialize(
            address, size, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
        )
    from peers import PEERS, jaxboost_model
    from tasks import simulated

    from jaxboost.cluster import join
    from jaxboost.collectives import Outbox

    sent, collect = [], Outbox.collect
    Outbox.collect = lambda self, n_bytes, *more: sent.append(n_bytes) or collect(self, n_bytes, *more)
    fit = PEERS.get(booster, lambda task: jaxboost_model(task, distributed=size > 1 and not apart))
    task = simulated(n // size, 28, threads=threads, rounds=rounds, seed=rank)
    fit(replace(task, X=task.X[:131_072], y=task.y[:131_072], rounds=3))
    ctypes.CDLL(None).malloc_trim(0)  # or the fit would reuse what the warm-up freed, and seem to need less
    Path("/proc/self/clear_refs").write_text("5")
    join(size > 1).gather(None)
    before, start, _ = megabytes("VmRSS"), time.perf_counter(), sent.clear()
    fit(task)
    own = [time.perf_counter() - start, megabytes("VmHWM") - before, len(sent) / rounds, sum(sent) / rounds]
    print(json.dumps(max(join(size > 1).gather(own))))


def measured(booster, n, threads=2, rounds=100, size=1, apart=False):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    arguments = [json.dumps([booster, n, threads, rounds, apart, rank, size, port]) for rank in range(size)]
    processes = [
        subprocess.Popen([sys.executable, __file__, "measure", each], stdout=subprocess.PIPE) for each in arguments
    ]
    return json.loads([process.communicate()[0] for process in processes][0].splitlines()[-1])


def startup():
    with tempfile.TemporaryDirectory() as cache:
        for label in ("first fit ever", "import and fit in a new process"):
            start = time.perf_counter()
            subprocess.run([sys.executable, "-c", FIRST_FIT], env=os.environ | {"NUMBA_CACHE_DIR": cache}, check=True)
            print(f"{label}: {time.perf_counter() - start:.1f} s")


def rows():
    peer, small, large = (
        measured("LightGBM", 10**6, rounds=30),
        *(measured("ours", n, rounds=30) for n in (10**6, 10**7)),
    )
    print(f"1M x 28: {small[1]:.0f} MB, LightGBM {peer[1]:.0f} MB")
    print(f"10M over 1M: time {large[0] / small[0]:.1f}, memory {large[1] / small[1]:.1f}")


def threads():
    one, two = (measured("ours", 10**6, threads=count)[0] for count in (1, 2))
    print(f"two threads over one: {one / two:.2f}")


def processes(n_runs=5):
    """The ceiling is what the machine allows: two processes that exchange nothing."""
    ratios = []
    for _ in range(n_runs):
        one, two, apart = (measured("ours", 4 * 10**6, 1, 100, *way) for way in ((1, False), (2, False), (2, True)))
        ratios.append((one[0] / two[0], one[0] / apart[0]))
        print(f"4M x 28: one {one[0]:.1f} s, two {two[0]:.1f} s: {ratios[-1][0]:.2f}, ceiling {ratios[-1][1]:.2f}")
    print("medians: {:.2f}, ceiling {:.2f}".format(*map(statistics.median, zip(*ratios))))
    print(f"memory beyond the input: one {one[1]:.0f} MB, each of two {two[1]:.0f} MB")
    print(f"per tree, set-up included: {two[2]:.1f} collective calls, {two[3] / 1e6:.2f} MB from each process")


if __name__ == "__main__":
    if sys.argv[1:2] == ["measure"]:
        measure(*json.loads(sys.argv[2]))
    else:
        parts = {part.__name__: part for part in (startup, rows, threads, processes)}
        for name in sys.argv[1:] or parts:
            parts[name]()
