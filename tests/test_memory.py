import jax
import numpy as np
import pytest

from jaxboost.memory import aligned_zeros, data_address, shared_with_jax


def test_the_address_is_numpys_own():
    whole = np.ones((5, 4))
    for array in (whole, whole[2:, 1], whole.T[::-1], np.ones(()), np.broadcast_to(1, 3), np.ma.ones(3)):
        assert data_address(array) == array.ctypes.data


@pytest.mark.parametrize("size", [1, 1000, 100_000])
def test_jax_sees_later_writes(size):
    array = aligned_zeros((1, size), np.dtype(np.int32))
    (shared,) = shared_with_jax([array], jax.devices("cpu")[0])
    array[:] = 3
    assert int(shared.sum()) == 3 * size
