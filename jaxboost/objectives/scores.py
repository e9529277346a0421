"""The raw scores of a set of rows, and the sums that a pass of the loss over them gives."""

from typing import Any, NamedTuple, Protocol

import numpy as np

from jaxboost.cluster import Cluster
from jaxboost.learner.interface import Array
from jaxboost.objectives.loss import Context, Loss
from jaxboost.objectives.passes import Dials, Hessian


class Move(NamedTuple):
    """A trial step: row i gains ``values[leaf[i]]``."""

    leaf: Array  # (n,) int32
    values: Array  # (m, K) float64


class Scores(Protocol):
    """Every sum is over the rows of all processes. A pass with a `Move` leaves the scores as they are."""

    loss: Loss
    context: Context
    cluster: Cluster
    n_rows: int  # in all processes
    divisor: float  # turns the total loss into the figure in `history`
    grad: Array  # (n, K) float32, from the last `derive`
    hess: Array

    def reset(self, raw: np.ndarray) -> None:
        """Set the scores to ``raw``, which broadcasts to (n, K)."""

    def raw(self, rows: np.ndarray | None = None) -> np.ndarray:
        """The scores of this process's rows, on the host."""

    def root(self) -> Array:
        """The leaf of every row in a tree with one node."""

    def commit(self) -> None:
        """Make the last move permanent."""

    def value(self, move: Move | None = None) -> Array:
        """The total loss."""

    def terms(self, move: Move | None = None) -> np.ndarray:
        """The weighted loss of each of this process's rows, on the host."""

    def derive(self, kind: Hessian, treatment: str, dials: Dials, move: Move | None = None) -> Array:
        """Fill `grad` and `hess`; return the loss, the sums of |grad| and |hess| by column, and that of grad**2."""

    def leaf_sums(self, leaf: Array, n_nodes: int) -> Array:
        """Each leaf's sums of grad, |grad| and the curvature for leaves, side by side."""

    def probe(self, move: Move, dials: Dials) -> Array:
        """(m, 1 + K): each leaf's steered loss and gradient. For coupled rows only the sum of the losses counts."""

    def parameter_gradient(self) -> Any:
        """The gradient of the total loss with respect to the loss's parameters, on the host."""
