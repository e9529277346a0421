"""Pictures of a model and of a loss. Each function draws on matplotlib axes, given or new, and returns them."""

try:
    import matplotlib  # noqa: F401
except ImportError as error:
    raise ImportError('jaxboost.plot needs matplotlib: pip install "jaxboost-trees[plot]".') from error

from jaxboost.plot.dependence import partial_dependence
from jaxboost.plot.diagram import tree
from jaxboost.plot.loss_shape import loss
from jaxboost.plot.summaries import importances, learning_curves

__all__ = ["importances", "learning_curves", "loss", "partial_dependence", "tree"]
