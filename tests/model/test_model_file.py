import collections
import errno
import hashlib
import json
import os
import struct
from dataclasses import dataclass
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from random_models import random_model, random_rows

import jaxboost as jb
from jaxboost.model import container
from jaxboost.model.file import FIELDS
from jaxboost.model.forest import DTYPES

ODD_NAN = struct.unpack("<d", b"\x01\x00\x00\x00\x00\x00\xf8\xff")[0]
STATE = {
    "floats": [0.1, -0.0, 5e-324, np.inf, -np.inf, ODD_NAN],
    "arrays": [np.array(3, np.uint32), np.zeros((0, 2)), np.arange(6, dtype=np.float32).reshape(2, 3).T, np.eye(2) > 0],
    "$array": {1: (np.float32(0.1), 2**80, None, True, "\ud800\n")},
}


def squared(pred, y):
    return (pred - y) ** 2


def bits(value):
    """Something that is equal only for values of the same types and bits."""
    if isinstance(value, np.ndarray | np.generic):
        return type(value), value.dtype, value.shape, value.tobytes()
    if isinstance(value, dict | list | tuple):
        return type(value), [bits(item) for item in (value.items() if isinstance(value, dict) else value)]
    return struct.pack("d", value) if isinstance(value, float) else (type(value), value)


def full_model():
    return random_model(
        0,
        n_outputs=2,
        names=("a", "b\n", "$c", "é", ""),
        outputs=("loc", "scale"),
        objective=jb.losses.student_t,
        params={"log_excess_df": np.arange(7.0)},
        loss_kwargs={"levels": (0.1, 0.9), "table": np.ones(2)},
        history={"valid": {"loss": [3.0, np.inf, 1.0]}},
        best_iteration=6,
        best_score=1.0,
        state=STATE,
    )


def contents(model):
    fields = [getattr(model, name) for name in FIELDS if name not in ("forest", "schema")]
    return bits([fields, vars(model.forest), model.schema.to_json()])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.jaxboost"


def test_everything_comes_back_bit_for_bit(path):
    model = full_model()
    model.save(path)
    loaded, X = jb.load(str(path)), random_rows(0, model.forest)
    assert contents(loaded) == contents(model)
    assert loaded.objective is None
    np.testing.assert_array_equal(loaded.predict(X), model.predict(X))


def test_a_file_of_version_1_still_loads():
    model = jb.load(Path(__file__).parent / "version1.jaxboost")
    expected = json.loads((Path(__file__).parent / "version1.json").read_text())
    X = np.array(expected["X"], object)
    np.testing.assert_array_equal(model.predict(X, raw=True), expected["raw"])
    np.testing.assert_allclose(model.predict(X), expected["prediction"], rtol=1e-12)
    assert (model.feature_names, model.n_estimators, model.outputs) == (["age", "town"], 4, ("loc", "scale"))


@pytest.mark.parametrize("link", [jnp.exp, jax.nn.sigmoid, jax.nn.softplus, jax.nn.softmax])
def test_usual_links_are_stored_by_name(link, path):
    model = random_model(0, n_outputs=3, objective=jb.objective(squared, link=link))
    model.save(path)
    X = random_rows(0, model.forest)
    np.testing.assert_allclose(jb.load(path).predict(X), link(model.predict(X, raw=True)), rtol=1e-5)


def test_an_own_link_must_be_passed_again(path):
    def doubled(raw):
        return 2 * raw

    model = random_model(0, objective=jb.objective(squared, link=doubled))
    X = random_rows(0, model.forest)
    model.save(path)
    jb.load(path).save(path)
    np.testing.assert_array_equal(jb.load(path).predict(X, raw=True), model.predict(X, raw=True))
    with pytest.raises(ValueError, match=r"'doubled'.*load\(path, link="):
        jb.load(path).predict(X)
    for link in (doubled, model.objective):
        np.testing.assert_array_equal(jb.load(path, link=link).predict(X), model.predict(X))


def test_functions_stay_out_of_the_file_with_a_warning_if_the_link_takes_them(path):
    objective = jb.objective(squared, link=lambda raw, bend=abs: bend(raw))
    with pytest.warns(UserWarning, match="bend"):
        random_model(0, objective=objective, loss_kwargs={"bend": jnp.sin, "k": 2}).save(path)
    assert jb.load(path).loss_kwargs == {"k": 2}


def test_custom_pytree_nodes_come_back_as_records_and_with_the_loss_as_themselves(path):
    @jax.tree_util.register_dataclass
    @dataclass
    class Head:
        w: object
        b: object

    pair = collections.namedtuple("Pair", "z a")
    params = Head(pair(np.arange(7.0), np.ones(7)), collections.OrderedDict(y=np.zeros(7), x=np.ones((7, 2))))
    objective = jb.objective(squared, link=lambda raw, params: raw * params.w.z, params=params)
    model = random_model(0, objective=objective, params=params)
    model.save(path)
    X, loaded = random_rows(0, model.forest), jb.load(path, link=objective.link)
    assert bits(jax.tree.leaves(loaded.params)) == bits(jax.tree.leaves(params))
    np.testing.assert_array_equal(loaded.predict(X), model.predict(X))
    assert isinstance(jb.load(path, link=objective).loss_params, Head)


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_save_leaves_the_old_file(path, monkeypatch, failure):
    def fail(_):
        raise failure

    random_model(0).save(path)
    old = path.read_bytes()
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(type(failure)):
        random_model(1).save(path)
    assert path.read_bytes() == old
    assert list(path.parent.iterdir()) == [path]


def test_saving_follows_a_link_and_keeps_permissions(path):
    path.touch(0o600)
    (link := path.with_name("latest")).symlink_to(path)
    random_model(0).save(link)
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o600
    assert jb.load(path).n_estimators == 6
    for place in (path.parent, path.parent / "absent" / "model"):
        with pytest.raises(OSError, match="folder"):
            random_model(0).save(place)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "not a jaxboost model"),
        (lambda data: b"\x80\x04cos\nsystem\n", "not a jaxboost model"),
        (lambda data: data[:-1], "truncated"),
        (lambda data: data[:8] + b"\x02" + data[9:], "version 2.*Upgrade"),
        (lambda data: data.replace(b"loc", b"col"), "edited"),
        (lambda data: data[:16] + b"\xff" * 8 + data[24:], "limit"),
    ],
)
def test_errors_name_the_damage(path, damage, message):
    full_model().save(path)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=message):
        jb.load(path)


def damaged(data, rng):
    at, length = int(rng.integers(len(data))), int(rng.choice([1, 2, 8, 100]))
    middle = [bytes([data[at] ^ 1 << rng.integers(8)]), b"", rng.bytes(length), bytes(length), b"\xff" * length]
    rest = [data[at + 1 :], data[at + length :], data[at:], b""]
    return data[:at] + middle[rng.integers(5)] + rest[rng.choice(4, p=[0.4, 0.4, 0.1, 0.1])]


def test_2000_damaged_files_give_an_error_or_the_original(path):
    model, rng, n_refused = full_model(), np.random.default_rng(0), 0
    model.save(path)
    data = path.read_bytes()
    for _ in range(2000):
        path.write_bytes(damaged(data, rng))
        try:
            assert contents(jb.load(path)) == contents(model)
        except ValueError as error:
            assert str(error).startswith("Cannot load")
            n_refused += 1
    assert n_refused > 1800


def use_if_it_loads(path, X):
    """Whether it loads. If it does, every kernel must finish, with results that agree."""
    try:
        model = jb.load(path)
    except ValueError as error:
        assert str(error).startswith("Cannot load")
        return False
    assert (model.apply(X) < np.diff(model.forest.tree_offsets)).all()
    with np.errstate(all="ignore"):
        assert model.shap_values(X).shape == (len(X), 6, model.predict(X, raw=True).shape[1])
    return True


def test_edited_files_with_a_matching_checksum_are_refused_or_safe(path):
    model, rng = full_model(), np.random.default_rng(1)
    model.save(path)
    data, X, outcomes = path.read_bytes()[:-32], random_rows(0, model.forest, n_rows=20), []
    text_end = 32 + container.PREAMBLE.unpack(data[:32])[2]
    for _ in range(1000):
        edited = bytearray(data)
        if rng.random() < 0.5:
            edited[rng.integers(32, text_end)] = rng.choice(list(b'0123456789-"[]{},e$'))
        else:
            edited[rng.integers(text_end, len(data))] = rng.choice([0, 1, 2, 5, 127, 255])
        path.write_bytes(edited + hashlib.sha256(edited).digest())
        outcomes.append(use_if_it_loads(path, X))
    assert 100 < sum(outcomes) < 900


def test_fields_of_any_wrong_type_or_shape_are_refused_or_safe(path):
    model = full_model()
    model.save(path)
    with path.open("rb") as file:
        data, X = container.unpack(file), random_rows(0, model.forest, n_rows=20)
    wrong = [None, -1, 1.5, "x", [], [[]], {}, {"a": 1}, (), np.array(1.0), np.zeros(0, np.int64), np.zeros((2, 2))]
    edits = [data | {name: value} for name in data for value in wrong]
    for name in DTYPES:
        array = data["forest"][name]
        edits += [data | {"forest": data["forest"] | {name: value}} for value in [*wrong, array[1:], array[::-1]]]
    n_loaded = 0
    for edited in edits:
        path.write_bytes(b"".join(container.pack(edited)))
        n_loaded += use_if_it_loads(path, X)
    assert n_loaded < 30


def test_deep_nesting_is_refused(path):
    start = container.PREAMBLE.pack(container.MAGIC, 1, 10**6, 0) + b"[" * 10**6
    path.write_bytes(start + hashlib.sha256(start).digest())
    with pytest.raises(ValueError, match="Cannot load"):
        jb.load(path)
