"""scikit-learn estimators around `jaxboost.train`. This module needs the ``sklearn`` extra."""

import pickle
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import cloudpickle
import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.metrics import accuracy_score, r2_score
from sklearn.preprocessing import LabelEncoder
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d

from jaxboost import losses
from jaxboost.cluster import Cluster, join
from jaxboost.data.columns import read_weight
from jaxboost.data.dataset import Dataset
from jaxboost.objectives import links
from jaxboost.objectives.spec import Objective, objective
from jaxboost.training.train import train

_NESTED = "loss_kwargs__"


@dataclass(repr=False, eq=False)
class _JaxBoost(BaseEstimator):
    """What the two estimators share. A setting that is None is left to `jaxboost.train`."""

    loss: str | Callable[..., Any] = "squared"
    _: KW_ONLY
    loss_kwargs: dict[str, Any] | None = None
    n_estimators: int | None = None
    learning_rate: float | Callable[..., Any] | None = None
    max_depth: int | None = None
    max_leaves: int | None = None
    min_samples_leaf: int | None = None
    max_bin: int | None = None
    reg_lambda: float | None = None
    reg_alpha: float | None = None
    gamma: float | None = None
    min_child_weight: float | None = None
    subsample: float | None = None
    colsample_bytree: float | None = None
    colsample_bynode: float | None = None
    split_noise: float | None = None
    random_thresholds: int | None = None
    random_state: int | np.random.RandomState | None = None
    monotone_constraints: Any = None
    interaction_constraints: Any = None
    categorical_features: Any = None
    per_output: dict[Any, Any] | None = None
    base_score: Any = None
    step: str | None = None
    hessian: str | None = None
    valid: Any = None
    metrics: Any = None
    early_stopping_rounds: int | None = None
    early_stopping_metric: str | None = None
    init_model: Any = None
    callbacks: Any = None
    verbose: Any = None
    n_jobs: int | None = None
    device: Any = None
    distributed: bool | None = None

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        offset: Any = None,
        group: Any = None,
        extras: Any = None,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
        offset_val: Any = None,
        group_val: Any = None,
        extras_val: Any = None,
    ) -> Self:
        """Train on rows in any form that `jaxboost.Dataset` takes, and stop early on the ``_val`` rows if given.

        In a search, pass ``extras`` as a table: scikit-learn slices tables and arrays, but not a dict.
        """
        settings = {name: value for name, value in self.get_params(deep=False).items() if value is not None}
        settings = {name: value for name, value in settings.items() if name not in ("loss", "class_weight")}
        cluster = join(self.distributed)
        with cluster.together():
            if y is None:
                raise ValueError(f"{type(self).__name__} requires y to be passed, but the target y is None.")
            if (X_val is None) != (y_val is None) or (X_val is not None and self.valid is not None):
                raise ValueError("To validate on rows of your own, give both X_val and y_val, and leave `valid` unset.")
            y = self._read_targets(y, learn_with=cluster)
            data = self._dataset(X, y, sample_weight, offset=offset, group=group, extras=extras)
            if X_val is not None:
                columns = dict(offset=offset_val, group=group_val, extras=extras_val)
                settings["valid"] = self._dataset(X_val, self._read_targets(y_val), sample_weight_val, **columns)
            loss = self._objective(data)
        if isinstance(self.random_state, np.random.RandomState):
            settings["random_state"] = int(self.random_state.randint(2**31 - 1))
        self.model_ = train(loss, data, **settings)
        return self

    @property
    def n_features_in_(self) -> int:
        check_is_fitted(self)
        return self.model_.schema.n_features

    @property
    def feature_names_in_(self) -> np.ndarray:
        check_is_fitted(self)
        if self.model_.schema.names is None:
            raise AttributeError("There are no feature_names_in_, since X had no column names.")
        return np.array(self.model_.schema.names, object)

    @property
    def feature_importances_(self) -> np.ndarray:
        check_is_fitted(self)
        return self.model_.feature_importances()

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        nested = self.loss_kwargs if deep and isinstance(self.loss_kwargs, Mapping) else {}
        return super().get_params(deep) | {_NESTED + name: value for name, value in nested.items()}

    def set_params(self, **params: Any) -> Self:
        """Set parameters. ``loss_kwargs__name`` sets one entry of ``loss_kwargs``, and keeps the others."""
        nested = {key.removeprefix(_NESTED): params.pop(key) for key in list(params) if key.startswith(_NESTED)}
        super().set_params(**params)
        if nested:
            self.loss_kwargs = {**(self.loss_kwargs or {}), **nested}
        return self

    def _read_targets(self, y: Any, learn_with: Cluster | None = None) -> np.ndarray:
        return np.asarray(y)

    def _dataset(self, X: Any, y: Any, weight: Any, **columns: Any) -> Dataset:
        extras, n_rows = columns["extras"], y.shape[:1]
        if isinstance(extras, Mapping) and any(np.shape(column)[:1] > n_rows for column in extras.values()):
            raise ValueError(
                f"extras has more rows than y, which has {n_rows[0]}. If this is a search or a cross-validation, pass "
                "extras as a table, such as pandas.DataFrame(extras): scikit-learn does not slice a dict."
            )
        return Dataset(X, y, weight=weight, **columns)

    def _given_objective(self) -> Objective:
        if not isinstance(self.loss, str):
            return objective(self.loss)
        named = {name: loss for name, loss in vars(losses).items() if isinstance(loss, Objective)}
        if self.loss not in named:
            raise ValueError(f"loss must be a function or one of {', '.join(sorted(named))}, but it is {self.loss!r}.")
        return named[self.loss]

    def _predict(self, X: Any, **options: Any) -> np.ndarray:
        check_is_fitted(self)
        if isinstance(X, np.ndarray) and X.ndim == 2 and X.shape[1] != self.n_features_in_:
            raise ValueError(  # in the words that scikit-learn's checks require
                f"X has {X.shape[1]} features, but {type(self).__name__} is expecting {self.n_features_in_} "
                "features as input."
            )
        return self.model_.predict(X, **options)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags

    def __getstate__(self) -> dict[str, bytes]:
        return {"pickled": cloudpickle.dumps(super().__getstate__())}  # the loss may be a lambda

    def __setstate__(self, state: dict[str, bytes]) -> None:
        super().__setstate__(pickle.loads(state["pickled"]))


class JaxBoostRegressor(RegressorMixin, _JaxBoost):
    """Gradient-boosted trees for any loss, as a scikit-learn regressor.

    ``loss`` is a function, or the name of one in `jaxboost.losses`. The default, ``"squared"``, also fits a ``y`` of
    several columns. The other parameters are the settings of `jaxboost.train`; None leaves a setting at its default.
    The fitted `jaxboost.Model` is ``model_``.
    """

    def predict(self, X: Any, *, offset: Any = None, extras: Any = None) -> np.ndarray:
        """The link of each row's raw score."""
        return self._predict(X, offset=offset, extras=extras)

    def score(self, X: Any, y: Any, sample_weight: Any = None, *, offset: Any = None, extras: Any = None) -> float:
        """The R² of `predict`."""
        return r2_score(y, self.predict(X, offset=offset, extras=extras), sample_weight=sample_weight)

    def _objective(self, data: Dataset) -> Objective:
        loss = self._given_objective()
        if loss is losses.squared and data.y.ndim == 2:
            return objective(lambda pred, y: losses.squared(pred, y).sum(), n_outputs=data.y.shape[1])
        return loss

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


@dataclass(repr=False, eq=False)
class JaxBoostClassifier(ClassifierMixin, _JaxBoost):
    """Gradient-boosted trees for any loss, as a scikit-learn classifier.

    The loss gets each label as its position in ``classes_``. ``"log_loss"`` is logistic for two classes and softmax
    for more. A loss that sets neither ``n_outputs`` nor a link gets one raw score for two classes, and one per class
    for more. ``class_weight`` is ``"balanced"`` or a dict from labels to weights. The other parameters are those of
    `JaxBoostRegressor`.
    """

    loss: str | Callable[..., Any] = "log_loss"
    _: KW_ONLY
    class_weight: str | dict[Any, float] | None = None

    def predict(self, X: Any, *, offset: Any = None, extras: Any = None) -> np.ndarray:
        """The most probable label of each row."""
        likeliest = self.predict_proba(X, offset=offset, extras=extras).argmax(axis=1)
        return self.classes_[likeliest]

    def predict_proba(self, X: Any, *, offset: Any = None, extras: Any = None) -> np.ndarray:
        """``(n, n_classes)``: the loss's link, or without one the sigmoid or the softmax of the raw scores.

        One number per row is the probability of ``classes_[1]``. Several are scaled to sum to 1.
        """
        p = self._predict(X, offset=offset, extras=extras)
        if p.shape[1:] in ((), (1,)):
            p = np.column_stack([1 - p, p])
        if p.shape[1:] != self.classes_.shape or (p < 0).any():
            raise ValueError(
                f"The loss's link must give a probability for each of the {len(self.classes_)} classes, or one number "
                "from 0 to 1 for two classes. Change the link, or use model_.predict."
            )
        return p / p.sum(axis=1, keepdims=True)

    def predict_log_proba(self, X: Any, *, offset: Any = None, extras: Any = None) -> np.ndarray:
        with np.errstate(divide="ignore"):
            return np.log(self.predict_proba(X, offset=offset, extras=extras))

    def decision_function(self, X: Any, *, offset: Any = None) -> np.ndarray:
        """The raw scores. For two classes it is one number per row, which is larger for ``classes_[1]``."""
        raw = self._predict(X, offset=offset, raw=True)
        if len(self.classes_) > 2 or raw.ndim == 1:
            return raw
        return raw[:, 1] - raw[:, 0] if raw.shape[1] == 2 else raw[:, 0]

    def score(self, X: Any, y: Any, sample_weight: Any = None, *, offset: Any = None, extras: Any = None) -> float:
        """The accuracy of `predict`."""
        return accuracy_score(y, self.predict(X, offset=offset, extras=extras), sample_weight=sample_weight)

    def _read_targets(self, y: Any, learn_with: Cluster | None = None) -> np.ndarray:
        y = column_or_1d(y, warn=True)
        check_classification_targets(y)
        if learn_with is not None:
            own = np.unique(y, return_counts=True)
            every = [each for each in learn_with.gather(own) if len(each[0])] or [own]  # an empty shard has any dtype
            labels, counts = map(np.concatenate, zip(*every, strict=True))
            self._encoder = LabelEncoder().fit(labels)
            self.classes_ = classes = self._encoder.classes_
            if len(classes) < 2:
                raise ValueError(f"A classifier needs two classes or more, but y has {len(classes)} class(es).")
            self._class_weights = compute_class_weight(self.class_weight, classes=classes, y=classes)
            if self.class_weight == "balanced":  # by the rows of all processes
                sizes = np.bincount(self._encoder.transform(labels), counts)
                self._class_weights = sizes.sum() / (len(sizes) * sizes)
        return self._encoder.transform(y).astype(np.int64)

    def _dataset(self, X: Any, y: Any, weight: Any, **columns: Any) -> Dataset:
        if self.class_weight is not None:
            weight = self._class_weights[y] * (1 if weight is None else read_weight(weight, len(y)))
        return super()._dataset(X, y, weight, **columns)

    def _objective(self, data: Dataset) -> Objective:
        n_classes = len(self.classes_)
        if self.loss == "log_loss":
            return losses.logistic if n_classes == 2 else losses.softmax(n_classes)
        loss = self._given_objective()
        if loss.link is not None:
            return loss
        n_outputs = loss.n_outputs or (n_classes if n_classes > 2 else None)
        return objective(loss, n_outputs=n_outputs, link=links.sigmoid if n_outputs in (None, 1) else links.softmax)
