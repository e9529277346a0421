"""Partial dependence: the mean prediction when one feature is set to the same value in every row."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter

from jaxboost import losses
from jaxboost.data.dataset import Dataset
from jaxboost.data.schema import Schema
from jaxboost.data.values import DATETIME, DURATION, NUMERIC
from jaxboost.model.model import Model
from jaxboost.objectives.links import link_name
from jaxboost.plot.canvas import PLAIN, Axes, legend, new_axes, output_position, short

DISTRIBUTIONS = {
    "normal": losses.Normal,
    "normal_crps": losses.Normal,
    "log_normal": losses.LogNormal,
    "student_t": losses.StudentT,
    "beta": losses.Beta,
    "normal_mixture": losses.NormalMixture,
}
LEVELS = (0.05, 0.25, 0.5, 0.75, 0.95)
MOST_LEVELS, MOST_LABELS = 20, 12


def partial_dependence(
    model: Model,
    X: Any,
    feature: str | int,
    *,
    bands: bool | Callable[[np.ndarray], Any] | None = None,
    output: str | int | None = None,
    raw: bool = False,
    n_points: int = 60,
    n_rows: int = 500,
    ax: Axes | None = None,
) -> Axes:
    """The mean prediction against one feature: a line for each output, or bands.

    Args:
        model: the model.
        X: the rows to average over; a `Dataset` if the model needs an offset or extras.
        feature: its name or position. Of a categorical one, the 20 most common levels are drawn.
        bands: True if the outputs are ascending quantiles, or a distribution such as ``jaxboost.losses.Normal``.
            By default, the catalogue's quantile and distribution losses get bands.
        output: draw this output only.
        raw: draw raw scores.
        n_points: the most values of a numeric feature to try.
        n_rows: the most rows to use, drawn at random.
        ax: where to draw.
    """
    j, matrix = model.schema.index(feature), model.schema.encode(X.X if isinstance(X, Dataset) else X)
    column = matrix[:, j] if isinstance(matrix, np.ndarray) else matrix[:, [j]].toarray().ravel()
    grid = _grid(model.schema, j, column.astype(np.float64), n_points)
    if bands is None and not raw and output is None:
        bands = _catalogue_bands(model)

    rows = np.random.default_rng(0).permutation(len(column))[:n_rows]
    targets = X.targets.take(rows) if isinstance(X, Dataset) else None
    on_codes, sample, means = copy.copy(model), matrix[rows].astype(np.float64), []
    on_codes.schema = Schema(None, (NUMERIC,) * model.schema.n_features)
    for value in grid:
        changed = _with_column(sample, j, value)
        if targets is not None:
            changed = Dataset(changed, targets.y, offset=targets.offset, extras=targets.extras)
        predicted = on_codes.predict(changed, raw=raw)
        predicted = bands(predicted).quantile(LEVELS) if callable(bands) else predicted
        means.append(np.average(predicted, axis=0, weights=targets.weight if targets else None).ravel())
    curves = np.array(means, np.float64).T

    outputs = model.outputs if model.outputs and len(model.outputs) == len(curves) else None
    names = [f"{level:.0%}" for level in LEVELS] if callable(bands) else outputs or range(len(curves))
    labels = [f"output {name}" if isinstance(name, int) else short(name) for name in names]
    if output is not None:
        k = output_position(outputs, len(curves), output)
        curves, labels = curves[k : k + 1], labels[k : k + 1]
    ax = ax or new_axes()
    _draw(ax, _label_axis(ax, model.schema, j, grid), curves, labels, bool(bands), j in model.schema.categories)
    what = "predicted quantile" if bands else "raw score" if raw else "prediction"
    ax.set_ylabel(f"mean {what}" + (f", {labels[0]}" if output is not None else ""), **PLAIN)
    return ax


def _catalogue_bands(model: Model) -> Any:
    if model.link and link_name(model.link) == "sorted_outputs":
        return True
    objective = model.objective
    in_catalogue = objective and getattr(objective.fn, "__module__", "").startswith(losses.__name__)
    return DISTRIBUTIONS.get(objective.name) if objective and in_catalogue else None


def _grid(schema: Schema, j: int, column: np.ndarray, n_points: int) -> np.ndarray:
    values = column[np.isfinite(column)]
    if j in schema.categories:
        values = values[values < len(schema.categories[j])]
    distinct, counts = np.unique(values, return_counts=True)
    if not len(distinct):
        raise ValueError(f"Column {schema.labels[j]!r} of X has no finite value or known level to draw.")
    if j in schema.categories:
        return np.sort(distinct[np.argsort(-counts, kind="stable")[:MOST_LEVELS]])
    return distinct if len(distinct) <= n_points else np.unique(np.quantile(values, np.linspace(0.01, 0.99, n_points)))


def _with_column(matrix: Any, j: int, value: float) -> Any:
    if isinstance(matrix, np.ndarray):
        matrix[:, j] = value
        return matrix
    from scipy.sparse import csr_array, hstack

    return hstack([matrix[:, :j], csr_array(np.full((matrix.shape[0], 1), value)), matrix[:, j + 1 :]], format="csr")


def _label_axis(ax: Axes, schema: Schema, j: int, grid: np.ndarray) -> np.ndarray:
    """Name the feature and its values on the x axis, and return the grid's positions on it."""
    ax.set_xlabel(short(schema.labels[j]) + " (seconds)" * (schema.kind(j) == DURATION), **PLAIN)
    if j in schema.categories:
        levels = [short(schema.categories[j][int(code)], 20) for code in grid]
        slanted: dict[str, Any] = dict(rotation=40, ha="right", rotation_mode="anchor")
        crowded = len(levels) * max(map(len, levels)) > 50
        ax.set_xticks(np.arange(len(grid)), levels, **PLAIN, **slanted if crowded else {})
        return np.arange(len(grid))
    if schema.kind(j) == DATETIME:
        ax.xaxis.set_major_locator(locator := AutoDateLocator())
        ax.xaxis.set_major_formatter(ConciseDateFormatter(locator))
        return grid.astype("datetime64[us]")
    return grid / 1e6 if schema.kind(j) == DURATION else grid


def _draw(ax: Axes, x: np.ndarray, curves: np.ndarray, labels: list[str], bands: bool, discrete: bool) -> None:
    n_bands, style = len(curves) // 2 if bands else 0, "o" if discrete or len(x) == 1 else "-"
    for k in range(n_bands):
        named = n_bands <= 3 or k in (0, n_bands - 1)
        label = f"{labels[k]} to {labels[-1 - k]}" if named else None
        shade: dict[str, Any] = {"color": colormaps["Blues"](0.12 + 0.36 * (k + 0.5) / n_bands), "label": label}
        if discrete:
            ax.bar(x, curves[-1 - k] - curves[k], 0.5, curves[k], **shade)
            ax.use_sticky_edges = False
        else:
            ax.fill_between(x, curves[k], curves[-1 - k], linewidth=0, **shade)
    for k in range(n_bands, len(curves) - n_bands):
        ax.plot(x, curves[k], style, label=labels[k])
    if len(curves) > 1 and (bands or len(curves) <= MOST_LABELS):
        legend(ax)
