"""Row programs against XLA, which compiles the same function, and against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special

from jaxboost.rowwise.entries import Unsupported
from jaxboost.rowwise.program import Program

NAMES = ["exp", "expm1", "log", "log1p", "tanh", "cosh", "sinh", "sqrt"]
SPECIAL = [0.0, -0.0, 1.0, -1.0, np.inf, -np.inf, np.nan, 1e308, -1e308, 1e-300, 709.78, 709.79, -700.0, -746.0]


@pytest.fixture(autouse=True)
def precise():
    with jax.enable_x64(True), np.errstate(all="ignore"):
        yield


def compiled(of_row, rows, shared=(), **options):
    def batch(rows, shared):
        return jax.tree.leaves(jax.vmap(lambda *row: of_row(*row, *shared))(*rows))

    return Program(batch, rows, shared, 6000, **options), batch


def assert_like_xla(of_row, rows, shared=(), rtol=1e-9):  # second derivatives cancel, and XLA fuses more products
    program, batch = compiled(of_row, rows, shared)
    for ours, theirs in zip(program(rows, shared), jax.jit(batch)(rows, list(shared)), strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        np.testing.assert_allclose(ours, theirs, rtol=rtol, atol=rtol)


@pytest.mark.parametrize(
    ("ours", "reference"),
    [
        *((getattr(jnp, name), getattr(np, name)) for name in NAMES),
        (jax.lax.logistic, special.expit),
    ],
)
def test_functions_are_within_a_few_units_in_the_last_place(ours, reference):
    rng = np.random.default_rng(0)
    sizes = np.concatenate([10 ** rng.uniform(-300, 300, 20_000), rng.uniform(0, 710, 20_000), rng.random(20_000) * 2])
    x = np.concatenate([sizes, -sizes, 1 + 10.0 ** -np.arange(17), -1 + 10.0 ** -np.arange(17), SPECIAL])
    (result,) = compiled(ours, [x])[0]([x], [])
    np.testing.assert_allclose(result, reference(x), rtol=8 * 2.0**-53, atol=4e-308)


def test_powers():
    rng = np.random.default_rng(0)
    x, y = (
        grid.ravel()
        for grid in np.meshgrid([*SPECIAL, *rng.normal(size=50) * 9], [*SPECIAL, *rng.normal(size=9), 2, -3])
    )
    program, _ = compiled(lambda x, y: (x**y, x**2.0, x**-1.0, 2.0**y, x**1.5), [x, y])
    for ours, theirs in zip(program([x, y], []), (x**y, x * x, 1 / x, 2.0**y, x**1.5), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=2e-13, atol=4e-308)


def test_arithmetic_keeps_nan_and_infinity():
    a, b = (grid.ravel() for grid in np.meshgrid([*SPECIAL, 2.5, -0.3], [*SPECIAL, 2.5, -3.0]))
    functions = [jnp.maximum, jnp.minimum, jnp.divide, jnp.less, jnp.not_equal, jnp.greater_equal]
    unary = [jnp.sign, jnp.abs, jnp.isfinite, jnp.isnan, jnp.floor, jnp.ceil, jax.lax.rsqrt, jnp.square, jax.nn.relu]
    functions += [lambda a, b: jnp.stack([a, b, a]).argmax(), lambda a, b: jnp.stack([b, a]).argmin(), jnp.remainder]
    unary += [
        jnp.round,
        jax.lax.round,
        jnp.exp2,
        lambda x: x**-3,
        lambda x: x**5,
        lambda x: x.astype(np.int32),
        lambda x: x.astype(bool),
    ]
    assert_like_xla(lambda a, b: [*(f(a, b) for f in functions), *(f(a) for f in unary), jnp.clip(a, -1, b)], [a, b])


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32, np.uint32, np.int64, bool, np.float32])
def test_other_types(dtype):
    a, b = np.random.default_rng(0).integers(-70, 70, (2, 100)).astype(dtype)

    def of_row(a, b):
        results = [a * b, a + b, a > b, jnp.maximum(a, b), jnp.abs(a), a.astype(np.int16), a.astype(float), a / 3]
        results += [jnp.exp(a / 70), jnp.where(a == b, a, b), a.astype(np.float32)]
        return results + (
            []
            if dtype in (bool, np.float32)
            else [a << b, a >> b, a ^ b, ~a, jnp.sign(a), a**3, a % b, jax.lax.rem(a, b)]
        )

    assert_like_xla(of_row, [a, b], rtol=1e-6)


MATRIX = np.arange(12.0).reshape(4, 3) / 7
BY_ROW = {
    "softmax": lambda p, i, w: jax.nn.logsumexp(p) - p[i],
    "filled index": lambda p, i, w: jnp.take(p, i, fill_value=2.0) ** 2 + jnp.take(p, i, mode="clip") ** 3,
    "two indices": lambda p, i, w: jnp.sin(w[i, i - 1] * p.reshape(2, 2)[i, 1 - i] + w[i] @ p[1:]),
    "windows": lambda p, i, w: (jax.lax.dynamic_slice(p, (i,), (2,)) ** 3).sum(),
    "updates": lambda p, i, w: (p.at[i].set(p[0] * p[1]).at[jnp.stack([i, 1])].add(p[2:] ** 2) ** 2 @ w).sum(),
    "constant indices": lambda p, i, w: (p[np.array([3, 3, 0])] * jnp.diagonal(jnp.outer(p, p))[:3]).prod(),
    "network": lambda p, i, w: jnp.tanh(p @ w) @ jax.nn.softplus(MATRIX.T @ p),
    "running": lambda p, i, w: jnp.cumsum(jnp.exp(p))[i] * jax.lax.cumsum(p, reverse=True)[1] + jnp.diff(p**2).max(),
    "moves": lambda p, i, w: (
        jnp.pad(jnp.concatenate([p[::-2], jnp.tile(p[1:2], 2)]), 1).reshape(2, 3).T @ jnp.stack(jnp.split(p, 2)) ** 2
    ).sum(),
    "branches": lambda p, i, w: jax.lax.cond(p[0] > 0, lambda: p.min() ** 2, lambda: jnp.cosh(p).mean()),
    "shared branch": lambda p, i, w: jax.lax.switch(w.size % 2 + (w[0, 0] > 0), [jnp.sin, jnp.exp, jnp.cos], p).sum(),
    "special": lambda p, i, w: (jax.scipy.special.log_ndtr(9 * p) + jnp.arctan(p)).sum() * jax.lax.lgamma(i + 7.5),
    "powers": lambda p, i, w: (p**3.0 + jnp.exp(p) ** w[0, 0] + jnp.abs(w[1, 1]) ** p + p**i).sum(),
    "pieces": lambda p, i, w: jnp.piecewise(p, [p < 0, p > 1], [jnp.sin, jnp.square, 0.5]).sum() * p[p.argmax()],
    "stopped": lambda p, i, w: jax.checkpoint(lambda p: (jax.lax.stop_gradient(p) * p**2).sum())(p) + jnp.any(p > i),
    "einsum": lambda p, i, w: jnp.einsum("ij,ik,k->", w * p[:, None], jnp.outer(p, p), p) * jax.nn.one_hot(i, 3)[1],
}


@pytest.mark.parametrize("name", BY_ROW)
def test_values_and_two_derivatives(name):
    rng, fn = np.random.default_rng(1), BY_ROW[name]
    rows = [rng.normal(size=(53, 4)), rng.integers(-6, 7, 53)]  # some indices are out of range
    assert_like_xla(lambda *a: (*jax.value_and_grad(fn)(*a), jax.hessian(fn)(*a)), rows, [rng.normal(size=(4, 3))])


STEPS = [
    lambda x, y: x * y - 0.5,
    lambda x, y: x / (1 + y**2),
    lambda x, y: jnp.logaddexp(x, y),
    lambda x, y: jnp.where(x > y, jnp.sqrt(1 + x * x), jnp.expm1(jnp.minimum(y, 2))),
    lambda x, y: jnp.roll(x, 1) + y.mean(),
    lambda x, y: jax.nn.softmax(x) * y,
    lambda x, y: jnp.log1p(jnp.abs(x)) - jnp.flip(y),
    lambda x, y: jax.nn.sigmoid(x) * jnp.maximum(y, 0),
    lambda x, y: jnp.outer(jnp.tanh(x), y).sum(0),
]


@settings(max_examples=12)
@given(st.lists(st.sampled_from(STEPS), min_size=1, max_size=4), st.integers(1, 9), st.integers(1, 70))
def test_drawn_functions(steps, width, n_rows):
    def fn(x, y):
        for step in steps:
            x, y = step(x, y), x
        return x.sum()

    assert_like_xla(jax.value_and_grad(fn), list(np.random.default_rng(n_rows).normal(size=(2, n_rows, width))))


@pytest.mark.parametrize("width", [8, 9, 19, 70])
@pytest.mark.parametrize("dtype", [np.float64, np.float32, bool])
def test_wide_rows(width, dtype):
    x = np.random.default_rng(0).integers(0, 3, (37, width)).astype(dtype)
    assert_like_xla(lambda x: (x[::-1], x.sum()), [x])


def test_results_go_where_they_are_asked_to_and_no_further():
    x = np.arange(120.0).reshape(40, 3)[:, ::-1]
    program, _ = compiled(lambda x: (x.sum(), 2 * x), [x])
    for n in (0, 1, 3, 4, 5, 17, 33):
        out = np.full((40, 3), -1.0)
        total, _ = program([x[:n]], [], [out[:n]])
        np.testing.assert_array_equal(total, x[:n].sum(1))
        np.testing.assert_array_equal(out, np.where(np.arange(40)[:, None] < n, 2 * x, -1))


@pytest.mark.parametrize("n_rows", [2, 50])
def test_for_each(n_rows):
    x, items = np.arange(2.0 * n_rows).reshape(-1, 2), np.arange(10.0).reshape(5, 2)
    program, _ = compiled(lambda x, item, scale: x @ item * scale, [x], [items[0], np.array(3)])
    np.testing.assert_array_equal(program.for_each(items, [x], [np.array(3)]), 3 * items @ x.T)


@pytest.mark.parametrize("row", [0, 49, 99])
def test_a_failed_hope_spoils_every_result(row):
    x = np.ones(100)
    program, _ = compiled(lambda x: jnp.where(jnp.isfinite(x), 1.0, 2.0), [x], hopeful=True)
    assert (program([x], [])[0] == 1).all()
    x[row] = np.inf
    assert np.isnan(program([x], [])[0]).all()


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: jax.lax.digamma(x),
        lambda x: jnp.sort(x),
        lambda x: jnp.abs(x * 1j),
        lambda x: x.astype(jnp.bfloat16).astype(float),
        lambda x: x[:0].sum(),
        lambda x: jnp.tile(x, 100),
        lambda x: jnp.dot(x > 0, x > -1),
        lambda x: x.at[0].apply(jnp.exp),
        lambda x: jax.random.normal(jax.random.key(0)) * x,
        lambda x: jax.lax.while_loop(lambda v: v.sum() < 9, lambda v: 2 * v, x),
        lambda x: (jax.debug.print("{}", x), x)[1],
        lambda x: jnp.exp(x[0] * np.arange(10_000)).sum(),
    ],
)
def test_what_is_left_to_xla(fn):
    with pytest.raises(Unsupported):
        compiled(fn, [np.ones((9, 3))])
