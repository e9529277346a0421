"""The fitted model."""

import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from numbers import Integral
from typing import Any

import jax
import numpy as np

from jaxboost.data.columns import read_extras, read_offset
from jaxboost.data.dataset import Dataset
from jaxboost.data.schema import Schema
from jaxboost.model.atomic import PathLike
from jaxboost.model.code import Code, HeldLink, require_read
from jaxboost.model.forest import Forest
from jaxboost.model.predictor import Predictor
from jaxboost.model.shap import Explainer
from jaxboost.model.shortcut import Shortcut
from jaxboost.model.tables import importances, node_frame
from jaxboost.objectives import scoring
from jaxboost.objectives.spec import Objective


def on_accelerator(X: Any) -> bool:
    return type(X) is not np.ndarray and isinstance(X, jax.Array) and next(iter(X.devices())).platform != "cpu"


def _to_host(leaf: Any) -> Any:
    """A JAX array of numbers becomes NumPy's, which a file can hold and a forked process can read."""
    return np.asarray(leaf) if isinstance(leaf, jax.Array) and isinstance(leaf.dtype, np.dtype) else leaf


class Model:
    """A sum of trees, as `train` and `load` return it. It does not change, and threads may share it.

    Attributes:
        forest: the trees.
        schema: the columns that it was trained on.
        outputs: the outputs' names, or None.
        history: the loss and the metrics after each round, by data set and name.
        best_iteration: the number of rounds, if early stopping chose it.
        best_score: the validation score after that round.
        n_jobs: the threads that predict. It may be set.
    """

    def __init__(
        self,
        *,
        forest: Forest,
        schema: Schema,
        base: np.ndarray,
        scalar: bool,
        outputs: Sequence[str] | None = None,
        objective: Objective | None = None,
        link: Callable[..., Any] | None = None,
        loss_kwargs: dict[str, Any] | None = None,
        params: Any = None,
        history: dict[str, dict[str, list[float]]] | None = None,
        best_iteration: int | None = None,
        best_score: float | None = None,
        state: dict[str, Any] | None = None,
        n_jobs: int | None = None,
    ) -> None:
        self.forest, self.schema, self.base, self.scalar = forest, schema, np.array(base, np.float64), scalar
        self.outputs = None if outputs is None else tuple(outputs)
        loss_kwargs = {name: jax.tree.map(_to_host, value) for name, value in (loss_kwargs or {}).items()}
        self._loss_kwargs, self._params, self.state, self.n_jobs = Code(loss_kwargs), Code(params), state or {}, n_jobs
        self.history, self.best_iteration, self.best_score = history or {}, best_iteration, best_score
        if link is None and objective is not None:
            link = objective.link
        self._objective, self._link = Code(objective), HeldLink(link)

    @property
    def objective(self) -> Objective | None:
        """The loss, or None if the model came from a file."""
        return self._objective.value

    @property
    def link(self) -> Callable[..., Any] | None:
        return self._link.value

    @property
    def loss_kwargs(self) -> dict[str, Any]:
        return self._loss_kwargs.value

    @property
    def params(self) -> Any:
        """The loss's parameters, or None. Entry r on the first axis of each leaf is in use after r rounds."""
        return self._params.value

    @property
    def base_score(self) -> float | np.ndarray:
        """The raw score before the first tree."""
        return float(self.base[0]) if self.scalar else self.base.copy()

    @property
    def n_estimators(self) -> int:
        """The number of rounds."""
        return self.forest.n_rounds

    @property
    def feature_names(self) -> list[str]:
        """The columns' names, or x0, x1, ... for an array."""
        return list(self.schema.labels)

    @property
    def loss_params(self) -> Any:
        """The loss's learned parameters, or None."""
        return self._params_after(self.n_estimators)

    def predict(
        self, X: Any, *, raw: bool = False, offset: Any = None, extras: Any = None, n_estimators: int | None = None
    ) -> np.ndarray:
        """The link of each row's raw score.

        Args:
            X: rows in any form that `train` takes. A `Dataset` brings its own offset and extras.
            raw: return the raw scores, (n,) or (n, K).
            offset: added to the raw scores.
            extras: per-row columns that the link takes by name.
            n_estimators: use only this many rounds.
        """
        is_one_row = type(X) is np.ndarray and X.ndim == 2 and len(X) == 1
        if is_one_row and offset is extras is n_estimators is None:
            result = self._shortcut.predict(X, raw)
            if result is not None:
                return result
        n_rounds = self._rounds(n_estimators)
        n_trees = self.forest.round_offsets.item(n_rounds)
        if on_accelerator(X) and self._device_forest and X.shape[1:] == (self.schema.n_features,):
            scores, extras = self._start(X, len(X), offset, extras)
            with jax.enable_x64(True):
                scores = np.array(self._device_forest.add(X, scores, n_trees))
        else:
            matrix = self._encode(X)
            scores, extras = self._start(X, matrix.shape[0], offset, extras)
            self._predictor.add(matrix, scores, 0, n_trees, self.n_jobs)
        return self._finish(scores, raw, extras, n_rounds)

    def staged_predict(
        self, X: Any, *, raw: bool = False, offset: Any = None, extras: Any = None
    ) -> Iterator[np.ndarray]:
        """What `predict` returns after round 1, after round 2, and so on."""
        matrix, trees = self._encode(X), self.forest.round_offsets.tolist()
        scores, extras = self._start(X, matrix.shape[0], offset, extras)
        for done in range(1, len(trees)):
            self._predictor.add(matrix, scores, trees[done - 1], trees[done], self.n_jobs)
            yield self._finish(scores.copy(), raw, extras, done)

    def evaluate(self, data: Any, metrics: Any = (), *, loss: Any = None) -> dict[str, float]:
        """The loss and the metrics on a `Dataset` or ``(X, y)``. A model from a file needs its ``loss`` again."""
        if isinstance(data, tuple | list) and len(data) == 2:
            data = Dataset(*data)
        if not isinstance(data, Dataset):
            raise TypeError(f"evaluate takes a Dataset or a pair (X, y), but got {type(data).__name__}.")
        data.require_rows()
        if loss is not None:
            return self.with_loss(loss).evaluate(data, metrics)
        if self.objective is None and not metrics:
            raise ValueError(
                "A model file holds no code, so this model has no loss. Pass it as loss=, or give metrics."
            )
        raw = self.predict(data, raw=True)
        return scoring.evaluate(
            self.objective, self.link, raw, data.targets, metrics, self.loss_kwargs, self.loss_params
        )

    def with_loss(self, loss: Any) -> "Model":
        """A copy that has ``loss``, and its link if it has one: for a model from a file, which holds no code."""
        n_outputs = None if self.scalar else len(self.base)
        objective = loss if isinstance(loss, Objective) else Objective(loss, n_outputs)
        if objective.n_outputs != n_outputs:
            raise ValueError(f"The model has n_outputs={n_outputs}, but this loss has n_outputs={objective.n_outputs}.")
        changed = copy.copy(self)
        changed._objective, changed._link = Code(objective), HeldLink(objective.link or self.link)
        if objective.params is not None:
            structure, leaves = jax.tree.structure(objective.params), jax.tree.leaves(self.params)
            if len(jax.tree.leaves(objective.params)) != len(leaves):
                raise ValueError(f"The model learned {len(leaves)} arrays of params, but this loss has {structure}.")
            changed._params = Code(jax.tree.unflatten(structure, leaves))
        return changed

    def shift(self, delta: Any) -> "Model":
        """A copy with ``delta``, one number or one per output, added to `base_score`."""
        delta = np.asarray(delta, np.float64)
        if delta.shape not in ((), self.base.shape) or not np.isfinite(delta).all():
            raise ValueError(f"delta must be a finite number, or one per output ({len(self.base)}), but it is {delta}.")
        shifted = copy.copy(self)
        shifted.base = self.base + delta
        return shifted

    def apply(self, X: Any) -> np.ndarray:
        """(n, trees) int32: the leaf that each row reaches, as the ``node`` of `trees_to_frame`."""
        return self._predictor.leaves(self._encode(X), self.n_jobs)

    def shap_values(self, X: Any, *, offset: Any = None) -> np.ndarray:
        """Each feature's share of each raw score: (n, d + 1), or (n, d + 1, K). Rows sum to the raw score.

        The last column is the expected value, plus the row's offset if there is one.
        """
        matrix = self._encode(X)
        values = self._explainer.explain(matrix, self._start(X, matrix.shape[0], offset, None)[0], self.n_jobs)
        return values[..., 0] if self.scalar else values

    def feature_importances(self, kind: str = "gain") -> np.ndarray:
        """(d,): each feature's share of the splits' ``"gain"``, number (``"split"``) or weight (``"cover"``)."""
        return importances(self.forest, self.schema.n_features, kind)

    def trees_to_frame(self) -> Any:
        """A pandas frame with a row for each node."""
        names = ["value"] if self.scalar else [f"value_{name}" for name in self.outputs or range(len(self.base))]
        return node_frame(self.forest, self.schema, names)

    def save(self, path: PathLike) -> None:
        """Write the model to one file of data, for `load`. If that fails, an earlier file stays as it was."""
        from jaxboost.model.file import save

        save(self, path)

    def encode(self, X: Any) -> Any:
        """``X`` as the float64 matrix that an exported model takes; CSR if it is sparse."""
        from jaxboost.export.encoding import encode

        return encode(self.schema, X.X if isinstance(X, Dataset) else X)

    def encoding(self) -> list[dict[str, Any]]:
        """What `encode` does to each column, as data that JSON can hold."""
        from jaxboost.export.encoding import describe

        return describe(self.schema)

    def to_jax(self, raw: bool = True) -> Callable[..., jax.Array]:
        """A pure function ``f(x, offset=None, **extras)`` of encoded rows, (d,) or (..., d), for jit and vmap."""
        from jaxboost.export.jax_function import to_jax

        return to_jax(self, raw)

    def to_onnx(self, path: PathLike, *, dtype: Any = np.float64) -> None:
        """Write an ONNX model from encoded rows ``X`` of that ``dtype`` to ``raw`` scores."""
        from jaxboost.export.onnx_file import to_onnx

        to_onnx(self, path, dtype)

    def to_lightgbm(self, path: PathLike) -> None:
        """Write a LightGBM text model from encoded rows to raw scores."""
        from jaxboost.export.lightgbm_file import to_lightgbm

        to_lightgbm(self, path)

    def __repr__(self) -> str:
        forest = self.forest
        facts = {
            "loss": self.objective and self.objective.name,
            "n_estimators": forest.n_rounds,
            "n_trees": forest.n_trees if forest.n_trees != forest.n_rounds else None,
            "n_leaves": int((~forest.is_split).sum()),
            "n_features": self.schema.n_features,
            "outputs": None if self.scalar else self.outputs or forest.n_outputs,
            "best_score": self.best_score and float(f"{self.best_score:.6g}"),
        }
        return f"Model({', '.join(f'{name}={fact!r}' for name, fact in facts.items() if fact is not None)})"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not hasattr(Model, name)}  # no cached property

    @functools.cached_property
    def _predictor(self) -> Predictor:
        return Predictor(self.forest, self.schema.n_features)

    @functools.cached_property
    def _shortcut(self) -> Shortcut:
        return Shortcut(self._predictor.row_tables, self.schema, self.base, self.scalar, self._link)

    @functools.cached_property
    def _explainer(self) -> Explainer:
        return Explainer(self.forest, self._predictor.walk)

    @functools.cached_property
    def _device_forest(self) -> Any:
        """None if the rows must be encoded first, which happens on the host."""
        from jaxboost.export.encoding import takes_array_as_is
        from jaxboost.export.jax_function import DeviceForest

        return DeviceForest(self.forest, self.schema) if takes_array_as_is(self.schema) else None

    def _encode(self, X: Any) -> Any:
        return self.schema.encode(X.X if isinstance(X, Dataset) else X)

    def _params_after(self, n_rounds: int) -> Any:
        return None if self.params is None else jax.tree.map(lambda stacked: stacked[n_rounds].copy(), self.params)

    def _rounds(self, n_estimators: Any) -> int:
        most = self.forest.n_rounds
        if n_estimators is None:
            return most
        if (
            isinstance(n_estimators, bool)
            or not isinstance(n_estimators, Integral)
            or not 0 <= int(n_estimators) <= most
        ):
            raise ValueError(f"n_estimators must be a whole number from 0 to {most}, but it is {n_estimators!r}.")
        return int(n_estimators)

    def _start(self, X: Any, n_rows: int, offset: Any, extras: Any) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """The rows' (n, K) scores before the first tree, and their extras."""
        offset = None if offset is None else read_offset(offset, n_rows)
        extras = {} if extras is None else read_extras(extras, n_rows)
        if extras:
            require_read(extras, self._link, self._objective)
        if isinstance(X, Dataset):
            offset, extras = X.targets.offset if offset is None else offset, X.targets.extras | extras
        scores = np.empty((n_rows, len(self.base)))
        scores[:] = self.base
        if offset is not None:
            if offset.shape[1:] not in ((), self.base.shape):
                raise ValueError(f"offset must have shape {(n_rows,)} or {scores.shape}, but it has {offset.shape}.")
            scores += offset if offset.ndim == 2 else offset[:, None]
        return scores, extras

    def _finish(self, scores: np.ndarray, raw: bool, extras: dict[str, np.ndarray], n_rounds: int) -> np.ndarray:
        scores = scores.ravel() if self.scalar else scores
        if raw:
            return scores
        return self._link.apply(scores, extras, self._loss_kwargs, self._params_after(n_rounds), self.n_jobs)
