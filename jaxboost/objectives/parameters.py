"""Learn a loss's own parameters between trees."""

from typing import Any

import jax
import numpy as np

from jaxboost.objectives import programs
from jaxboost.objectives.jaxprs import fingerprint
from jaxboost.objectives.scores import Scores

_TRIES = 3


class Parameters:
    """One optax update per round, on the mean loss over all rows.

    An update is scaled by a ``stride``, which shrinks when the loss would rise and grows when it falls. The default
    optimizer's stride has no upper limit, so it finds the parameters' own scale.
    """

    def __init__(self, scores: Scores, params: Any, state: dict[str, Any], guarded: bool) -> None:
        import optax

        self._scores, self._guarded, own = scores, guarded, scores.loss.objective.optimizer
        default = optax.adam(0.05, b1=0.6, b2=0.9, eps=1e-100)
        self._optimizer = optax.with_extra_args_support(default if own is None else own)
        self._longest = 1e12 if own is None else 1.0
        self.values = jax.tree.map(lambda leaf: np.asarray(leaf, np.float64), params)
        self._state, self._stride = self._optimizer.init(self.values), 1.0
        leaves, structure = jax.tree.flatten(self._state)
        if [np.shape(leaf) for leaf in state.get("optimizer", [[]])] == [np.shape(leaf) for leaf in leaves]:
            self._state, self._stride = jax.tree.unflatten(structure, state["optimizer"]), state["stride"]
        self._program: Any = None

    def state(self) -> dict[str, Any]:
        return {"optimizer": [np.asarray(leaf) for leaf in jax.tree.leaves(self._state)], "stride": self._stride}

    def update(self, total: float) -> bool:
        """Move the parameters in ``scores.context``, where the total loss is ``total``. Returns whether they moved."""
        scores, context = self._scores, self._scores.context
        gradient = jax.tree.map(lambda g: np.nan_to_num(g / scores.divisor), scores.parameter_gradient())
        arguments = jax.tree.map(np.asarray, (gradient, self._state, self.values, total / scores.divisor))
        if self._program is None:
            key = fingerprint(jax.make_jaxpr(lambda *values: self._propose(*values))(*arguments))
            self._program = programs.compiled(key, self._propose, *arguments)
        updates, self._state = self._program(*arguments)
        for attempt in range(_TRIES):
            trial = jax.tree.map(lambda p, u: np.asarray(p + self._stride * np.asarray(u)), self.values, updates)
            scores.context = context._replace(params=scores.loss.put(trial))
            if not self._guarded or -np.inf < float(scores.value()) <= total:
                self.values, self._stride = trial, min(self._stride * (1.0 if attempt else 1.5), self._longest)
                return True
            self._stride = max(self._stride / 3, 1e-9)
        # Momentum pointed uphill, which says nothing against the stride.
        scores.context, self._stride = context, self._stride * 3 ** (_TRIES - 1)
        return False

    def _propose(self, gradient: Any, state: Any, values: Any, loss: jax.Array) -> tuple[Any, Any]:
        def refuse(*_: Any, **__: Any) -> None:
            raise ValueError(
                "This optimizer searches along a line by itself, but the loss over all rows is not one JAX function. "
                "Turn its search off, as in optax.lbfgs(linesearch=None): jaxboost shortens an update that is too long."
            )

        return self._optimizer.update(gradient, state, values, value=loss, grad=gradient, value_fn=refuse)
