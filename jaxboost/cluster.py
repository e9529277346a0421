"""The processes that train one model together.

With one process every method does nothing, so that the code above is the same for one and for many.

A collective needs the same size on every process, and a process that has failed does not know what the others will ask
for. So each exchange begins with a *packet* of a fixed size, which holds all of a small one. A failure is a packet too.
"""

import contextlib
import signal
import struct
import threading
import zlib
from collections.abc import Iterator
from typing import Any

import cloudpickle
import jax
import numpy as np

from jaxboost.collectives import BYTE, Outbox
from jaxboost.scheduling import libraries_yield, own_cores

_PACKET, _TAIL = 2**13, struct.Struct("qq")  # bytes, of which the last give the kind of exchange and its length
_BODY = _PACKET - _TAIL.size
_SUM, _GATHER, _FAILURE, _END = range(4)
_PORTABLE_ERRORS = KeyboardInterrupt, ValueError, TypeError, MemoryError, OSError  # and our own
_SURPLUS_BYTES = 2**18  # fetching every process's array takes half the steps of a reduction, but may move more


class Cluster:
    """One process on its own."""

    rank, size = 0, 1

    def add_up(self, *arrays: np.ndarray, more: bool = False) -> None:
        """Replace each array by its sum over the processes.

        ``more`` promises that another sum follows and that nothing can fail until then, which saves that one a packet.
        """

    def of_all(self, sums: Any) -> Any:
        """A new array with that sum, or in one process ``sums`` itself, which so may stay on a device."""
        if self.size > 1:
            sums = np.array(sums)
            self.add_up(sums)
        return sums

    def gather(self, value: Any) -> list[Any]:
        """Every process's value, in order of rank."""
        return [value]

    def agreed(self, value: Any) -> Any:
        """Process 0's value of what each has worked out for itself, since unlike machines round differently."""
        return value

    def together(self) -> contextlib.AbstractContextManager[None]:
        """Surrounds all other calls. An error inside, or a Ctrl-C, on any process is raised on all."""
        return contextlib.nullcontext()

    def busy(self, n_threads: int) -> contextlib.AbstractContextManager[None]:
        """Surrounds a stretch of many sums, between which this process works on so many threads."""
        return contextlib.nullcontext()


class Processes(Cluster):
    """Every process of ``jax.distributed``. All must make the same calls in the same order."""

    def __init__(self) -> None:
        self.rank, self.size = jax.process_index(), jax.process_count()
        self._small, self._large = Outbox(), Outbox()
        self._packet = self._small.room(_PACKET)
        self._is_heard = True  # the others' next collective is a packet
        self._is_interrupted = False

    def add_up(self, *arrays: np.ndarray, more: bool = False) -> None:
        dtype = np.result_type(*arrays)
        n_bytes = sum([array.size for array in arrays]) * dtype.itemsize
        room = self._packet[:n_bytes] if n_bytes <= _BODY else self._large.room(n_bytes)
        np.concatenate(arrays, axis=None, out=room.view(dtype))
        if n_bytes <= _BODY or self._is_heard:
            rows = self._packets(_SUM, n_bytes)[0]
        if n_bytes > _BODY:  # floats are added here, in order of rank
            is_gathered = dtype.kind == "f" or (self.size - 2) * n_bytes < _SURPLUS_BYTES
            rows = self._large.collect(n_bytes, BYTE if is_gathered else dtype)
        rows, start = rows.view(dtype), 0
        for array in arrays:
            np.add.reduce(rows[:, start : start + array.size].reshape(len(rows), *array.shape), out=array)
            start += array.size
        self._is_heard = not more

    def gather(self, value: Any) -> list[Any]:
        message = cloudpickle.dumps(value)
        rows, lengths = self._packets(_GATHER, _filled(self._packet, message))
        if max(lengths) > _BODY:
            _filled(self._large.room(max(lengths)), message)
            rows = self._large.collect(max(lengths))
        self._is_heard = True
        return [cloudpickle.loads(row[:length].data) for row, length in zip(rows, lengths, strict=True)]

    def agreed(self, value: Any) -> Any:
        message = cloudpickle.dumps(value)
        marks = self.gather((len(message), zlib.crc32(message)))
        if len(set(marks)) == 1:
            return value
        words = np.zeros(marks[0][0] // 8 + 1, np.int64)
        _filled(words.view(BYTE), b"" if self.rank else message)
        self.add_up(words)
        return cloudpickle.loads(words.data)

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        with self._interrupts_wait():
            try:
                yield
            except BaseException as error:
                if self._is_heard:
                    self._report(error)
                raise
            self._packets(_END, 0)

    @contextlib.contextmanager
    def busy(self, n_threads: int) -> Iterator[None]:
        with libraries_yield(), own_cores(self.rank, n_threads, self.gather):
            yield

    @contextlib.contextmanager
    def _interrupts_wait(self) -> Iterator[None]:
        """The first Ctrl-C waits for the next packet."""

        def note(*_: Any) -> None:
            if self._is_interrupted:
                raise KeyboardInterrupt
            self._is_interrupted = True

        with contextlib.ExitStack() as undo:
            is_main = threading.current_thread() is threading.main_thread()
            if is_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
                undo.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, note))
            yield

    def _packets(self, kind: int, length: int) -> tuple[np.ndarray, tuple[int, ...]]:
        """Every process's packet, and their lengths. Raises what a process reports instead."""
        if self._is_interrupted:
            self._report(interrupt := KeyboardInterrupt())
            raise interrupt
        rows, kinds, lengths = self._send(kind, length)
        if _FAILURE in kinds:
            rank = kinds.index(_FAILURE)
            error, text = cloudpickle.loads(rows[rank].data)
            raise error(f"Process {rank} of {self.size} failed with {text}")
        if len(set(kinds)) > 1 or (kind == _SUM and len(set(lengths)) > 1):
            raise RuntimeError("The processes are out of step. Give them all the same loss, and the same libraries.")
        return rows, lengths

    def _report(self, error: BaseException) -> None:
        kinds = type(error).__mro__
        portable = next(
            (k for k in kinds if k in _PORTABLE_ERRORS or k.__module__.startswith("jaxboost.")), RuntimeError
        )
        text = f"{kinds[0].__name__}: {error}".removesuffix(": ")[: _BODY // 5]  # a letter takes up to 4 bytes
        self._send(_FAILURE, _filled(self._packet, cloudpickle.dumps((portable, text))))

    def _send(self, kind: int, length: int) -> tuple[np.ndarray, tuple[int, ...], tuple[int, ...]]:
        self._is_heard = False
        _TAIL.pack_into(self._packet.data, _BODY, kind, length)
        rows = self._small.collect(_PACKET)
        kinds, lengths = zip(*[_TAIL.unpack_from(rows.data, rank * _PACKET + _BODY) for rank in range(self.size)])
        return rows, kinds, lengths


def _filled(room: np.ndarray, message: bytes) -> int:
    """Write as much as fits, and give the whole length."""
    room.data[: len(message)] = message[: len(room)]
    return len(message)


def join(distributed: Any) -> Cluster:
    """The cluster that the setting ``distributed`` asks for."""
    if not distributed:
        return Cluster()
    if not jax.distributed.is_initialized():
        raise RuntimeError("distributed=True needs jax.distributed.initialize(...) at the start of every process.")
    return Processes() if jax.process_count() > 1 else Cluster()
