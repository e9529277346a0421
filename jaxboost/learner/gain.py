"""What a split is worth, as plain arithmetic that every learner shares.

A value may be anything with operators and ``clip``: a NumPy or JAX array, or the CPU learner's vector of candidates.
``g`` is a sum of gradients and ``h`` a sum of Hessians with lambda already on its diagonal. A *score* is twice the
decrease of the second-order model of the loss, and a split's *gain* is its children's scores less the node's own.

The functions for K outputs take sequences: ``g`` has K entries, and ``h`` has the K of the diagonal, followed, if it is
``full``, by the upper triangle row by row.
"""

# mypy: allow-untyped-defs

# A gain below this share of the node's own score is rounding error.
GAIN_TOLERANCE = 1e-12
# Rounded sums can leave a singular Hessian indefinite, so a pivot is at least this share of its diagonal entry.
PIVOT_FLOOR = 1e-4


def shrink(g, alpha):
    """Apply the L1 penalty."""
    return g - g.clip(-alpha, alpha)


def centered_square(g, h, center, alpha, has_alpha):
    """``h`` times one output's score of a child, less ``2 * center * g - center**2 * h``. It applies ``alpha`` itself.

    Over two children that term is the same for all splits of a node. With ``center`` the node's own ``g / h``, what is
    left is about the gain, so float32 is enough.
    """
    if has_alpha:
        cut = g.clip(-alpha, alpha)
        g = g - cut - center * h
        return g * g - (2.0 * center) * cut * h
    g = g - center * h
    return g * g


def pair_score(square_left, h_left, square_right, h_right):
    """The score of two children from their `centered_square`, with one division."""
    return (square_left * h_right + square_right * h_left) / (h_left * h_right)


def triangle_row(i, k):
    """Entry ``(i, j)`` of the Hessian, for ``j > i``, is ``h[triangle_row(i, k) + j]``."""
    return k + i * (2 * k - i - 3) // 2 - 1


def eliminate(g, h, k, full):
    """Run Gaussian elimination on ``g`` and ``h`` in place, and return the score ``g' inverse(h) g``.

    Afterwards the diagonal of ``h`` holds the inverse pivots.
    """
    score = g[0] * 0.0
    for i in range(k):
        pivot, row = h[i], triangle_row(i, k)
        for p in range(i if full else 0):
            above = triangle_row(p, k)
            ratio = h[above + i] * h[p]
            pivot = pivot - ratio * h[above + i]
            g[i] = g[i] - ratio * g[p]
            for j in range(i + 1, k):
                h[row + j] = h[row + j] - ratio * h[above + j]
        h[i] = 1.0 / pivot.clip(PIVOT_FLOOR * h[i], h[i])
        score = score + g[i] * g[i] * h[i]
    return score


def coupling(h, value, i, k, full):
    """What the later outputs' values add to equation ``i`` of the eliminated system."""
    total = h[i] * 0.0
    for j in range(i + 1, k if full else 0):
        total = total + h[triangle_row(i, k) + j] * value[j]
    return total


def bounded_step(g, h, value, lower, upper, k, full):
    """After `eliminate`: fill ``value`` with the Newton step, each output clipped to its bounds."""
    for i in range(k - 1, -1, -1):
        value[i] = (-(g[i] + coupling(h, value, i, k, full)) * h[i]).clip(lower[i], upper[i])


def score_at(g, h, value, k, full):
    """After `eliminate`: the score of a leaf with any ``value``, ``-2 g'value - value' h value``."""
    score = g[0] * 0.0
    for i in range(k):
        z = value[i] + coupling(h, value, i, k, full) * h[i]
        score = score - z * (2.0 * g[i] + z / h[i])
    return score


def order(low, high):
    """Make ``low <= high``: two values in the wrong order meet halfway. Returns them and their midpoint."""
    middle = 0.5 * (low + high)
    return low.clip(-1e300, middle), high.clip(middle, 1e300), middle
