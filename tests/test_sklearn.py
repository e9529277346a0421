import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, special
from sklearn.base import clone
from sklearn.metrics import make_scorer, mean_pinball_loss
from sklearn.model_selection import GridSearchCV, KFold, TimeSeriesSplit, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import jaxboost as jb
from jaxboost.sklearn import JaxBoostClassifier, JaxBoostRegressor
from jaxboost.training.settings import Settings

N = 300
rng = np.random.default_rng(0)
X = rng.normal(size=(N, 3))
Y = X[:, 0] + 0.3 * rng.normal(size=N)
GRADE = np.digitize(Y, [-0.5, 0.5])
LABELS = np.array(["low", "mid", "high"])[GRADE]

# The two checks from which scikit-learn exempts its own histogram boosters.
EXEMPT = {
    f"check_sample_weight_equivalence_on_{kind}_data": "bins and leaf sizes count rows, not weights"
    for kind in ("dense", "sparse")
}


@parametrize_with_checks(
    [JaxBoostRegressor(n_estimators=20), JaxBoostClassifier(n_estimators=20)], expected_failed_checks=lambda _: EXEMPT
)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_every_setting_of_train_is_a_parameter():
    assert set(JaxBoostRegressor().get_params()) == {"loss", "valid", *Settings.__dataclass_fields__}


def test_regressor_gives_the_model_of_train():
    settings = dict(n_estimators=10, max_depth=2, subsample=0.8, random_state=3, loss_kwargs={"delta": 0.5})
    weight, offset = 1 + np.arange(N) % 3, X[:, 1]
    expected = jb.train(jb.losses.huber, jb.Dataset(X, Y, weight=weight, offset=offset), **settings)
    actual = JaxBoostRegressor("huber", **settings).fit(X, Y, weight, offset=offset)
    assert_array_equal(actual.predict(X, offset=offset), expected.predict(X, offset=offset))


def test_tables_keep_their_names_and_categories():
    frame = pd.DataFrame({"noise": X[:, 1], "grade": LABELS})
    regressor = JaxBoostRegressor(n_estimators=40).fit(frame, Y)
    assert list(regressor.feature_names_in_) == ["noise", "grade"] and regressor.feature_importances_.argmax() == 1
    assert regressor.score(frame[["grade", "noise"]], Y) > 0.7


def test_sparse_equals_dense():
    dense = np.where(X > 0, X, 0)
    fits = [JaxBoostRegressor(n_estimators=5).fit(x, Y).predict(x) for x in (dense, sparse.csr_array(dense))]
    assert_allclose(*fits)


def test_grid_search_tunes_loss_kwargs_inside_a_pipeline():
    regressor = JaxBoostRegressor(jb.losses.quantile, n_estimators=20, loss_kwargs={"level": 0.5})
    grid = {"jaxboostregressor__loss_kwargs__level": [0.1, 0.9]}
    scoring = make_scorer(mean_pinball_loss, alpha=0.9, greater_is_better=False)
    search = GridSearchCV(make_pipeline(StandardScaler(), regressor), grid, scoring=scoring, cv=2).fit(X, Y)
    assert search.best_estimator_[-1].get_params()["loss_kwargs__level"] == 0.9
    assert regressor.loss_kwargs == {"level": 0.5}


def test_searches_slice_the_per_row_arguments():
    offset, slope = 10 * X[:, 1], 1 + np.arange(N) % 2
    regressor = JaxBoostRegressor(lambda pred, y, slope: (y - slope * pred) ** 2, n_estimators=30)
    y, columns = slope * (Y + offset), dict(offset=offset, sample_weight=np.ones(N))
    search = GridSearchCV(regressor, {"max_depth": [2]}, cv=2, error_score="raise")
    search.fit(X, y, extras=pd.DataFrame({"slope": slope}), **columns)
    assert np.corrcoef(search.predict(X), Y)[0, 1] > 0.9
    with pytest.raises(ValueError, match="pass extras as a table"):
        search.fit(X, y, extras={"slope": slope}, **columns)


def test_metadata_routing_scores_with_the_offset():
    offset = 100 * np.sin(np.arange(N))
    with sklearn.config_context(enable_metadata_routing=True):
        regressor = JaxBoostRegressor(n_estimators=20).set_fit_request(offset=True).set_score_request(offset=True)
        assert cross_val_score(regressor, X, Y + offset, params={"offset": offset}, cv=KFold(2)).min() > 0.99


def test_groups_reach_a_ranking_loss():
    ranker = JaxBoostRegressor(jb.losses.pairwise, n_estimators=10).fit(X, GRADE, group=np.arange(N) // 10)
    assert np.corrcoef(ranker.predict(X), X[:, 0])[0, 1] > 0.8


def test_validation_labels_get_the_coding_of_the_training_labels():
    some = LABELS != "high"  # "high" sorts first, so coding these rows on their own would shift the others
    classifier = JaxBoostClassifier(n_estimators=10).fit(X, LABELS, X_val=X[some], y_val=LABELS[some])
    true_class = classifier.classes_ == LABELS[some, None]
    log_loss = -classifier.predict_log_proba(X[some])[true_class].mean()
    assert classifier.model_.history["valid"]["loss"][-1] == pytest.approx(log_loss)
    assert classifier.score(X, LABELS) > 0.75
    with pytest.raises(ValueError, match="unseen labels"):
        classifier.fit(X[some], LABELS[some], X_val=X, y_val=LABELS)


def test_valid_may_be_a_splitter():
    regressor = JaxBoostRegressor(valid=TimeSeriesSplit(3), n_estimators=5).fit(X, Y)
    assert len(regressor.model_.history["valid"]["loss"]) == 5
    with pytest.raises(ValueError, match="leave `valid` unset"):
        regressor.fit(X, Y, X_val=X, y_val=Y)


def test_class_weight_multiplies_sample_weight():
    weight, by_class = 1 + np.arange(N) % 2, np.where(LABELS == "mid", 5, 1)
    weighted = JaxBoostClassifier(n_estimators=5, class_weight={"mid": 5}).fit(X, LABELS, weight)
    by_hand = JaxBoostClassifier(n_estimators=5).fit(X, LABELS, weight * by_class)
    assert_allclose(weighted.predict_proba(X), by_hand.predict_proba(X))


@pytest.mark.parametrize(
    ("loss", "y", "from_raw"),
    [
        (lambda pred, y: jnp.exp((1 - 2 * y) * pred / 2), Y > 0, lambda raw: special.expit(np.c_[-raw, raw])),
        (optax.softmax_cross_entropy_with_integer_labels, GRADE, lambda raw: special.softmax(raw, axis=1)),
        (
            jb.objective(
                lambda pred, y: jb.losses.logistic(pred, jnp.eye(3)[y]).sum(), n_outputs=3, link=jax.nn.sigmoid
            ),
            GRADE,
            lambda raw: special.expit(raw) / special.expit(raw).sum(axis=1, keepdims=True),
        ),
    ],
)
def test_probabilities_of_a_custom_loss(loss, y, from_raw):
    classifier = pickle.loads(pickle.dumps(JaxBoostClassifier(loss, n_estimators=10).fit(X, y)))
    assert_allclose(classifier.predict_proba(X), from_raw(classifier.decision_function(X)))
    assert classifier.score(X, y) > 0.75


def test_a_link_that_gives_no_probabilities_is_refused():
    classifier = JaxBoostClassifier(jb.objective(jb.losses.logistic, link=jnp.exp), n_estimators=10).fit(X, Y > 0)
    with pytest.raises(ValueError, match="must give a probability"):
        classifier.predict_proba(X)


def test_a_cloned_estimator_saves_its_link_by_name(tmp_path):
    loss = jb.objective(lambda pred, y: jnp.exp(pred) - y * pred, link=jnp.exp)
    regressor = clone(JaxBoostRegressor(loss, n_estimators=3)).fit(X, GRADE)
    regressor.model_.save(tmp_path / "model")
    assert_array_equal(jb.load(tmp_path / "model").predict(X), regressor.predict(X))


def test_an_unknown_loss_name_lists_the_known_ones():
    with pytest.raises(ValueError, match=r"one of .*poisson.*but it is 'mse'"):
        JaxBoostRegressor("mse").fit(X, Y)
