"""A fit among threads, signals and processes."""

import io
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from problems import VALID, X_NEW, X, Y, gaussian, l1, squared

import jaxboost as jb
from jaxboost.training import loop


def fitted(loss, data, **settings):
    return jb.train(loss, data, n_estimators=8, subsample=0.8, **settings).predict(X_NEW)


def test_fits_in_several_threads_on_one_dataset():
    data, losses = jb.Dataset(X, Y), [squared, l1, gaussian, squared]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda loss: fitted(loss, data), losses))
    for loss, pred in zip(losses, together, strict=True):
        np.testing.assert_array_equal(pred, fitted(loss, data))


@pytest.mark.parametrize("loss", [squared, l1])
def test_the_number_of_threads_changes_no_bit(loss):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(100_000, 4))
    y = x[:, 0] * x[:, 1] + rng.normal(size=len(x))
    one, three = (fitted(loss, jb.Dataset(x, y), n_jobs=n_jobs) for n_jobs in (1, 3))
    np.testing.assert_array_equal(one, three)


def test_the_seed_is_fixed_and_matters():
    data = jb.Dataset(X, Y)
    np.testing.assert_array_equal(fitted(squared, data), fitted(squared, data))
    assert not np.array_equal(fitted(squared, data), fitted(squared, data, random_state=1))


def test_ctrl_c_leaves_the_rounds_so_far(request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores the signal
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    timer = threading.Timer(0.02, signal.raise_signal, [signal.SIGINT])
    with pytest.raises(KeyboardInterrupt) as caught:
        jb.train(l1, X, Y, n_estimators=50_000, callbacks=[lambda state: state.iteration == 3 and timer.start()])
    model = caught.value.model
    assert model.n_estimators == len(model.history["train"]["loss"]) >= 2
    resumed = jb.train(l1, X, Y, n_estimators=2, init_model=model)
    whole = jb.train(l1, X, Y, n_estimators=resumed.n_estimators)
    np.testing.assert_array_equal(resumed.predict(X_NEW), whole.predict(X_NEW))


@pytest.mark.parametrize("settings", [{}, {"valid": VALID}])
def test_ctrl_c_during_early_stopping(settings):
    def interrupt(state):
        if state.iteration == 4:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as caught:
        jb.train(squared, X, Y, callbacks=[interrupt], **settings)
    assert caught.value.model.n_estimators == 4


@pytest.mark.parametrize("x64", [False, True])
def test_callbacks_run_under_the_callers_settings(x64):
    def ambient(*_):
        seen.append((jnp.zeros(1).dtype, np.geterr(), jax.config.jax_default_device))

    seen = []
    with jax.enable_x64(x64), np.errstate(over="raise"):
        ambient()
        jb.train(squared, X, Y, n_estimators=1, callbacks=[ambient])
        jb.cv(squared, X, Y, n_estimators=1, callbacks=[ambient])
        ambient()
    assert seen == [seen[0]] * 4


def test_a_fit_under_strict_settings():
    def strict_cauchy(pred, y):
        return jnp.log1p((y - pred) ** 2) + 0 * jnp.log(pred + 100)

    with jax.debug_nans(True), jax.numpy_rank_promotion("raise"), np.errstate(all="raise"):
        model = jb.train(strict_cauchy, X, Y, n_estimators=3, valid=VALID)
    assert np.all(np.diff(model.history["train"]["loss"]) < 0)


FRESH_PROCESS = """
import multiprocessing, jax, numpy as np
before = dict(jax.config.values), np.geterr(), np.random.get_state()[1].tolist()
import jaxboost as jb
x = np.random.default_rng(0).normal(size=(500, 4))
model = jb.train(jb.objective(lambda p, y: (p - y) ** 2, link=jax.numpy.exp), x, x[:, 0], n_estimators=3, n_jobs=2)
expected = model.predict(x)
assert all(jax.config.values[name] == value for name, value in before[0].items())
assert before[1:] == (np.geterr(), np.random.get_state()[1].tolist())
with multiprocessing.get_context("fork").Pool(1) as pool:
    assert np.array_equal(pool.apply_async(model.predict, [x]).get(30), expected)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fit_changes_no_global_setting_and_a_forked_worker_predicts():
    result = subprocess.run([sys.executable, "-c", FRESH_PROCESS], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_a_kernel_runs_where_no_folder_can_hold_its_cache(tmp_path):
    (tmp_path / "__pycache__").touch()  # a file in a folder's place stops even a superuser
    (tmp_path / "script.py").write_text(
        "from jaxboost.compiling import kernel\n"
        "@kernel\n"
        "def double(x): return 2 * x\n"
        "assert double(21) == 42 and double.stats.cache_path is None\n"
    )
    blocked = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(tmp_path / "__pycache__" / "home"))
    result = subprocess.run([sys.executable, tmp_path / "script.py"], env=os.environ | blocked, capture_output=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("verbose", "terminal", "long", "shown"),
    [
        (None, False, True, False),
        (None, True, False, False),
        (None, True, True, True),
        (False, True, True, False),
        (True, False, False, True),
    ],
)
def test_progress_is_shown_for_long_fits_on_a_terminal(verbose, terminal, long, shown, monkeypatch):
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(loop, "_QUIET_SECONDS", -1 if long else np.inf)
    jb.train(squared, X, Y, n_estimators=3, verbose=verbose)
    assert bool(stream.getvalue()) is shown
    assert not verbose or ("3/3" in stream.getvalue() and "train" in stream.getvalue())
