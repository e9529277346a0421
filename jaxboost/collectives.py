"""Arrays from every process of ``jax.distributed``, side by side or summed, through JAX's collectives on the host."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxboost.memory import aligned_zeros, shared_with_jax

BYTE = np.dtype(np.uint8)


class Outbox:
    """Memory that collectives read in place, since handing an array to JAX would take half of a small one's time."""

    def __init__(self) -> None:
        self._memory = aligned_zeros((0,), BYTE)
        self._arrays: dict[tuple[int, np.dtype], jax.Array] = {}

    def room(self, n_bytes: int) -> np.ndarray:
        """The first so many bytes, to be filled. What the outbox held may be lost."""
        if _rounded(n_bytes) > len(self._memory):
            self._memory, self._arrays = aligned_zeros((2 * _rounded(n_bytes),), BYTE), {}
        return self._memory[:n_bytes]

    def gathered(self, n_bytes: int) -> np.ndarray:
        """(processes, n_bytes): the first bytes of each one's outbox."""
        return self._run(_rounded(n_bytes), BYTE, is_summed=False)[:, :n_bytes]

    def summed(self, n_bytes: int, dtype: np.dtype) -> np.ndarray:
        """(1, n_bytes): their sum as integers of that type."""
        return self._run(_rounded(n_bytes), dtype, is_summed=True).view(BYTE)[:, :n_bytes]

    def _run(self, n_bytes: int, dtype: np.dtype, is_summed: bool) -> np.ndarray:
        if (n_bytes, dtype) not in self._arrays:
            own, by_process = self._memory[:n_bytes].view(dtype)[None], _sharding("processes")
            with jax.enable_x64(True):
                local = shared_with_jax([own], *by_process.addressable_devices)
                shape = jax.process_count(), own.size
                self._arrays[n_bytes, dtype] = jax.make_array_from_single_device_arrays(shape, by_process, local)
        every = self._arrays[n_bytes, dtype]
        return np.asarray(_program(every.shape, dtype, is_summed)(every).addressable_data(0))


def _rounded(n_bytes: int) -> int:
    """Up, by a quarter at most, since each size is compiled."""
    step = max(8, 1 << max(n_bytes.bit_length() - 3, 0))
    return -(-n_bytes // step) * step


@functools.cache
def _sharding(*axes: str) -> NamedSharding:
    one_each = {device.process_index: device for device in reversed(jax.devices("cpu"))}
    mesh = Mesh(np.array([one_each[rank] for rank in sorted(one_each)]), ("processes",))
    return NamedSharding(mesh, PartitionSpec(*axes))


@functools.cache
def _program(shape: tuple[int, ...], dtype: np.dtype, is_summed: bool) -> Callable[[jax.Array], Any]:
    def collect(parts: jax.Array) -> jax.Array:
        return parts.sum(0, dtype, keepdims=True) if is_summed else parts

    with jax.enable_x64(True):
        parts = jax.ShapeDtypeStruct(shape, dtype, sharding=_sharding("processes"))
        return jax.jit(collect, out_shardings=_sharding()).lower(parts).compile()
