"""`cv`: its folds, and its out-of-fold predictions."""

import numpy as np
import pandas as pd
import pytest
from problems import WEIGHT, N, X, Y, gaussian, poisson, squared

import jaxboost as jb

selection = pytest.importorskip("sklearn.model_selection")
PATIENT = np.random.default_rng(0).integers(60, size=N)


def test_each_fold_is_the_fit_on_its_own_rows():
    x, y = np.round(X).clip(-1, 1), np.floor(np.abs(Y))  # few values, so that every fold has the same bins
    data = jb.Dataset(x, y, weight=WEIGHT, offset=X[:, 3] / 5)
    result = jb.cv(poisson, data, folds=3, n_estimators=6, max_depth=2)
    assert sorted(np.concatenate([held for _, held in result.splits])) == list(range(N))
    for rows, held in result.splits:
        alone = jb.train(poisson, data.take(rows), n_estimators=6, max_depth=2)
        np.testing.assert_allclose(result.oof[held], alone.predict(data.take(held)), rtol=1e-9)
    np.testing.assert_allclose(result.oof, np.exp(result.oof_raw))
    pooled = np.average(result.oof - y * result.oof_raw, weights=WEIGHT)
    assert result.history["valid"]["loss"][-1] == pytest.approx(pooled)


def test_the_folds_stop_together_at_the_best_mean():
    result = jb.cv(gaussian, X, Y, folds=2, early_stopping_rounds=4)
    losses = result.history["valid"]["loss"]
    assert result.best_iteration == 1 + np.argmin(losses) == len(losses) - 4 and result.best_score == min(losses)
    assert [model.n_estimators for model in result.models] == [result.best_iteration] * 2
    assert result.oof.shape == (N, 2) and "2 folds" in repr(result)
    assert np.mean(result.oof[:, 1] + (Y - result.oof[:, 0]) ** 2 / np.exp(2 * result.oof[:, 1]) / 2) == pytest.approx(
        result.best_score
    )


@pytest.mark.parametrize("folds", [4, selection.GroupKFold(4)])
@pytest.mark.parametrize("argument", ["cluster", "group"])
def test_clusters_stay_whole(folds, argument):
    data = jb.Dataset(X, Y, **{argument: [f"patient {i}" for i in PATIENT]})
    for rows, held in jb.cv(squared, data, folds=folds, n_estimators=1).splits:
        assert not set(PATIENT[rows]) & set(PATIENT[held]) and 100 < len(held) < 150


def test_groups_stay_whole_beside_other_clusters():
    group, cluster = np.arange(N) // 2, np.where(np.arange(N) % 10 == 0, -np.arange(N), (np.arange(N) + 1) // 2)
    for rows, held in jb.cv(squared, jb.Dataset(X, Y, group=group, cluster=cluster), n_estimators=1).splits:
        assert not set(group[rows]) & set(group[held]) and not set(cluster[rows]) & set(cluster[held])


def test_a_rare_class_is_spread_over_the_folds():
    y = 1.0 * (np.arange(N) < 10)
    assert [y[held].sum() for _, held in jb.cv(squared, X, y, n_estimators=1).splits] == [2] * 5


def test_rows_held_out_never_or_twice():
    pairs = [(np.arange(200), np.arange(200, 400)), (np.arange(N) < 250, range(300, N))]
    result = jb.cv(squared, X, Y, folds=iter(pairs), n_estimators=2)
    first, second = (model.predict(X) for model in result.models)
    expected = np.concatenate([np.full(200, np.nan), first[200:300], (first + second)[300:400] / 2, second[400:]])
    np.testing.assert_allclose(result.oof, expected)


def test_rows_of_weight_zero_are_predicted_but_change_nothing():
    kept = np.arange(N) % 7 > 0
    whole = jb.cv(squared, jb.Dataset(X, Y, weight=1.0 * kept), n_estimators=3)
    dropped = jb.cv(squared, jb.Dataset(X[kept], Y[kept], weight=np.ones(kept.sum())), n_estimators=3)
    assert whole.history == dropped.history and np.isfinite(whole.oof).all()


def test_a_splitter_sees_the_table_and_the_order_of_cluster_ids():
    class ByYear:
        def split(self, table, y, groups):
            yield np.flatnonzero(table["year"] < 50), np.flatnonzero(groups == groups.max())

    data = jb.Dataset(pd.DataFrame({"year": PATIENT}, index=np.arange(N)[::-1]), Y, cluster=PATIENT)
    ((rows, held),) = jb.cv(squared, data, folds=ByYear(), n_estimators=1).splits
    assert PATIENT[rows].max() == 49 and set(PATIENT[held]) == {59}


@pytest.mark.parametrize(
    ("settings", "match"),
    [
        ({"folds": 1}, "folds must be from 2"),
        ({"folds": N + 1}, r"clusters \(500\)"),
        ({"folds": 0.2}, "a number, a scikit-learn splitter"),
        ({"folds": []}, "no split"),
        ({"folds": [([0, 1], [N])]}, "positions below 500"),
        ({"folds": [([0, 1], [])]}, "non-empty"),
        ({"folds": PATIENT % 3}, "pair"),
        ({"nfold": 3}, "Did you mean 'folds'"),
        ({"valid": (X, Y)}, "train takes valid"),
    ],
)
def test_bad_folds(settings, match):
    with pytest.raises((TypeError, ValueError), match=match):
        jb.cv(squared, X, Y, n_estimators=1, **settings)
