import jax.numpy as jnp
import numpy as np
import pytest
from random_models import first, random_forest, random_model, random_rows, slow_leaves, slow_scores

import jaxboost as jb
from jaxboost.model.forest import Forest


def squared(pred, y):
    return (pred - y) ** 2


OBJECTIVES = [
    jb.objective(squared),
    jb.objective(squared, link=jnp.sin),
    jb.losses.poisson,
    jb.losses.logistic,
    jb.losses.normal,
]


def model_and_rows(n_outputs=None, **fields):
    model = random_model(0, n_outputs=n_outputs, **fields)
    return model, random_rows(0, model.forest, n_rows=50)


@pytest.mark.parametrize(("n_outputs", "offset_shape"), [(None, (50,)), (1, (50,)), (3, (50,)), (3, (50, 3))])
def test_raw_scores_add_base_offset_and_trees_in_that_order(n_outputs, offset_shape):
    model, X = model_and_rows(n_outputs)
    offset = np.random.default_rng(0).normal(size=offset_shape)
    expected = slow_scores(model.forest, X, model.base + offset.reshape(50, -1))
    expected = expected[:, 0] if n_outputs is None else expected
    np.testing.assert_array_equal(model.predict(X, offset=offset), expected, strict=True)
    np.testing.assert_array_equal(model.predict(jb.Dataset(X, np.zeros(50), offset=offset)), expected)
    assert model.predict(X[:0]).shape == (0, *expected.shape[1:])


@pytest.mark.parametrize("objective", OBJECTIVES, ids=repr)
@pytest.mark.parametrize("n_trees", [0, 5, 16, 19])
def test_a_row_alone_gets_the_same_bits_as_in_a_batch(objective, n_trees):
    forest = random_forest(0, [None] * 3, objective.n_outputs or 1, n_trees)
    model = random_model(0, [None] * 3, objective.n_outputs, forest=forest, objective=objective)
    X = random_rows(0, forest, [None] * 3, 20)
    for raw in (True, False):
        alone = np.concatenate([model.predict(row[None], raw=raw) for row in X])
        np.testing.assert_array_equal(alone, model.predict(X, raw=raw), strict=True)


def test_a_stored_link_gives_the_same_in_a_large_batch():
    model, X = model_and_rows(3, objective=jb.losses.softmax(3), n_jobs=2)
    np.testing.assert_array_equal(model.predict(np.tile(X, (300, 1))), np.tile(model.predict(X), (300, 1)))


def test_each_stage_uses_its_own_rounds_and_params():
    def link(raw, params, exposure, power):
        return raw * params["scale"] + exposure**power

    params, objective = {"scale": np.arange(7.0)}, jb.objective(squared, link=link)
    model, X = model_and_rows(objective=objective, params=params, loss_kwargs={"power": 2.0})
    extras = {"exposure": np.arange(50.0)}
    stages = list(model.staged_predict(X, extras=extras))
    assert len(stages) == model.n_estimators == 6
    assert model.loss_params == {"scale": 6.0}
    for done, stage in enumerate(stages, 1):
        raw = slow_scores(first(model.forest, done), X, model.base)[:, 0]
        np.testing.assert_allclose(stage, raw * done + np.arange(50.0) ** 2, rtol=1e-13)
        np.testing.assert_array_equal(model.predict(X, extras=extras, n_estimators=done), stage)
    with pytest.raises(ValueError, match="needs the argument 'exposure'"):
        model.predict(X)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"n_estimators": 7}, "from 0 to 6"),
        ({"n_estimators": -1}, "from 0 to 6"),
        ({"n_estimators": 2.0}, "whole number"),
        ({"offset": np.zeros(49)}, "offset"),
        ({"offset": np.zeros((50, 2))}, "offset must have shape"),
        ({"extras": {"exposur": np.ones(50)}}, "'exposur'"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    model, X = model_and_rows(objective=jb.objective(squared))
    with pytest.raises(ValueError, match=message):
        model.predict(X, **arguments)


def test_shift_moves_a_copy():
    model, X = model_and_rows(2)
    before = model.predict(X)
    np.testing.assert_allclose(model.shift([1, -2]).predict(X), before + [1, -2])
    np.testing.assert_allclose(model.shift(0.5).base_score, model.base_score + 0.5)
    np.testing.assert_array_equal(model.predict(X), before)
    for delta in ([1, 2, 3], np.nan):
        with pytest.raises(ValueError, match="delta"):
            model.shift(delta)


def test_evaluate_needs_the_loss_again_after_loading(tmp_path):
    model, X = model_and_rows(objective=jb.objective(squared))
    y, weight = np.arange(50.0), np.arange(50.0) % 3
    expected = {"loss": pytest.approx(np.average((model.predict(X) - y) ** 2, weights=weight))}
    data = jb.Dataset(X, y, weight=weight)
    assert model.evaluate(data) == expected
    model.save(tmp_path / "model")
    loaded = jb.load(tmp_path / "model")
    assert loaded.evaluate(data, loss=squared) == expected
    assert loaded.evaluate((X, y), [squared]) == {"squared": pytest.approx(np.mean((model.predict(X) - y) ** 2))}
    with pytest.raises(ValueError, match="loss="):
        loaded.evaluate(data)
    with pytest.raises(ValueError, match="n_outputs"):
        loaded.with_loss(jb.losses.normal)


def test_apply_names_the_leaves_of_trees_to_frame():
    pytest.importorskip("pandas")
    model, X = model_and_rows(2, outputs=("a", "b"))
    frame, leaves = model.trees_to_frame().set_index(["tree", "node"]), model.apply(X)
    np.testing.assert_array_equal(leaves, slow_leaves(model.forest, X) - model.forest.roots)
    total = sum(frame.loc[tree].loc[nodes, ["value_a", "value_b"]].to_numpy() for tree, nodes in enumerate(leaves.T))
    np.testing.assert_allclose(total + model.base_score, model.predict(X))


def test_trees_to_frame_holds_all_that_a_walk_needs():
    pytest.importorskip("pandas")
    model, X = model_and_rows(names=tuple("abcde"))
    X[X[:, 2] == 5, 2], X[X[:, 4] == 70, 4] = 0, 0  # the frame lists known levels
    frame = model.trees_to_frame()
    nodes = {(node.tree, node.node): node for node in frame.itertuples()}
    for (i, tree), leaf in np.ndenumerate(model.apply(X)):
        node, depth = nodes[tree, 0], 0
        while not node.is_leaf:
            x = X[i, "abcde".index(node.feature)]
            left = x <= node.threshold if node.categories is None else x in node.categories
            node, depth = nodes[tree, node.left if (node.missing_left if x != x else left) else node.right], depth + 1
        assert (node.node, node.depth) == (leaf, depth)
    for kind, column in {"gain": "gain", "cover": "weight", "split": "one"}.items():
        totals = frame.assign(one=1).groupby("feature")[column].sum()
        np.testing.assert_allclose(model.feature_importances(kind), totals / totals.sum())


def test_a_model_without_trees():
    model, X = model_and_rows(forest=Forest.empty(1))
    np.testing.assert_array_equal(model.predict(np.tile(X, (100, 1))), np.full(5000, model.base_score))
    assert model.apply(X).shape == (50, 0)
    assert model.feature_importances().tolist() == [0] * 5
    assert repr(model) == "Model(n_estimators=0, n_leaves=0, n_features=5)"
