"""From what ``predict`` returns for a distribution's loss to means, quantiles and samples.

``Normal(model.predict(X)).quantile(0.9)``. They need only that array, so they work the same on a loaded model.
"""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

Seed = int | np.random.Generator | None


def _stats() -> Any:
    import scipy.stats

    return scipy.stats


class Distribution(ABC):
    """One distribution for each of n rows. Rows are the first axis of every result."""

    _row_shape: tuple[int | None, ...] = (2,)  # of one row of the prediction; None is any size

    def __init__(self, prediction: ArrayLike) -> None:
        array = np.asarray(prediction, float)
        sizes = zip(self._row_shape, array.shape[1:])
        if array.ndim != 1 + len(self._row_shape) or any(want not in (None, size) for want, size in sizes):
            raise ValueError(
                f"{type(self).__name__} takes model.predict(X) for a model of the loss with that name, "
                f"but got an array of shape {array.shape}."
            )
        self.parameters = array

    @abstractmethod
    def _scipy(self) -> Any:
        """The frozen SciPy distribution, with rows on its first axis."""

    def _quantile(self, level: float) -> np.ndarray:
        return self._scipy().ppf(level)

    def _draw(self, size: int, rng: np.random.Generator) -> np.ndarray:
        return self._scipy().rvs((size, len(self.parameters)), random_state=rng).T

    def mean(self) -> np.ndarray:
        return self._scipy().mean()

    def std(self) -> np.ndarray:
        return self._scipy().std()

    def cdf(self, y: ArrayLike) -> np.ndarray:
        """The probability of a target of at most ``y``: one number, or one for each row."""
        return self._scipy().cdf(y)

    def quantile(self, levels: ArrayLike) -> np.ndarray:
        """Shape ``(n,)`` for one level, and ``(n, len(levels))`` for several."""
        at = np.asarray(levels, float)
        if at.ndim > 1 or not np.all((at > 0) & (at < 1)):
            raise ValueError(f"levels must be one or more numbers between 0 and 1, but got {levels!r}.")
        return np.stack([self._quantile(level) for level in at], axis=1) if at.ndim else self._quantile(float(at))

    def sample(self, size: int = 1, random_state: Seed = None) -> np.ndarray:
        """``size`` independent draws for each row: ``(n, size)``."""
        return self._draw(size, np.random.default_rng(random_state))


class Normal(Distribution):
    """The predictions of `normal` or `normal_crps`."""

    def _scipy(self) -> Any:
        return _stats().norm(*self.parameters.T)


class LogNormal(Distribution):
    """The predictions of `log_normal`, in the units of ``y``."""

    def _scipy(self) -> Any:
        loc, scale = self.parameters.T
        return _stats().lognorm(scale, scale=np.exp(loc))


class StudentT(Distribution):
    """The predictions of `student_t`."""

    _row_shape = (3,)

    def _scipy(self) -> Any:
        loc, scale, df = self.parameters.T
        return _stats().t(df, loc, scale)


class Beta(Distribution):
    """The predictions of `beta`."""

    def _scipy(self) -> Any:
        mean, precision = self.parameters.T
        return _stats().beta(mean * precision, (1 - mean) * precision)


class MultivariateNormal(Distribution):
    """The predictions of `multivariate_normal`. Results gain a last axis of targets; only samples are joint."""

    _row_shape = (None, None)

    def covariance(self) -> np.ndarray:
        return self.parameters[:, 1:]

    def _scipy(self) -> Any:
        return _stats().norm(self.parameters[:, 0], np.sqrt(self.covariance().diagonal(axis1=1, axis2=2)))

    def _draw(self, size: int, rng: np.random.Generator) -> np.ndarray:
        noise = rng.standard_normal((len(self.parameters), size, self.parameters.shape[-1]))
        return self.parameters[:, :1] + noise @ np.linalg.cholesky(self.covariance()).mT


class NormalMixture(Distribution):
    """The predictions of `normal_mixture`."""

    _row_shape = (3, None)

    def _scipy(self) -> Any:
        return _stats().norm(self.parameters[:, 1], self.parameters[:, 2])

    def _mix(self, by_component: np.ndarray) -> np.ndarray:
        return (self.parameters[:, 0] * by_component).sum(axis=1)

    def mean(self) -> np.ndarray:
        return self._mix(self.parameters[:, 1])

    def std(self) -> np.ndarray:
        return np.sqrt(self._mix((self.parameters[:, 1] - self.mean()[:, None]) ** 2 + self.parameters[:, 2] ** 2))

    def cdf(self, y: ArrayLike) -> np.ndarray:
        return self._mix(self._scipy().cdf(np.asarray(y)[..., None]))

    def _quantile(self, level: float) -> np.ndarray:
        """Bisect between the lowest and the highest of the components' own quantiles."""
        own = super()._quantile(level)
        low, high = own.min(axis=1), own.max(axis=1)
        for _ in range(53):  # one step for each bit of a float64
            middle = (low + high) / 2
            is_below = self.cdf(middle) < level
            low, high = np.where(is_below, middle, low), np.where(is_below, high, middle)
        return high

    def _draw(self, size: int, rng: np.random.Generator) -> np.ndarray:
        weight, loc, scale = self.parameters.swapaxes(0, 1)
        chosen = (rng.random((len(weight), size, 1)) > weight.cumsum(axis=1)[:, None, :-1]).sum(axis=2)
        return rng.normal(np.take_along_axis(loc, chosen, axis=1), np.take_along_axis(scale, chosen, axis=1))
