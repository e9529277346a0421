"""Predict one row of floats, as a server does. Here the usual checks and array operations cost more than the trees."""

import numpy as np

from jaxboost.data.schema import Schema
from jaxboost.data.values import EMPTY, NUMERIC
from jaxboost.model.code import HeldLink
from jaxboost.model.row import walk_row
from jaxboost.objectives import links

FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
SAFE_SCORE = 700.0  # up to this size, exp cannot overflow


class Shortcut:
    """`Model.predict` for a (1, d) array and no other argument, with the same result to the bit."""

    def __init__(self, tables: tuple, schema: Schema, base: np.ndarray, scalar: bool, link: HeldLink) -> None:
        self.tables, self.base, self.scalar = tables, base, scalar
        self.shape = (1, schema.n_features) if set(schema.kinds) <= {NUMERIC, EMPTY} else None
        self.link, self.direct = link.own or link.plain, link.direct

    def predict(self, X: np.ndarray, raw: bool) -> np.ndarray | None:
        """None if the row needs encoding, or the link more than NumPy and the raw score."""
        if X.shape != self.shape or not (X.dtype is FLOAT64 or X.dtype is FLOAT32):
            return None
        scores, link = self.base.copy(), self.link
        nodes, words, value, roots = self.tables
        walk_row(X, scores, nodes, words, value, roots)
        if not self.scalar:
            scores = scores[None]
        if raw or link is None:
            return scores
        if self.scalar and (link is links.exp or link is links.sigmoid) and abs(score := scores.item()) < SAFE_SCORE:
            scores[0] = np.exp(score) if link is links.exp else 1 / (1 + np.exp(-score))
            return scores
        return self.direct(scores) if self.direct else None
