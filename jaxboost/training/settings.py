"""The settings of a fit, checked. docs/settings.md says what each means."""

import difflib
import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any, TypeVar

from jaxboost.model.model import Model
from jaxboost.objectives.scoring import as_metrics
from jaxboost.threads import thread_count

MAX_DEPTH, MAX_LEAVES = 1000, 2**17

Entry = TypeVar("Entry", bound=Callable[..., Any])

_OTHER_NAMES = {
    "n_estimators": "num_boost_round num_iterations num_round iterations max_iter n_rounds rounds",
    "learning_rate": "eta lr rate shrinkage_rate",
    "max_depth": "depth",
    "max_leaves": "num_leaves max_leaf_nodes grow_policy",
    "min_samples_leaf": "min_data_in_leaf min_child_samples",
    "min_child_weight": "min_sum_hessian_in_leaf",
    "reg_lambda": "lambda lambda_l2 l2_leaf_reg l2_regularization",
    "reg_alpha": "alpha lambda_l1",
    "gamma": "min_split_loss min_gain_to_split min_split_gain",
    "subsample": "bagging_fraction",
    "colsample_bytree": "feature_fraction",
    "random_state": "seed random_seed",
    "n_jobs": "nthread num_threads thread_count",
    "valid": "eval_set evals valid_sets",
    "metrics": "metric eval_metric feval",
    "categorical_features": "cat_features categorical_feature",
    "init_model": "xgb_model",
    "folds": "nfold n_splits cv",
}
_ELSEWHERE = {
    "weight sample_weight offset base_margin init_score extras group qid group_weight cluster": (
        "Per-row arguments belong to the data: jb.Dataset(X, y, weight=, offset=, extras=, group=, cluster=)."
    ),
    "link n_outputs num_class outputs params optimizer scope": (
        "It describes the loss: jb.objective(loss, link=, n_outputs=, params=, optimizer=, scope=)."
    ),
    "objective obj fobj": "The loss is the first argument: a function loss(pred, y), or one from jb.losses.",
    "valid folds": "train takes valid, and cv takes folds.",
}
_WHOLE = {
    "n_estimators": (0, 10**7),
    "early_stopping_rounds": (1, 10**7),
    "max_depth": (-1, MAX_DEPTH),
    "max_leaves": (2, MAX_LEAVES),
    "min_samples_leaf": (1, 2**31),
    "random_thresholds": (0, 2**16),
    "random_state": (0, 2**63 - 1),
}
_NON_NEGATIVE = ("reg_lambda", "reg_alpha", "gamma", "min_child_weight", "split_noise")
_SHARES = ("subsample", "colsample_bytree", "colsample_bynode")
_CHOICES = {"step": ("auto", "newton", "gradient"), "hessian": ("auto", "full", "diagonal")}


@dataclass(frozen=True, eq=False)
class Settings:
    """None means the default, which may depend on the data: see `defaults`."""

    n_estimators: Any = None
    metrics: Any = None
    early_stopping_rounds: Any = None
    early_stopping_metric: Any = None
    learning_rate: Any = None
    max_depth: Any = None
    max_leaves: Any = None
    min_samples_leaf: Any = None
    max_bin: Any = 255
    reg_lambda: Any = None
    reg_alpha: Any = 0.0
    gamma: Any = 0.0
    min_child_weight: Any = None
    subsample: Any = None
    colsample_bytree: Any = None
    colsample_bynode: Any = None
    split_noise: Any = None
    random_thresholds: Any = None
    random_state: Any = 0
    monotone_constraints: Any = None
    interaction_constraints: Any = None
    categorical_features: Any = None
    per_output: Any = None
    base_score: Any = None
    step: Any = "auto"
    hessian: Any = "auto"
    loss_kwargs: Any = None
    init_model: Any = None
    callbacks: Any = None
    verbose: Any = None
    n_jobs: Any = None
    device: Any = "auto"
    distributed: Any = False

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "Settings":
        """Check a user's keyword arguments."""
        for name in given:
            if name not in cls.__dataclass_fields__:
                raise TypeError(f"{name!r} is not a setting. {_suggestion(name)}")
        values = {name: _checked(name, value) for name, value in given.items() if value is not None}
        values["metrics"], values["loss_kwargs"] = as_metrics(values.get("metrics")), {**values.get("loss_kwargs", {})}
        settings = cls(**values)
        known = ["loss", *(metric.name for metric in settings.metrics)]
        if settings.early_stopping_metric not in (None, *known):
            raise ValueError(f"early_stopping_metric must be one of {known}, not {settings.early_stopping_metric!r}.")
        if settings.init_model is not None and settings.base_score is not None:
            raise ValueError("init_model brings its own start value. Remove base_score, or use init_model.shift().")
        return settings

    @property
    def stops_early(self) -> bool:
        asked = self.early_stopping_rounds is not None or self.early_stopping_metric is not None
        return asked or self.n_estimators is None


def _suggestion(name: str) -> str:
    for names, hint in _ELSEWHERE.items():
        if name in names.split():
            return hint
    known = list(Settings.__dataclass_fields__)
    close = [ours for ours, others in _OTHER_NAMES.items() if name in others.split()]
    close = close or difflib.get_close_matches(name, [*known, "valid", "folds"], 1)
    if close:
        return f"Did you mean {close[0]!r}?"
    return f"A loss's own hyper-parameters go in loss_kwargs. The settings are {', '.join(known)}."


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def _checked(name: str, value: Any) -> Any:
    def require(holds: bool, what: str) -> None:
        if not holds:
            raise ValueError(f"{name} must be {what}, but it is {value!r:.80}.")

    if getattr(value, "shape", None) == () and name != "base_score":
        value = value.item()
    if name in _WHOLE:
        least, most = _WHOLE[name]
        whole = isinstance(value, Integral) and not isinstance(value, bool)
        require(whole and least <= value <= most, f"a whole number from {least:,} to {most:,}")
    elif name in _NON_NEGATIVE:
        require(_is_number(value) and value >= 0, "a number of at least 0")
    elif name in _SHARES:
        require(_is_number(value) and 0 < value <= 1, "a share above 0 and at most 1")
    elif name in _CHOICES:
        require(isinstance(value, str) and value in _CHOICES[name], f"one of {_CHOICES[name]}")
    elif name == "learning_rate":
        require(callable(value) or (_is_number(value) and value > 0), "a positive number or an optax schedule")
    elif name in ("loss_kwargs", "per_output"):
        require(isinstance(value, Mapping), "a dict")
    elif name == "init_model":
        require(isinstance(value, Model), "a jb.Model (jb.load reads one from a file)")
    elif name in ("verbose", "distributed"):
        require(isinstance(value, Integral), "True or False")
    elif name == "n_jobs":
        thread_count(value)
    elif name == "callbacks":
        value = list(value) if isinstance(value, Iterable) else [value]
        require(all(map(callable, value)), "a list of functions callback(state)")
    return float(value) if name in _NON_NEGATIVE + _SHARES else value


def takes_settings(entry: Entry) -> Entry:
    """Show the settings in the signature of a function that takes them as ``**settings``."""
    signature = inspect.signature(entry)
    own = [p for p in signature.parameters.values() if p.kind != p.VAR_KEYWORD]
    more = [inspect.Parameter(f.name, inspect.Parameter.KEYWORD_ONLY, default=f.default) for f in fields(Settings)]
    entry.__signature__ = signature.replace(parameters=own + more)  # type: ignore[attr-defined]
    return entry
