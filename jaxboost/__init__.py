"""Gradient-boosted trees for any loss written in JAX."""

import importlib
from typing import Any

from jaxboost import losses
from jaxboost.data.dataset import Dataset
from jaxboost.model.file import load
from jaxboost.model.model import Model
from jaxboost.objectives.inspection import LossReport, check_loss, derivatives
from jaxboost.objectives.spec import Metric, Objective, metric, objective
from jaxboost.objectives.trace_errors import LossError
from jaxboost.training.cross_validation import CVResult, cv
from jaxboost.training.train import train

__version__ = "0.1.0"
__all__ = [
    "CVResult",
    "Dataset",
    "LossError",
    "LossReport",
    "Metric",
    "Model",
    "Objective",
    "check_loss",
    "cv",
    "derivatives",
    "load",
    "losses",
    "metric",
    "objective",
    "train",
]


def __getattr__(name: str) -> Any:
    if name in ("plot", "sklearn"):  # these need optional packages
        return importlib.import_module(f"jaxboost.{name}")
    raise AttributeError(f"module 'jaxboost' has no attribute {name!r}")
