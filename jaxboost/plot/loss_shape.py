"""A loss, its derivatives, and the curvature that training uses in place of the second."""

from typing import Any

import numpy as np

from jaxboost.data.dataset import Dataset
from jaxboost.objectives import inspection, programs
from jaxboost.objectives.loss import Loss
from jaxboost.objectives.spec import objective
from jaxboost.plot.canvas import PLAIN, Axes, legend, new_axes, output_position, short

N_POINTS = 400  # even, so that no point sits on a kink in the middle


def loss(
    loss: Any,
    y: Any = 0.0,
    span: tuple[float, float] = (-4.0, 4.0),
    *,
    output: str | int = 0,
    at: Any = 0.0,
    ax: Any = None,
    **arguments: Any,
) -> Any:
    """One row's loss, g, h and training curvature against the raw score. Returns the three axes, or the one given.

    The curvature is what the safe step gives to rows that are spread evenly over ``span``.

    Args:
        loss: a row loss.
        y: the row's target.
        span: the lowest and highest raw score.
        output: with several outputs, the one to vary.
        at: the raw scores of the others.
        ax: three axes, for the loss, g and the curvatures; or one for all.
        **arguments: the row's extras, the loss's hyper-parameters, and ``params``.
    """
    described = objective(loss, params=arguments.pop("params", None))
    if described.scope != "row":
        raise ValueError(f'Only a row loss can be drawn, but {described.name} has scope="{described.scope}".')
    n_outputs = described.n_outputs or 1
    k, x = output_position(described.outputs, n_outputs, output), np.linspace(*span, N_POINTS)
    raw = np.broadcast_to(np.asarray(at, np.float64), (N_POINTS, n_outputs)).copy()
    raw[:, k] = x
    rows = (described, raw if described.n_outputs else x, np.broadcast_to(y, (N_POINTS, *np.shape(y))))
    with programs.precise():
        bound = Loss(described, Dataset(raw, rows[2]).targets, arguments)
        values = np.asarray(bound.terms(bound.put(raw), bound.data(slice(N_POINTS), N_POINTS), bound.context()))
    grad, hess = inspection.derivatives(*rows, loss_kwargs=arguments)
    curvature = inspection.training_curvature(*rows, loss_kwargs=arguments)

    axes = new_axes(10.5, 3.2, 3) if ax is None else ax
    first, second, third = [axes] * 3 if isinstance(axes, Axes) else np.ravel(axes)
    first.plot(x, values, color="0.15", label="loss")
    second.plot(x, grad.reshape(N_POINTS, -1)[:, k], color="C0", label="g")
    third.plot(x, hess.reshape(N_POINTS, n_outputs, -1)[:, k, k], color="C1", label="h")
    third.plot(x, curvature.reshape(N_POINTS, -1)[:, k], "--", color="C2", label="used in training")
    name = f", {short(described.outputs[k])}" if described.outputs else f" {k}" * (n_outputs > 1)
    for panel, title in ((third, "curvature"), (second, "gradient g"), (first, short(described.name))):
        panel.set_title(title, **PLAIN)
        panel.set_xlabel(f"raw score{name}", **PLAIN)
    for panel in (second, third):
        panel.axhline(0, color="0.8", linewidth=0.8, zorder=0)
    third.set_ylim(top=np.dot(third.get_ylim(), [-0.25, 1.25]))  # room for the legend
    legend(third)
    return axes
