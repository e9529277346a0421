import copy
import pickle
import subprocess
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from random_models import random_model, random_rows

import jaxboost as jb

FORKING = """
import multiprocessing, pickle
import jax.numpy as jnp, numpy as np
import jaxboost as jb
from random_models import random_model, random_rows

captured = jnp.arange(100_000.0) * 2
loss = jb.objective(lambda pred, y: (pred - y) ** 2 * captured[1])
many = [captured + i for i in range(8)]  # one that happens to be aligned when unpickled needs none of JAX's threads
links = [jnp.exp, lambda raw, table, lift: jnp.tanh(raw) * sum(each[2] for each in many) + lift(table[1])]
constants = {"table": captured, "lift": lambda x: x + sum(each[3] for each in many)}
models = [random_model(0, objective=loss, link=link, loss_kwargs=constants, n_jobs=2) for link in links]
X = random_rows(0, models[0].forest, n_rows=30_000)
expected, pickled = [model.predict(X) for model in models], pickle.dumps(models)

def work(unpickle):
    return [model.predict(X) for model in (pickle.loads(pickled) if unpickle else models)]

def fail(_):
    try:
        random_model(0, link=lambda raw, exposure: raw).predict(X)
    except ValueError as error:
        return str(error)

with multiprocessing.get_context("fork").Pool(1) as pool:
    assert "exposure" in pool.map_async(fail, [0]).get(120)[0]
    for result in pool.map_async(work, [False, True]).get(120):
        np.testing.assert_array_equal(result, expected)
"""


def lambda_model():
    scale = jnp.asarray(2.0)
    objective = jb.objective(lambda pred, y, bend: bend(pred - y), link=lambda raw: raw * scale)
    return random_model(0, objective=objective, loss_kwargs={"bend": lambda error: error**2})


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(m))))])
def test_lambdas_survive(clone):
    model = lambda_model()
    X = random_rows(0, model.forest)
    expected = model.predict(X)
    np.testing.assert_array_equal(clone(model).predict(X), expected)
    assert clone(model).evaluate((X, expected)) == model.evaluate((X, expected))


def test_prediction_tables_stay_out_of_a_pickle():
    model = random_model(0)
    fresh = pickle.dumps(model)
    model.shap_values(np.zeros((1, 5)))
    assert len(pickle.dumps(model)) < 1.2 * len(fresh)


def test_joblib_may_map_the_arrays_read_only(tmp_path):
    joblib, model = pytest.importorskip("joblib"), lambda_model()
    X = random_rows(0, model.forest)
    joblib.dump(model, tmp_path / "model")
    mapped = joblib.load(tmp_path / "model", mmap_mode="r")
    np.testing.assert_array_equal(mapped.predict(X), model.predict(X))
    np.testing.assert_array_equal(mapped.shap_values(X), model.shap_values(X))


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_a_forked_worker_unpickles_and_predicts():
    done = subprocess.run(
        [sys.executable, "-c", FORKING], cwd=Path(__file__).parents[1], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
