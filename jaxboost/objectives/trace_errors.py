"""Turn a failure to trace a loss into an error in the user's terms."""

import contextlib
import gc
import re
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jaxboost.data.targets import Targets
from jaxboost.objectives.spec import Objective

Result = TypeVar("Result")


class LossError(ValueError, TypeError):
    """A loss that cannot be trained as it is. The message says why, and what to do."""


_REMEDIES = (
    (
        jax.errors.TracerBoolConversionError,
        "it branches in Python on an array (`if`, `and`, `or`, or the built-in max or min). "
        "Use jnp.where(condition, a, b), jnp.maximum or jnp.minimum.",
    ),
    (
        jax.errors.TracerArrayConversionError,
        "it hands an array to NumPy or SciPy. Use jax.numpy (jnp.log for np.log) and jax.scipy, "
        "and wrap a NumPy table in jnp.asarray before indexing it.",
    ),
    (
        jax.errors.NonConcreteBooleanIndexError,
        "it selects entries with a boolean mask, which gives no fixed shape. Use jnp.where(mask, values, 0).",
    ),
    (
        (jax.errors.ConcretizationTypeError, jax.errors.TracerIntegerConversionError),
        "it turns an array into a Python number (float, int, range, a list index or the math module). "
        "Keep to jax.numpy (jnp.log for math.log) and jnp.where.",
    ),
)


@contextlib.contextmanager
def explained(objective: Objective, targets: Targets) -> Iterator[None]:
    """Re-raise whatever tracing the loss raises as a `LossError` with a remedy."""
    try:
        yield
    except LossError:
        raise
    except Exception as error:
        remedy = next((text for kind, text in _REMEDIES if isinstance(error, kind)), None)
        if remedy is None:
            remedy = f"{type(error).__name__}: {str(error).strip()[:400]}\n{_what_it_gets(objective, targets)}"
        raise LossError(f"The function {objective.name} cannot be traced by JAX: {remedy}") from error


def past_narrowed_arrays(trace: Callable[[], Result]) -> Result:
    """``trace()``, even if the function captures a NumPy array that a 32-bit ``jit`` has seen.

    While that program is cached, JAX gives its 32-bit copy for the array, but still takes it for a 64-bit one.
    """
    try:
        return trace()
    except (TypeError, ValueError) as error:
        if not re.search(r"(float|int|f|i)32", str(error)):
            raise
    jax.clear_caches()
    gc.collect()
    return trace()


def _what_it_gets(objective: Objective, targets: Targets) -> str:
    rows = {"row": (), "group": ("group size",), "all": (len(targets),)}[objective.scope]
    outputs = () if objective.n_outputs is None else (objective.n_outputs,)
    text = (
        f'With scope="{objective.scope}" it is called as loss(pred, y, ...), with pred of shape {rows + outputs} '
        f"and y of shape {rows + targets.y.shape[1:]} and type {targets.y.dtype}."
    )
    if not outputs:
        return text + " If pred should be a vector, say so with jb.objective(loss, n_outputs=K)."
    return text + " To use y as an index, pass whole numbers, or write y.astype(int)."


def require_one_number(value: Any, objective: Objective, pred_shape: Any, y_shape: Any) -> jax.Array:
    """The loss's result as a float64 scalar."""
    name = objective.name
    if value is None or isinstance(value, tuple | list | dict):
        raise LossError(
            f"The function {name} must return one number, the loss, but it returns {type(value).__name__}. "
            "Return the loss alone: jaxboost works out the derivatives."
        )
    value = jnp.asarray(value)
    if value.size != 1:
        scalar_pred = objective.scope == "row" and objective.n_outputs is None
        outputs = f", or give pred one entry per target with jb.objective({name}, n_outputs=K)" if scalar_pred else ""
        raise LossError(
            f'The function {name} must return one number with scope="{objective.scope}", but it returns a vector of '
            f"shape {value.shape} for pred of shape {pred_shape} and y of shape {y_shape}. "
            f"Add its entries up with jnp.sum{outputs}."
        )
    return value.reshape(()).astype(jnp.float64)


def require_no_broadcast(traced: Any, objective: Objective, n: int) -> None:
    """With one output, pred is a column, and ``pred - y`` pairs every row with every other."""
    if n > 1 and any(getattr(var.aval, "shape", ()) == (n, n) for eqn in traced.eqns for var in eqn.outvars):
        raise LossError(
            f"The function {objective.name} broadcasts pred, of shape ({n}, 1), to an {n} x {n} matrix. "
            "Write pred[:, 0], or leave n_outputs out to get a vector."
        )
