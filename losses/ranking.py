"""Rank products from what shoppers chose: the Plackett-Luce likelihood of each shopper's first three picks.

The baseline is a classifier of "picked or not", which ignores the order and what else was on the shelf.
The shoppers are simulated.
"""

import jax
import jax.numpy as jnp
import numpy as np

import jaxboost as jb

PICKS = 3


@jb.objective(scope="group")
def plackett_luce(pred, y, mask):
    """y is 3 for the first pick, 2 for the second, 1 for the third and 0 for the products left on the shelf."""
    loss = 0.0
    for grade in range(1, PICKS + 1):
        loss += jax.nn.logsumexp(pred, where=mask & (y <= grade)) - jnp.sum(pred, where=mask & (y == grade))
    return loss


def shoppers(n, rng):
    shopper = np.repeat(np.arange(n), rng.integers(5, 30, n))
    X = rng.normal(size=(len(shopper), 6)) + 1.5 * rng.normal(size=(n, 6))[shopper]  # each shelf has its own kind
    appeal = X[:, 0] + 2 * np.sin(X[:, 1]) + 0.5 * X[:, 2] * (X[:, 3] > 0) + rng.gumbel(size=len(X))
    y = np.empty(len(X), int)
    y[np.lexsort((-appeal, shopper))] = np.maximum(PICKS - np.arange(len(X)) + np.searchsorted(shopper, shopper), 0)
    return jb.Dataset(X, y, group=shopper)


def main(small=False):
    rng, n = np.random.default_rng(0), 300 if small else 3_000
    settings = {"n_estimators": 60, "max_depth": 3} if small else {}
    train, test = shoppers(n, rng), shoppers(n, rng)

    model = jb.train(plackett_luce, train, **settings)
    classifier = jb.train(jb.losses.logistic, jb.Dataset(train.X, train.y > 0, cluster=train.group), **settings)

    ndcg = [jb.losses.ndcg(5)]
    ours, baseline = (one.evaluate(test, ndcg, loss=plackett_luce)["ndcg@5"] for one in (model, classifier))
    print(f"Held-out NDCG@5: {ours:.3f}, against {baseline:.3f} for a classifier (higher is better)")
    return 1 - ours, 1 - baseline


if __name__ == "__main__":
    main()
