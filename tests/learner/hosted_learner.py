"""`XlaLearner` as the tests of the interface see it: NumPy arrays without padding. It runs on a GPU if there is one."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from jaxboost.data.bins import SparseCodes
from jaxboost.learner.xla.learner import MAX_DEPTH, XlaLearner
from jaxboost.learner.xla.placement import Placement


def dense(bins):
    if not isinstance(bins.codes, SparseCodes):
        return bins
    (indptr, cells), offsets = bins.codes, bins.binning.offsets
    codes = np.repeat(bins.binning.zero_bin[:, None], bins.n_rows, axis=1).astype(np.uint16)
    feature = np.searchsorted(offsets, cells, side="right") - 1
    codes[feature, np.repeat(np.arange(bins.n_rows), np.diff(indptr))] = cells - offsets[feature]
    return replace(bins, codes=codes)


class HostedXlaLearner:
    def __init__(self, bins, spec, weight=None, cluster=None):
        if spec.max_leaves is not None or spec.max_depth > MAX_DEPTH:
            pytest.skip("best-first and very deep trees are left to the compiled learner")
        with jax.enable_x64(True):
            self._learner = XlaLearner(dense(bins), weight, spec, Placement((jax.local_devices()[0],)), cluster)

    def grow(self, derivatives):
        with jax.enable_x64(True):
            tree, leaf = jax.device_get(self._learner.grow(derivatives))
        return tree, leaf[: len(derivatives.grad)]

    def route(self, tree, bins):
        with jax.enable_x64(True):
            return np.asarray(self._learner.route(tree, dense(bins)))[: bins.n_rows]
