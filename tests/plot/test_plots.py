"""What each picture holds. Every figure is also rendered, where bad text would raise."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from random_models import random_forest, random_model

import jaxboost as jb
from jaxboost.data.schema import Schema

pytest.importorskip("matplotlib").use("Agg")
plt, plot = pytest.importorskip("matplotlib.pyplot"), pytest.importorskip("jaxboost.plot")

NOT_MATH = r"$\frac{$"
X = np.random.default_rng(0).normal(size=(40, 2))


@pytest.fixture(autouse=True)
def render():
    plt.close("all")  # the manual's code may have left figures open in this process
    yield
    for number in plt.get_fignums():
        plt.figure(number).canvas.draw()
    plt.close("all")


def numeric_model(**fields):
    return random_model(0, [None, None], **fields)


def table_model(**fields):
    pd = pytest.importorskip("pandas")
    model = random_model(0, forest=random_forest(1, [2, None, None], fields.get("n_outputs", 1)), **fields)
    model.schema = Schema((NOT_MATH, "when", "wait"), ("category", "datetime", "duration"), {0: (NOT_MATH, "b\n")})
    times = {"when": pd.to_datetime([1, 2, 3], unit="D"), "wait": pd.to_timedelta([1, 2, 3], unit="s")}
    return model, pd.DataFrame({NOT_MATH: [NOT_MATH, "b\n", None], **times})


def test_learning_curves():
    history = {"train": {NOT_MATH: [3.0, 2.0, 1.0]}, "valid": {NOT_MATH: [3.0, 2.5, 2.7]}}
    model, ax = numeric_model(history=history, best_iteration=2), plt.gca()
    assert plot.learning_curves(model, NOT_MATH, ax=ax) is ax
    assert ax.lines[1].get_xydata().tolist() == [[1, 3.0], [2, 2.5], [3, 2.7]]
    assert ax.lines[2].get_xdata()[0] == 2
    with pytest.raises(ValueError, match="no 'loss'"):
        plot.learning_curves(model)


def test_importances_put_the_largest_on_top():
    model = random_model(0, names=(NOT_MATH, "b", "c", "d", "e"))
    ax, shares = plot.importances(model), model.feature_importances()
    np.testing.assert_allclose([bar.get_width() for bar in ax.patches], 100 * np.sort(shares))
    assert [label.get_text() for label in ax.get_yticklabels()] == [model.feature_names[j] for j in shares.argsort()]


@pytest.mark.parametrize("form", [np.array, scipy.sparse.csr_array])
def test_partial_dependence_is_the_weighted_mean_prediction(form):
    model, weight, offset = numeric_model(objective=jb.losses.poisson), np.arange(40.0), X[:, 0].copy()
    rows = form(X)
    line = plot.partial_dependence(model, jb.Dataset(rows, np.zeros(40), weight=weight, offset=offset), 1).lines[0]
    for value, mean in line.get_xydata():
        predicted = model.predict(np.c_[X[:, 0], np.full(40, value)], offset=offset)
        assert mean == pytest.approx(np.average(predicted, weights=weight))
    assert abs(rows - X).max() == 0


def test_a_distribution_gets_bands_of_its_quantiles():
    model, table = table_model(n_outputs=2, objective=jb.losses.normal)
    ax = plot.partial_dependence(model, table, NOT_MATH)
    low, high = jb.losses.Normal(model.predict(table.assign(**{NOT_MATH: NOT_MATH}))).quantile([0.05, 0.95]).mean(0)
    assert (ax.patches[0].get_y(), ax.patches[0].get_height()) == pytest.approx((low, high - low))
    assert [label.get_text() for label in ax.get_xticklabels()] == [NOT_MATH, r"b\n"]


def test_quantiles_get_nested_bands_unless_one_output_is_chosen():
    objective = jb.losses.quantiles([0.1, 0.3, 0.5, 0.7, 0.9])
    model, table = table_model(n_outputs=5, objective=objective, outputs=objective.outputs)
    ax = plot.partial_dependence(model, table, "when")
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["q0.1 to q0.9", "q0.3 to q0.7", "q0.5"]
    ax = plot.partial_dependence(model, table, "wait", output="q0.3")
    assert not ax.collections and ax.lines[0].get_xdata().tolist() == [1, 2, 3]


@pytest.mark.parametrize("index", range(6))
def test_tree_has_a_box_for_each_node(index):
    model, _ = table_model(n_outputs=2, outputs=(NOT_MATH, "b"))
    boxes = [text for text in plot.tree(model, index, max_depth=20).texts if text.get_bbox_patch()]
    assert len(boxes) == np.diff(model.forest.tree_offsets)[index]


def test_tree_is_cut_at_max_depth():
    model = numeric_model()
    model.forest = replace(model.forest, threshold=np.full_like(model.forest.threshold, 1.5))
    (box,) = plot.tree(model, max_depth=0).texts
    assert box.get_text() == f"x{model.forest.feature[0]} ≤ 1.5\n{model.forest.count[0]} rows …"
    with pytest.raises(ValueError, match="6 trees"):
        plot.tree(model, 6)


def test_loss_shows_the_true_derivatives_and_a_positive_curvature():
    axes = plot.loss(lambda pred, y, scale: jnp.log1p(((pred - y) / scale) ** 2), y=1.0, scale=2.0)
    (x, value), (_, g), (_, h), (_, used) = (
        line.get_data() for line in [ax.lines[0] for ax in axes] + [axes[2].lines[1]]
    )
    error = x - 1
    np.testing.assert_allclose(value, np.log1p(error**2 / 4))
    np.testing.assert_allclose(g, 2 * error / (4 + error**2))
    np.testing.assert_allclose(h, 2 * (4 - error**2) / (4 + error**2) ** 2)
    assert h.min() < 0 < used.min()
    with pytest.raises(ValueError, match="row loss"):
        plot.loss(jb.losses.cox)
