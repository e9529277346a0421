"""Each setting does what it says, a bad one is refused, and tiny tables train."""

import inspect
import re
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from problems import VALID, X_NEW, N, X, Y, gaussian, l1, poisson, squared

import jaxboost as jb


def leaves_per_tree(**settings):
    nodes = jb.train(squared, X, Y, n_estimators=3, **settings).apply(X)
    return [np.unique(tree, return_counts=True)[1] for tree in nodes.T]


def test_the_size_of_trees():
    assert [len(counts) for counts in leaves_per_tree(max_depth=2)] == [4] * 3
    assert [len(counts) for counts in leaves_per_tree(max_leaves=100, min_child_weight=0)] == [100] * 3
    assert [len(counts) for counts in leaves_per_tree(max_leaves=100, max_depth=1)] == [2] * 3
    assert [len(counts) for counts in leaves_per_tree(gamma=1e4)] == [1] * 3
    assert min(counts.min() for counts in leaves_per_tree(min_samples_leaf=40)) >= 40


@pytest.mark.parametrize("step", ["auto", "gradient"])
@pytest.mark.parametrize("factor", [1e-6, 1e6])
def test_lambda_and_child_weight_count_average_rows(step, factor):
    side = np.arange(N) < 50
    data = jb.Dataset(side[:, None], side + (-1.0) ** np.arange(N) * 3, weight=np.full(N, factor))
    settings = {"n_estimators": 1, "learning_rate": 1.0, "base_score": 0.0, "step": step}
    model = jb.train(squared, data, reg_lambda=50, min_child_weight=45, **settings)
    assert model.predict(np.ones((1, 1))) == pytest.approx(0.5, abs=0.06)
    assert np.ptp(jb.train(squared, data, min_child_weight=55, **settings).predict(data)) == 0


def test_gamma_and_alpha_are_in_the_units_of_the_loss():
    side = np.arange(N) % 2
    settings = {"n_estimators": 1, "learning_rate": 1.0, "reg_lambda": 0}

    def gap(**penalty):
        return np.ptp(jb.train(squared, side[:, None], 2.0 * side, **settings, **penalty).predict(side[:, None]))

    assert gap(gamma=0.8 * N) == pytest.approx(2, abs=0.01) and gap(gamma=1.2 * N) == 0
    assert gap(reg_alpha=N / 4) == pytest.approx(1, abs=0.01)


def test_a_schedule_is_asked_for_each_round_from_zero():
    rate = optax.piecewise_constant_schedule(0.5, {2: 0.0})
    model = jb.train(squared, X, Y, n_estimators=4, learning_rate=rate)
    np.testing.assert_array_equal(
        model.predict(X), jb.train(squared, X, Y, n_estimators=2, learning_rate=0.5).predict(X)
    )


def test_subsample_draws_that_share_of_rows():
    forest = jb.train(squared, X, Y, n_estimators=30, subsample=0.3).forest
    counts = forest.count[forest.tree_offsets[:-1]]
    assert counts.mean() == pytest.approx(0.3 * N, rel=0.05) and counts.std() > 0


def test_base_score_and_no_rounds():
    assert jb.train(squared, X, Y, n_estimators=0).predict(X_NEW) == pytest.approx(Y.mean())
    model = jb.train(gaussian, X, Y, n_estimators=0, base_score=jnp.array([1, 2]), valid=VALID)
    assert model.predict(X[:1]).tolist() == [[1, 2]] and model.history["valid"] == {"loss": []}


def test_numpy_scalars_are_numbers():
    plain = {"n_estimators": 2, "learning_rate": 0.5, "max_depth": 2, "subsample": 0.5, "random_state": 7}
    arrays = {name: np.asarray(value)[()] for name, value in plain.items()}
    assert jb.train(squared, X, Y, **arrays).history == jb.train(squared, X, Y, **plain).history


@pytest.mark.parametrize(
    ("settings", "match"),
    [
        ({"learning_rte": 0.1}, "Did you mean 'learning_rate'"),
        ({"num_leaves": 31}, "Did you mean 'max_leaves'"),
        ({"eval_set": [VALID]}, "Did you mean 'valid'"),
        ({"sample_weight": Y}, r"jb.Dataset\(X, y, weight="),
        ({"link": jnp.exp}, r"jb.objective\(loss, link="),
        ({"folds": 3}, "cv takes folds"),
        ({"delta": 1.0}, "loss_kwargs"),
        ({"loss_kwargs": {"delta": 1.0}}, "loss_kwargs has the key 'delta'"),
        ({"n_estimators": 10.5}, "n_estimators must be a whole number"),
        ({"n_estimators": True}, "n_estimators must be a whole number"),
        ({"learning_rate": 0}, "positive number"),
        ({"learning_rate": "0.1"}, "positive number"),
        ({"learning_rate": lambda _: np.nan}, "schedule gave nan in round 0"),
        ({"subsample": 1.5}, "share"),
        ({"reg_lambda": -1}, "at least 0"),
        ({"gamma": np.nan}, "at least 0"),
        ({"max_leaves": 1}, "max_leaves"),
        ({"max_bin": 1}, "max_bin"),
        ({"step": "Newton"}, "one of"),
        ({"base_score": [1.0, 2.0]}, "base_score must be"),
        ({"init_model": "model.jxb"}, "jb.load"),
        ({"callbacks": [3]}, "callbacks must be"),
        ({"n_jobs": 0}, "n_jobs"),
        ({"device": "gpu"}, "device"),
        ({"random_state": np.random.default_rng(0)}, "random_state"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_a_bad_setting(settings, match):
    with pytest.raises((TypeError, ValueError), match=match):
        jb.train(squared, X, Y, **settings)


def test_y_is_given_exactly_once():
    for arguments, match in (((X,), "y is missing"), ((jb.Dataset(X, Y), Y), "holds its own y")):
        with pytest.raises(TypeError, match=match):
            jb.train(squared, *arguments)


def test_every_setting_is_documented():
    page = (Path(__file__).parents[2] / "docs" / "settings.md").read_text("utf-8")
    names = {*inspect.signature(jb.train).parameters, *inspect.signature(jb.cv).parameters}
    assert names - set(re.findall(r"`(\w+)`", page)) == set()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("n", [1, 2, 3, 5])
@pytest.mark.parametrize("settings", [{}, {"n_estimators": 5, "subsample": 0.1}, {"n_estimators": 5, "step": "newton"}])
def test_tiny_tables(n, settings):
    for loss in (squared, l1)[: 1 if "step" in settings else 2]:
        pred = jb.train(loss, X[:n], Y[:n], **settings).predict(X_NEW)
        assert np.all(np.abs(pred - Y[:n].mean()) <= 1.5 * np.ptp(Y[:n]) + 1e-6)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("settings", [{}, {"n_estimators": 5}])
@pytest.mark.parametrize(("loss", "value"), [(squared, 0.0), (l1, 7.3), (poisson, 0.0), (poisson, 7.3)])
def test_a_constant_target(loss, value, settings):
    model = jb.train(loss, X, np.full(N, value), **settings)
    pred = model.predict(X_NEW).reshape(N, -1)
    assert np.isfinite(pred).all() and pred[:, 0] == pytest.approx(value, abs=1e-4)
    assert model.n_estimators < 1000


def test_a_scale_stays_finite_on_a_constant_target():
    pred = jb.train(gaussian, X, np.full(N, 7.3), n_estimators=20).predict(X_NEW)
    assert np.isfinite(pred).all() and pred[:, 0] == pytest.approx(7.3, abs=1e-4)
