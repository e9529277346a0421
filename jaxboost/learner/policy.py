"""The limits and the rules for rounding and for categories that every learner follows. docs/learners.md explains."""

from jaxboost.cluster import Cluster

MAX_ROWS = 2**30  # every row adds at least 1 to an int32
RIGHT, LEFT, UNSEEN = range(3)  # where a split sends missing values

# A gradient of fewer units is rounded at random, without bias, so that a small signal beside outliers survives.
# Larger ones are rounded to the nearest, which keeps equal rows equal.
DITHER_BELOW = 16.0

FEW_LEVELS = 8  # up to here, every subset of levels is tried
RARE_ROWS = 7.0  # levels with less curvature than this many average rows move as one, with the node's own step
PRIOR_ROWS = 100.0  # any other level's step is shrunk to the node's as if by this many rows
# The share by which a level is shrunk is its doubt. The side with less doubt may have this much in all...
DOUBT_ALLOWED = 8.0
# ...times the square of the levels' spread, where that is above this multiple of the spread of pure noise.
NOISE_SPREAD = 0.8
# Free grouping fits noise better than a threshold does. When features are compared, each level beyond two (up to
# FEW_LEVELS more) costs this share of what a leaf gains on noise.
LEVEL_COST = 0.8
POWER_STEPS = 3


def count_rows(n_own: int, cluster: Cluster) -> int:
    """The rows of all processes."""
    n_rows = sum(cluster.gather(n_own))
    if n_rows > MAX_ROWS:
        raise ValueError(f"Trees grow on at most {MAX_ROWS:,} rows, but there are {n_rows:,}. Train on a sample.")
    return n_rows


def headroom(n_rows: int) -> float:
    """What a lane may sum to so that it fits an int32 after each row is rounded up, and its size was a little low."""
    return (2.0**31 - 1 - n_rows) / 1.001
