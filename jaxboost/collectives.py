"""Arrays from every process of ``jax.distributed``, side by side or summed, through JAX's collectives on the host."""

import functools
from collections.abc import Callable

import jax
import numpy as np
from jax.experimental.multihost_utils import live_devices
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxboost.memory import aligned_zeros, shared_with_jax
from jaxboost.scheduling import renew_time_slice

BYTE = np.dtype(np.uint8)


class Outbox:
    """Memory that collectives read in place, since handing an array to JAX would take half of a small one's time."""

    def __init__(self) -> None:
        self._memory = aligned_zeros((0,), BYTE)
        self._calls: dict[tuple[int, np.dtype], Callable[[], jax.Array]] = {}

    def room(self, n_bytes: int) -> np.ndarray:
        """The first so many bytes, to be filled. What the outbox held may be lost."""
        if _rounded(n_bytes) > len(self._memory):
            self._memory, self._calls = aligned_zeros((2 * _rounded(n_bytes),), BYTE), {}
        return self._memory[:n_bytes]

    def collect(self, n_bytes: int, summed_as: np.dtype = BYTE) -> np.ndarray:
        """At least so many bytes of every process's outbox, in a row each. Or one row: their sum as such integers."""
        key = _rounded(n_bytes), summed_as
        if key not in self._calls:
            self._calls[key] = self._new_call(*key)
        renew_time_slice()
        try:
            return np.asarray(self._calls[key]().addressable_data(0))
        except (jax.errors.JaxRuntimeError, ValueError) as error:  # the second is from a program's later calls
            raise RuntimeError(
                "The connection to another process is lost: it has probably ended, and its log says why. Start all of "
                "them again, with the last checkpoint as init_model."
            ) from error

    def _new_call(self, n_bytes: int, summed_as: np.dtype) -> Callable[[], jax.Array]:
        own, by_process = (
            self._memory[None, :n_bytes].view(summed_as),
            NamedSharding(_mesh(), PartitionSpec("processes")),
        )
        with jax.enable_x64(True):
            local = shared_with_jax([own], *by_process.addressable_devices)
            every = jax.make_array_from_single_device_arrays((jax.process_count(), own.size), by_process, local)
            return functools.partial(_program(every.shape, own.dtype, by_process), every)


def _rounded(n_bytes: int) -> int:
    """Up, by a quarter at most, since each size is compiled."""
    step = max(8, 1 << max(n_bytes.bit_length() - 3, 0))
    return -(-n_bytes // step) * step


@functools.cache
def _mesh() -> Mesh:
    """A device of each process, once all have come this far."""
    one_each = {device.process_index: device for device in reversed(jax.devices("cpu"))}
    devices = [one_each[rank] for rank in sorted(one_each)]
    with live_devices(devices):  # gloo itself waits only 30 s for a process, which may still be reading its rows
        return Mesh(np.array(devices), ("processes",))


@functools.cache
def _program(shape: tuple[int, ...], dtype: np.dtype, by_process: NamedSharding) -> Callable[[jax.Array], jax.Array]:
    """Bytes are gathered, and numbers are summed."""

    def collect(parts: jax.Array) -> jax.Array:
        return parts if dtype == BYTE else parts.sum(0, dtype, keepdims=True)

    parts = jax.ShapeDtypeStruct(shape, dtype, sharding=by_process)
    return jax.jit(collect, out_shardings=NamedSharding(_mesh(), PartitionSpec())).lower(parts).compile()
