"""NumPy arrays whose memory machine code and XLA use in place."""

import ctypes
import math
from typing import Any

import jax
import numpy as np

CACHE_LINE = 64
_HEADER, _POINTER_AT = object.__basicsize__, ctypes.c_size_t.from_address


def data_address(array: np.ndarray) -> int:
    """``array.ctypes.data`` in a fifth of the time. NumPy's C interface fixes it as the first field of an array."""
    return _POINTER_AT(id(array) + _HEADER).value


def aligned_zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Zeros that start a cache line, and share none with other arrays. Pages that are never used cost no memory."""
    memory = np.zeros(math.prod(shape) * dtype.itemsize + 2 * CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, memory, -data_address(memory) % CACHE_LINE)


def shared_with_jax(arrays: list[np.ndarray], device: Any) -> list[jax.Array]:
    """JAX arrays on a CPU device that see later writes to ``arrays``. XLA shares only what starts a cache line."""
    shared = jax.device_put(arrays, device, may_alias=True)
    assert [each.unsafe_buffer_pointer() for each in shared] == list(map(data_address, arrays))
    return shared
