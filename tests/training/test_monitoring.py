"""History, metrics, early stopping and callbacks."""

import jax.numpy as jnp
import numpy as np
import pytest
from problems import VALID, WEIGHT, X_NEW, Y_NEW, N, X, Y, gaussian, jittered, l1, poisson, scaled, squared

import jaxboost as jb

GROUP = np.arange(N) % 70


def mae(pred, y):
    return np.abs(pred - y).mean()


def test_history_is_the_weighted_mean_after_each_round():
    valid = jb.Dataset(*VALID, weight=WEIGHT[::-1])
    model = jb.train(squared, jb.Dataset(X, Y, weight=WEIGHT), valid=valid, n_estimators=5)
    for name, x, y, weight in (("train", X, Y, WEIGHT), ("valid", *VALID, WEIGHT[::-1])):
        expected = [np.average(squared(pred, y), weights=weight) for pred in model.staged_predict(x)]
        np.testing.assert_allclose(model.history[name]["loss"], expected, rtol=1e-12)
    assert model.best_iteration is None and model.n_estimators == 5


def test_metrics_of_every_scope():
    def worst(pred, y, mask):
        return jnp.max(jnp.where(mask, jnp.abs(pred - y), 0))

    def cost(pred, y, weight, price, factor):
        return factor * np.sum(weight * price * pred)

    metrics = [jb.metric(l1, scope="row"), jb.metric(worst, scope="group"), cost, poisson]
    metrics += [jb.metric(lambda pred, y: pred > 0, raw=True, name="positive")]
    y, ids = np.floor(np.abs(Y)), {g: 1.0 + g % 3 for g in range(70)}
    data = jb.Dataset(X, y, group=GROUP, group_weight=ids, extras={"price": WEIGHT})
    model = jb.train(poisson, data, valid=data, n_estimators=3, metrics=metrics, loss_kwargs={"factor": 2.0})
    pred, weight = model.predict(X), 1.0 + GROUP % 3
    expected = {
        "loss": np.average(pred - y * np.log(pred), weights=weight),
        "l1": np.average(abs(pred - y), weights=weight),
        "worst": np.average([abs(pred - y)[g == GROUP].max() for g in ids], weights=list(ids.values())),
        "cost": 2 * np.sum(weight * WEIGHT * pred),
        "positive": np.average(pred > 1, weights=weight),
    }
    expected["poisson"] = expected["loss"]
    for series in model.history.values():
        assert {name: values[-1] for name, values in series.items()} == pytest.approx(expected)
    assert model.evaluate(data, metrics) == pytest.approx(expected)


def test_a_link_with_extras_and_params_feeds_the_metrics():
    loss = jb.objective(scaled, link=lambda raw, params, unit: unit * jnp.stack([raw, jnp.exp(params["log_scale"])]))
    metrics = {"scale": lambda pred, y: pred[:, 1].mean(), "row": jb.metric(lambda pred, y: pred[1], scope="row")}
    model = jb.train(loss, jb.Dataset(X, Y, extras={"unit": WEIGHT}), n_estimators=4, metrics=metrics)
    expected = WEIGHT.mean() * np.exp(model.loss_params["log_scale"])
    assert [model.history["train"][name][-1] for name in metrics] == pytest.approx([expected] * 2)


def test_scikit_learns_metrics_get_their_own_order_weights_and_direction():
    scores = pytest.importorskip("sklearn.metrics")
    valid = jb.Dataset(*VALID, weight=WEIGHT)
    metrics = [scores.r2_score, jb.metric(scores.mean_absolute_percentage_error, name="mape")]
    model = jb.train(
        squared, X, Y, valid=valid, metrics=metrics, early_stopping_metric="r2_score", early_stopping_rounds=3
    )
    pred, history = model.predict(X_NEW), model.history["valid"]
    assert model.best_score == max(history["r2_score"])
    assert model.best_score == pytest.approx(scores.r2_score(Y_NEW, pred, sample_weight=WEIGHT))
    mape = scores.mean_absolute_percentage_error(Y_NEW, pred, sample_weight=WEIGHT)
    assert history["mape"][model.best_iteration - 1] == pytest.approx(mape)


def test_a_metric_that_writes_to_its_arguments_harms_nothing():
    def in_place(pred, y):
        pred -= y
        y *= 0
        return np.abs(pred).mean()

    history = jb.train(squared, X, Y.copy(), n_estimators=3, metrics=[in_place, mae]).history["train"]
    assert history["in_place"] == history["mae"]
    assert history["mae"] == jb.train(squared, X, Y, n_estimators=3, metrics=mae).history["train"]["mae"]


def test_a_metric_that_ignores_weights_is_pointed_out():
    with pytest.warns(UserWarning, match="mae ignores the row weights"):
        jb.train(squared, jb.Dataset(X, Y, weight=WEIGHT), n_estimators=1, metrics=[mae])


@pytest.mark.parametrize(
    ("settings", "match"),
    [
        ({"metrics": ["auc"]}, "must be a function"),
        ({"metrics": [mae, mae]}, "would be called 'mae'"),
        ({"metrics": [lambda pred, y: pred[:3]]}, "one number, or one per row"),
        ({"metrics": [lambda pred, y: None]}, "one number, or one per row"),
        ({"metrics": [lambda pred, y: ("error", 0.5)]}, "one number, or one per row"),
        ({"metrics": [lambda pred, y, price: 0]}, "needs the argument 'price'"),
        ({"metrics": [mae], "early_stopping_metric": "rmse"}, r"one of \['loss', 'mae'\]"),
    ],
)
def test_bad_metrics(settings, match):
    with pytest.raises((TypeError, ValueError), match=match):
        jb.train(squared, X, Y, n_estimators=1, valid=VALID, **settings)


@pytest.mark.parametrize("maximize", [False, True])
def test_early_stopping_on_a_metric(maximize, tmp_path):
    script = iter(np.repeat([5, 4, np.nan, 3, 3, 3.5, 4, 0], 2) * (-1 if maximize else 1))
    metric = jb.metric(lambda pred, y: next(script), maximize=maximize, name="scripted")
    settings = {"metrics": [metric], "early_stopping_metric": "scripted", "early_stopping_rounds": 3}
    model = jb.train(scaled, X, Y, valid=VALID, n_estimators=100, **settings)
    assert (model.best_iteration, abs(model.best_score), len(model.history["valid"]["loss"])) == (4, 3, 7)
    model.save(tmp_path / "model")
    plain = jb.train(scaled, X, Y, n_estimators=4)
    for each in (model, jb.load(tmp_path / "model")):
        np.testing.assert_array_equal(each.predict(X_NEW), plain.predict(X_NEW))
        assert each.loss_params == plain.loss_params


def test_early_stopping_carries_nothing_over_to_the_next_fit():
    data, valid = jb.Dataset(X, Y), jb.Dataset(*VALID)
    first, second = (jb.train(gaussian, data, valid=valid, early_stopping_rounds=5) for _ in range(2))
    assert first.history == second.history
    assert first.best_iteration == 1 + np.argmin(first.history["valid"]["loss"])
    assert first.evaluate(valid)["loss"] == pytest.approx(first.best_score)


def test_validation_fixes_the_key_and_the_iteration():
    model = jb.train(jittered, X, Y, valid=VALID, n_estimators=4, learning_rate=lambda _: 0.0, random_state=5)
    assert len(set(model.history["valid"]["loss"])) == 1 and len(set(model.history["train"]["loss"])) == 4
    assert model.evaluate(VALID)["loss"] == pytest.approx(model.history["valid"]["loss"][-1])


def test_valid_as_a_splitter_carries_everything_along():
    splitter = pytest.importorskip("sklearn.model_selection").TimeSeriesSplit(4)
    data = jb.Dataset(X, Y, weight=WEIGHT, offset=X[:, 3])
    by_hand = jb.train(squared, data.take(slice(400)), valid=data.take(slice(400, None)), n_estimators=3)
    assert jb.train(squared, data, valid=splitter, n_estimators=3).history == by_hand.history


def test_valid_must_be_like_the_training_rows():
    def loss(pred, y, scale=1.0):
        return scale * squared(pred, y)

    plain, extended = jb.Dataset(X, Y), jb.Dataset(X, Y, extras={"scale": WEIGHT})
    for data, valid, match in (
        (extended, VALID, r"has \['scale'\], but valid has not"),
        (plain, extended, r"valid has \['scale'\]"),
        (jb.Dataset(X, Y, offset=Y), VALID, "offset"),
        (plain, (X, X), "y has shape"),
        (plain, (X[:, :2], Y), "features|columns"),
        (plain, 0.2, "valid must be"),
        (plain, [VALID, VALID], "valid must be"),
    ):
        with pytest.raises((TypeError, ValueError), match=match):
            jb.train(loss, data, valid=valid)


def test_a_callback_sees_each_round_and_can_stop():
    states = []
    model = jb.train(squared, X, Y, n_estimators=50, callbacks=[lambda state: state.iteration == 4, states.append])
    assert model.n_estimators == 4 and [state.iteration for state in states] == [1, 2, 3, 4]
    for state in states:
        assert (
            state.history
            == state.model.history
            == {"train": {"loss": model.history["train"]["loss"][: state.iteration]}}
        )
        np.testing.assert_array_equal(state.model.predict(X), model.predict(X, n_estimators=state.iteration))


@pytest.mark.parametrize(("answer", "n_rounds"), [(np.True_, 1), (jnp.array(True), 1), (17, 3), ([0], 3), (None, 3)])
def test_only_true_stops(answer, n_rounds):
    assert jb.train(squared, X, Y, n_estimators=3, callbacks=lambda state: answer).n_estimators == n_rounds
