"""Learning curves and importances."""

from typing import Any

import numpy as np

from jaxboost.model.model import Model
from jaxboost.plot.canvas import PLAIN, Axes, legend, new_axes, short


def learning_curves(model: Any, metric: str = "loss", *, ax: Axes | None = None) -> Axes:
    """The loss or a metric after each round, for a `Model` or the result of `cv`."""
    curves = {name: recorded[metric] for name, recorded in model.history.items() if metric in recorded}
    if not curves:
        known = sorted({name for recorded in model.history.values() for name in recorded})
        raise ValueError(f"The history has no {metric!r}. It has {known}; record more with train(metrics=...).")
    ax = ax or new_axes()
    for name, curve in curves.items():
        ax.plot(np.arange(1, len(curve) + 1), curve, label=name, marker="o" if len(curve) == 1 else "")
    if model.best_iteration is not None:
        ax.axvline(model.best_iteration, color="0.5", linestyle=":", label=f"best round ({model.best_iteration})")
    ax.set_xlabel("round")
    ax.set_ylabel(short(metric), **PLAIN)
    ax.locator_params(axis="x", integer=True)
    legend(ax)
    return ax


def importances(model: Model, kind: str = "gain", *, top: int = 20, ax: Axes | None = None) -> Axes:
    """Bars for the ``top`` features by `Model.feature_importances`."""
    shares = model.feature_importances(kind)
    order = np.argsort(-shares, kind="stable")[:top][::-1]
    ax = ax or new_axes(height=1.2 + 0.25 * len(order))
    bars = ax.barh(np.arange(len(order)), 100 * shares[order])
    ax.bar_label(bars, fmt="%.1f", padding=3, fontsize="small")
    ax.set_yticks(np.arange(len(order)), [short(model.schema.labels[j]) for j in order], **PLAIN)
    ax.set_xlabel(f"share of {'splits' if kind == 'split' else kind} (%)", **PLAIN)
    ax.margins(x=0.1, y=0.02)
    return ax
