"""Threads that stand in for the processes of a distributed fit."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np


def grow_in_parts(make_learner, derivatives, parts):
    """Each part's tree and leaves, from ``make_learner(rows, total)``, and the number of sums that each made."""
    barrier, offered, calls = threading.Barrier(len(parts), timeout=300), [None] * len(parts), []

    def process(rank):
        def total(array):
            offered[rank] = array
            calls.append(rank)
            barrier.wait()
            result = np.sum(offered, axis=0, dtype=array.dtype)
            barrier.wait()
            return result

        rows, d = parts[rank], derivatives
        return make_learner(rows, total).grow(
            d._replace(grad=d.grad[rows], hess=d.hess[rows], in_sample=d.in_sample[rows])
        )

    with ThreadPoolExecutor(len(parts)) as pool:
        return list(pool.map(process, range(len(parts)))), calls.count(0)
