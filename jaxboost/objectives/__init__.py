"""From a loss to derivatives, a start value and a safe step. Knows nothing of how trees are grown."""
