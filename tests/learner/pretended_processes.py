"""Threads that stand in for the processes of a distributed fit."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from jaxboost.cluster import Cluster


class Pretended(Cluster):
    def __init__(self, rank, barrier, offered):
        self.rank, self.size, self.barrier, self.offered, self.calls = rank, len(offered), barrier, offered, 0

    def gather(self, value):
        self.offered[self.rank] = value
        self.calls += 1
        self.barrier.wait()
        every = list(self.offered)
        self.barrier.wait()
        return every

    def add_up(self, *arrays, more=False):
        for array, *every in zip(arrays, *self.gather([array.copy() for array in arrays]), strict=True):
            array[...] = np.sum(every, axis=0, dtype=array.dtype)


def grow_in_parts(make_learner, d, parts):
    """Each part's tree and leaves, from ``make_learner(rows, cluster)``, and the number of calls that each made."""
    barrier, offered = threading.Barrier(len(parts), timeout=300), [None] * len(parts)
    clusters = [Pretended(rank, barrier, offered) for rank in range(len(parts))]

    def process(rows, cluster):
        own = d._replace(grad=d.grad[rows], hess=d.hess[rows], in_sample=d.in_sample[rows])
        return make_learner(rows, cluster).grow(own)

    with ThreadPoolExecutor(len(parts)) as pool:
        return list(pool.map(process, parts, clusters)), clusters[0].calls
