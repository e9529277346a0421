"""What `train` does with no settings."""

import jax.numpy as jnp
import numpy as np
import pytest
from problems import NOISE, NOISE_NEW, X_NEW, Y_NEW, N, X, Y, gaussian, l1, poisson, scaled, signal, squared
from scipy import optimize, stats

import jaxboost as jb

SIDE = (np.arange(N) % 2.0)[:, None]
SIDES = np.array([[0.0], [1.0]])
SHARP, SHARP_NEW = signal(X) + 0.3 * NOISE, signal(X_NEW) + 0.3 * NOISE_NEW  # trees fit these far too well


@pytest.fixture(scope="module")
def model():
    return jb.train(squared, X, Y, n_jobs=1)


@pytest.fixture(scope="module")
def distribution():
    return jb.train(gaussian, X, SHARP)


def test_no_settings_beat_plain_early_stopping(model):
    plain = jb.train(squared, X, Y, valid=(X_NEW, Y_NEW), n_estimators=1000, early_stopping_rounds=50)
    assert model.evaluate((X_NEW, Y_NEW))["loss"] < plain.best_score


def test_the_model_learns_from_every_row(model):
    assert (model.forest.count[model.forest.roots] == N).sum() == model.n_estimators
    assert model.base_score == pytest.approx(Y.mean())


def test_history_and_rounds_agree(distribution):
    train, valid = (distribution.history[name]["loss"] for name in ("train", "valid"))
    stages = list(distribution.staged_predict(X_NEW[:5]))
    assert len(train) == len(valid)
    assert distribution.best_iteration == distribution.n_estimators == len(stages) == np.argmin(valid) + 1
    assert distribution.best_score == min(valid)
    np.testing.assert_allclose(stages[-1], distribution.predict(X_NEW[:5]))


def test_intervals_cover_new_rows(distribution):
    mean, log_scale = distribution.predict(X_NEW).T
    assert 0.85 < np.mean(np.abs(SHARP_NEW - mean) < 1.645 * np.exp(log_scale)) < 0.96
    stopped = jb.train(gaussian, X, SHARP, valid=(X_NEW, SHARP_NEW))
    assert distribution.evaluate((X_NEW, SHARP_NEW))["loss"] < stopped.best_score


def test_units_and_threads_change_nothing(model):
    np.testing.assert_array_equal(jb.train(squared, X, Y, n_jobs=2).predict(X_NEW), model.predict(X_NEW))
    other = jb.train(lambda pred, y: 1e-8 * squared(pred, y), X, 1000 * Y)
    np.testing.assert_allclose(other.predict(X_NEW) / 1000, model.predict(X_NEW), atol=1e-4)


def test_a_number_of_rounds_is_plain_boosting():
    plain = {"learning_rate": 0.1, "max_depth": 6, "random_thresholds": 0}
    models = [jb.train(squared, X, Y, n_estimators=5, **settings) for settings in ({}, plain)]
    np.testing.assert_array_equal(models[0].predict(X), models[1].predict(X))
    assert models[0].best_iteration is None


def test_settings_and_constraints_survive_calibration():
    per_output = {"mean": {"monotone_constraints": {0: 1}}, "log_scale": {"features": []}}
    fitted = jb.train(gaussian, X, SHARP, per_output=per_output, max_depth=2, learning_rate=0.5)
    line = np.tile(X_NEW[0], (50, 1))
    line[:, 0] = np.linspace(-3, 3, 50)
    assert fitted.forest.depths().max() == 2
    assert (np.diff(fitted.predict(line)[:, 0]) >= 0).all()
    assert np.ptp(fitted.predict(X_NEW)[:, 1]) == 0


def test_noise_is_not_learnt():
    mean, log_scale = jb.train(gaussian, X, NOISE).predict(X_NEW).T
    assert mean.std() < 0.2 and np.abs(log_scale).mean() < 0.15


def test_distant_medians():
    y = np.where(SIDE[:, 0], 5000, 10) + NOISE
    np.testing.assert_allclose(jb.train(l1, SIDE, y).predict(SIDES), [np.median(y[::2]), np.median(y[1::2])], atol=0.2)


def test_rare_counts_beside_large_ones():
    y = np.random.default_rng(0).poisson(np.where(SIDE[:, 0], 50_000, 0.01))
    np.testing.assert_allclose(jb.train(poisson, SIDE, y).predict(SIDES), [y[::2].mean(), y[1::2].mean()], rtol=0.01)


def test_scores_stay_in_the_domain():
    y = np.exp(Y / 2)
    assert (jb.train(lambda pred, y: y / pred + jnp.log(pred), X, y).predict(X) > 0).all()


@pytest.mark.parametrize("n_rows", [1, 2, 5, 10, 20])
def test_tiny_tables(n_rows):
    x = np.arange(n_rows, dtype=float)[:, None]
    assert np.abs(jb.train(squared, x, x[:, 0]).predict(x) - x[:, 0]).max() <= 0.15 * n_rows


@pytest.mark.parametrize("n_different", [0, 1])
def test_constant_target(n_different):
    y = np.where(np.arange(N) < n_different, 4.0, 3.0)
    np.testing.assert_allclose(np.median(jb.train(squared, X, y).predict(X)), 3.0, atol=0.01)


def test_learned_params_suit_the_refitted_model():
    fitted = jb.train(scaled, X, Y)
    assert np.exp(fitted.loss_params["log_scale"]) == pytest.approx(np.std(Y - fitted.predict(X)), rel=0.2)


def test_a_callback_sees_each_round_once_and_can_stop():
    seen = []
    fitted = jb.train(squared, X, Y, callbacks=[lambda state: seen.append(state.iteration) or state.iteration == 12])
    assert seen == list(range(1, 13)) and fitted.n_estimators == 12


def test_an_offset_is_not_calibrated():
    offset = 100 * NOISE_NEW
    fitted = jb.train(squared, jb.Dataset(X, Y + offset, offset=offset))
    assert np.std(fitted.predict(X_NEW) - signal(X_NEW)) < 0.9


def test_a_continued_model_keeps_its_first_rounds():
    first = jb.train(squared, X, Y, n_estimators=3)
    continued = jb.train(squared, X, Y, init_model=first)
    np.testing.assert_array_equal(continued.predict(X, n_estimators=3), first.predict(X))
    assert continued.best_score == continued.history["valid"]["loss"][continued.n_estimators - 1]


@pytest.mark.parametrize("seed", [4, 5])
def test_a_learned_dispersion_is_not_shrunk_by_overfitting(seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(5000, 5))
    mean = np.exp(1 + 0.6 * X[:, 0] + 0.5 * np.sin(2 * X[:, 1]) + 0.4 * (X[:, 2] > 0) * X[:, 3])
    y = rng.poisson(mean * rng.gamma(5, 0.2, len(X)))
    oracle = optimize.minimize_scalar(
        lambda a: -stats.nbinom.logpmf(y, 1 / a, 1 / (1 + mean * a)).sum(), bounds=(0.01, 1)
    )
    learned = np.exp(jb.train(jb.losses.negative_binomial, X, y).loss_params["log_dispersion"])
    assert learned == pytest.approx(oracle.x, rel=0.07)  # on training residuals alone it is a fifth too low


@pytest.mark.parametrize("split", [6, 8])
def test_a_scale_does_not_collapse_on_a_target_with_few_values(table, split):
    wine, splits = table("uci_wine"), table("uci_splits")
    is_test = wine.index.isin(splits.row[(splits.dataset == "uci_wine") & (splits.split == split)])
    X, y = wine.drop(columns="target").to_numpy(float), wine.target.to_numpy(float)
    loss = jb.objective(lambda pred, y: ((y - pred[0]) / jnp.exp(pred[1])) ** 2 / 2 + pred[1], n_outputs=2)
    assert jb.train(loss, X[~is_test], y[~is_test]).predict(X)[:, 1].min() > np.log(y.std() / 4)


def test_deep_trees_need_a_clear_lead(table):
    letter = table("letter")
    X, y = letter.drop(columns="target"), np.unique(letter.target, return_inverse=True)[1]
    test, train = np.split(np.random.default_rng(0).permutation(len(y)), [len(y) // 5])
    chances = jb.train(jb.losses.softmax(26), X.iloc[train], y[train]).predict(X.iloc[test])
    assert -np.log(chances[np.arange(len(test)), y[test]]).mean() < 0.07  # depth 11 barely wins its trial, for 0.081
