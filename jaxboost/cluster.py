"""The processes that train one model together, through JAX's own collectives.

With one process every method does nothing, so that the code above is the same for one and for many.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import cloudpickle
import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxboost.memory import aligned_zeros, shared_with_jax
from jaxboost.scheduling import libraries_yield, own_cores

_FEW_BYTES = 1 << 16  # below this, fetching every process's array costs less than a reduction's two exchanges


class Cluster:
    """One process on its own."""

    rank, size = 0, 1
    total: Callable[[np.ndarray], np.ndarray] | None = None  # sums an array over the processes; None if alone

    def of_all(self, sums: Any) -> Any:
        """`total`, or else ``sums`` itself, which so may stay on a device."""
        return sums if self.total is None else self.total(np.asarray(sums))

    def gather(self, value: Any) -> list[Any]:
        """Every process's value, in order of rank."""
        return [value]

    def together(self) -> contextlib.AbstractContextManager[None]:
        """A block whose error on any process is raised on all. Inside, `gather` is allowed and `total` is not."""
        return contextlib.nullcontext()

    def busy(self, n_threads: int) -> contextlib.AbstractContextManager[None]:
        """Surrounds a stretch of many sums, between which this process works on so many threads."""
        return contextlib.nullcontext()


class Processes(Cluster):
    """Every process of ``jax.distributed``. All must make the same calls in the same order."""

    def __init__(self) -> None:
        self.rank, self.size, self.total = jax.process_index(), jax.process_count(), self._total
        self._shared: BaseException | None = None
        self._outboxes: dict[tuple[int, np.dtype], tuple[np.ndarray, jax.Array]] = {}

    def gather(self, value: Any) -> list[Any]:
        return self._exchange(value, None)

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        try:
            yield
        except (Exception, KeyboardInterrupt) as error:
            if error is not self._shared:  # the others are waiting in a gather, which this answers
                self._exchange(None, error)
            raise
        self._exchange(None, None)

    @contextlib.contextmanager
    def busy(self, n_threads: int) -> Iterator[None]:
        with libraries_yield(), own_cores(self.rank, n_threads, self.gather):
            yield

    def _total(self, array: np.ndarray) -> np.ndarray:
        if array.dtype.kind == "f" or array.nbytes < _FEW_BYTES:  # floats in order of rank, so that all round alike
            return self._collect(array, reduce=False).sum(0, dtype=array.dtype)
        return self._collect(array, reduce=True)

    def _exchange(self, value: Any, error: BaseException | None) -> list[Any]:
        failure = None if error is None else (_portable_type(error), f"{type(error).__name__}: {error}")
        message = np.frombuffer(cloudpickle.dumps((value, failure)), np.uint8)
        sizes = self._collect(np.array([len(message)]), reduce=False)[:, 0]
        padded = np.resize(message, max(1 << 14, 1 << int(sizes.max() - 1).bit_length()))
        rows = self._collect(padded, reduce=False)
        answers = [cloudpickle.loads(row[:size].tobytes()) for row, size in zip(rows, sizes, strict=True)]
        for rank, (_, failure) in enumerate(answers):
            if failure is not None:
                self._shared = error or failure[0](f"Process {rank} of {self.size} failed with {failure[1]}")
                raise self._shared
        return [value for value, _ in answers]

    def _collect(self, array: np.ndarray, reduce: bool) -> np.ndarray:
        """The sum of the processes' arrays, or their stack. Sizes are rounded up, since each is compiled."""
        step = max(64, 1 << max(0, array.size.bit_length() - 2))
        size, (sharding, program) = max(1, -(-array.size // step)) * step, _collective(reduce)
        with jax.enable_x64(True):
            if (size, array.dtype) not in self._outboxes:  # handing an array to JAX would take half of a small sum
                outbox = aligned_zeros((1, size), array.dtype)
                local = shared_with_jax([outbox], next(iter(sharding.addressable_devices)))
                every = jax.make_array_from_single_device_arrays((self.size, size), sharding, local)
                self._outboxes[size, array.dtype] = outbox, every
            outbox, whole = self._outboxes[size, array.dtype]
            outbox[0, : array.size] = array.ravel()
            result = np.asarray(program(whole).addressable_data(0))
        return result[..., : array.size].reshape(*result.shape[:-1], *array.shape)


def _portable_type(error: BaseException) -> type[BaseException]:
    kinds = (KeyboardInterrupt, ValueError, TypeError, MemoryError)
    return next((kind for kind in kinds if isinstance(error, kind)), RuntimeError)


@functools.cache
def _collective(reduce: bool) -> tuple[NamedSharding, Callable[[jax.Array], jax.Array]]:
    one_each = {device.process_index: device for device in reversed(jax.devices("cpu"))}
    mesh = Mesh(np.array([one_each[rank] for rank in sorted(one_each)]), ("processes",))
    program = jax.jit(
        lambda parts: parts.sum(0, dtype=parts.dtype) if reduce else parts,
        out_shardings=NamedSharding(mesh, PartitionSpec()),
    )
    return NamedSharding(mesh, PartitionSpec("processes")), program


def join(distributed: Any) -> Cluster:
    """The cluster that the setting ``distributed`` asks for."""
    if not distributed:
        return Cluster()
    if not jax.distributed.is_initialized():
        raise RuntimeError("distributed=True needs jax.distributed.initialize(...) at the start of every process.")
    return Processes() if jax.process_count() > 1 else Cluster()
