"""onnxruntime and LightGBM, given the exported files, against our own scores."""

import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from random_models import random_forest, random_model, random_rows

from jaxboost.data.schema import Schema
from jaxboost.model.forest import Forest
from jaxboost.model.model import Model

SEEDS, OUTPUTS = st.integers(0, 10_000), st.sampled_from([None, 1, 3])
LEVELS = st.lists(st.sampled_from([None, None, 1, 6, 31, 32, 64, 300]), min_size=1, max_size=5)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("export") / "model"


def booster(model, path):
    model.to_lightgbm(path)
    return pytest.importorskip("lightgbm").Booster(model_file=path)


def by_lightgbm(model, X, path):
    return booster(model, path).predict(X).reshape(len(X), *([] if model.scalar else [-1]))


def by_onnx(model, X, path):
    onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    model.to_onnx(path, dtype=X.dtype)
    onnx.checker.check_model(onnx.load(path), full_check=True)
    return runtime.InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, {"X": X})[0]


def without_tiny(values):
    return np.where(np.abs(values) < 2e-35, 0.0, values)


def plain_model(seed, levels=(None, None, 5, None, 70), n_outputs=None, **fields):
    """A model and rows without the values next to 0 that LightGBM cannot read."""
    forest = random_forest(seed, levels, n_outputs or 1)
    forest = replace(forest, threshold=without_tiny(forest.threshold))
    return random_model(seed, levels, n_outputs, forest=forest, **fields), without_tiny(
        random_rows(seed, forest, levels)
    )


@given(SEEDS, LEVELS, OUTPUTS)
def test_lightgbm_gives_our_scores_and_shap_values(path, seed, levels, n_outputs):
    model, X = plain_model(seed, levels, n_outputs)
    np.testing.assert_array_equal(by_lightgbm(model, X, path), model.predict(X))
    theirs = booster(model, path).predict(X, pred_contrib=True).reshape(len(X), n_outputs or 1, -1)
    np.testing.assert_allclose(np.atleast_3d(model.shap_values(X)), theirs.transpose(0, 2, 1), atol=1e-10)


@given(SEEDS, LEVELS, OUTPUTS, st.sampled_from([np.float32, np.float64]))
def test_onnxruntime_gives_our_scores(path, seed, levels, n_outputs, dtype):
    model = random_model(seed, levels, n_outputs)
    with np.errstate(over="ignore"):
        X = random_rows(seed, model.forest, levels).astype(dtype)
    np.testing.assert_allclose(by_onnx(model, X, path), model.predict(X), atol=1e-12, strict=True)


@pytest.mark.parametrize("run", [by_lightgbm, by_onnx])
@pytest.mark.parametrize(
    "forest", [Forest.empty(2), random_forest(0, n_outputs=2, max_splits=0)], ids=["no tree", "no split"]
)
def test_a_model_without_splits(run, forest, path):
    model, X = random_model(0, n_outputs=2, forest=forest), np.array([[np.nan, np.inf, 0, 1, 2]])
    np.testing.assert_allclose(run(model, X, path), model.predict(X), atol=1e-12)


def with_levels(levels, names=None):
    schema = Schema(names, ("category", "numeric"), {0: levels})
    forest = random_forest(3, [len(levels), None], n_trees=20)
    forest = replace(forest, threshold=without_tiny(forest.threshold))
    return Model(forest=forest, schema=schema, base=np.ones(1), scalar=True)


@pytest.mark.parametrize("run", [by_lightgbm, by_onnx])
def test_an_array_goes_in_as_it_is_even_with_categories(run, path):
    model = with_levels((3, 7, 40, 1000))
    X = np.array([[level, 0.3] for level in (3, 7, 40, 1000, np.nan, 0, 8, 1001)])
    np.testing.assert_allclose(run(model, X, path), model.predict(X), atol=1e-12)
    X[:, 0] = [5000, -1, 2.5, 1e18, 3, 3, 3, 3]
    np.testing.assert_allclose(run(model, model.encode(X), path), model.predict(X), atol=1e-12)


@pytest.mark.parametrize("levels", [(-1, 0, 1), (0, 0.5, 1.5), (0, 1, 10**12)])
def test_levels_that_only_onnx_can_hold(levels, path):
    model, X = with_levels(levels), np.array([[level, 0.3] for level in (*levels, 2, 1.25, -7, -0.0, np.nan)])
    np.testing.assert_allclose(by_onnx(model, X, path), model.predict(X), atol=1e-12)
    with pytest.raises(ValueError, match="whole numbers.*'x0'.*to_onnx"):
        model.to_lightgbm(path)


def test_lightgbm_refuses_thresholds_that_it_would_read_as_zero(path):
    forest = random_forest(0, [None])
    model = random_model(0, [None], forest=replace(forest, threshold=forest.is_split * 1e-40))
    with pytest.raises(ValueError, match="1e-35.*'x0'"):
        model.to_lightgbm(path)


@pytest.mark.parametrize("run", [by_lightgbm, by_onnx])
def test_a_table_goes_in_through_its_documented_mapping(run, path):
    pd = pytest.importorskip("pandas")
    model = with_levels(("a", "b\n", "c"), names=("town", "when"))
    model.schema = replace(model.schema, kinds=("category", "datetime"))
    table = pd.DataFrame({"when": pd.to_datetime([0, 1, -1, None], unit="s"), "town": ["c", "new", None, "a"]})
    town, when = json.loads(json.dumps(model.encoding()))
    assert town == {"name": "town", "kind": "category", "levels": ["a", "b\n", "c"], "numbers": [0, 1, 2], "unknown": 3}
    assert when["unit"].startswith("microseconds")
    np.testing.assert_array_equal(model.encode(table), [[2, 0], [3, 1e6], [np.nan, -1e6], [0, np.nan]])
    np.testing.assert_allclose(run(model, model.encode(table), path), model.predict(table), atol=1e-12)


def test_odd_column_names_corrupt_no_file(path):
    names = ("a b", "a_b", "x\nTree=0\nend of trees", "", 'größe,"[:]{}\0\ud800')
    model, X = plain_model(0, names=names)
    np.testing.assert_array_equal(by_lightgbm(model, X, path), model.predict(X))
    assert booster(model, path).feature_name()[:4] == ["a_b_0", "a_b", "x_Tree_0_end_of_trees", "_"]
    assert len(booster(model, path).dump_model()["tree_info"]) == 7
    np.testing.assert_allclose(by_onnx(model, X, path), model.predict(X), atol=1e-12)
    stored = json.loads(pytest.importorskip("onnx").load(path).metadata_props[0].value)
    assert tuple(column["name"] for column in stored) == names
