"""The catalogue of ready-made losses: plain JAX functions with no derivative in them.

A loss is NaN where ``y`` is outside its range, so that training stops and names the row. optax and SciPy are imported
inside the functions that use them, because loading a model imports this package for its links.
"""

from jaxboost.losses.classes import focal, logistic, multilabel, ordinal, ordinal_cuts, softmax
from jaxboost.losses.counts import (
    gamma,
    negative_binomial,
    poisson,
    tweedie,
    tweedie_likelihood,
    tweedie_power,
    zero_inflated_poisson,
)
from jaxboost.losses.distributions import (
    beta,
    log_normal,
    multivariate_normal,
    normal,
    normal_crps,
    normal_mixture,
    student_t,
)
from jaxboost.losses.predictive import Beta, LogNormal, MultivariateNormal, Normal, NormalMixture, StudentT
from jaxboost.losses.ranking import listwise, ndcg, ndcg_weighted, pairwise
from jaxboost.losses.regression import cauchy, expectile, huber, l1, log_cosh, quantile, quantiles, squared
from jaxboost.losses.survival import aft, cox

__all__ = [
    "Beta",
    "LogNormal",
    "MultivariateNormal",
    "Normal",
    "NormalMixture",
    "StudentT",
    "aft",
    "beta",
    "cauchy",
    "cox",
    "expectile",
    "focal",
    "gamma",
    "huber",
    "l1",
    "listwise",
    "log_cosh",
    "log_normal",
    "logistic",
    "multilabel",
    "multivariate_normal",
    "ndcg",
    "ndcg_weighted",
    "negative_binomial",
    "normal",
    "normal_crps",
    "normal_mixture",
    "ordinal",
    "ordinal_cuts",
    "pairwise",
    "poisson",
    "quantile",
    "quantiles",
    "softmax",
    "squared",
    "student_t",
    "tweedie",
    "tweedie_likelihood",
    "tweedie_power",
    "zero_inflated_poisson",
]
