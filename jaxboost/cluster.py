"""The processes that train one model together.

With one process every method does nothing, so that the code above is the same for one and for many.

A collective needs the same size on every process, and a process that has failed does not know what the others will ask
for. So each exchange begins with a *packet* of a fixed size, which holds all of a small one. A failure is a packet too.
"""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

import cloudpickle
import jax
import numpy as np

from jaxboost.collectives import BYTE, Outbox
from jaxboost.scheduling import libraries_yield, own_cores

_PACKET, _HEAD = 2**13, 16  # bytes; the head is the kind of exchange and its length
_SUM, _GATHER, _FAILURE, _END = range(4)
_PORTABLE_ERRORS = KeyboardInterrupt, ValueError, TypeError, MemoryError, RuntimeError  # the last stands for any other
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

    def together(self) -> contextlib.AbstractContextManager[None]:
        """Surrounds all other calls. An error inside, or a Ctrl-C, on any process is raised on all."""
        return contextlib.nullcontext()

    def busy(self, n_threads: int) -> contextlib.AbstractContextManager[None]:
        """Surrounds a stretch of many sums, between which this process works on so many threads."""
        return contextlib.nullcontext()


class Processes(Cluster):
    """Every process of ``jax.distributed``. All must make the same calls in the same order."""

    def __init__(self) -> None:
        self.rank, self.size, self._outbox = jax.process_index(), jax.process_count(), Outbox()
        self._is_heard = True  # the others' next collective is a packet
        self._is_interrupted = False

    def add_up(self, *arrays: np.ndarray, more: bool = False) -> None:
        dtype = np.result_type(*arrays)
        n_bytes = sum([array.size for array in arrays]) * dtype.itemsize
        if n_bytes <= _PACKET - _HEAD:
            rows = self._packets(_SUM, np.concatenate(arrays, axis=None).view(BYTE), n_bytes)[0][:, :n_bytes]
        else:
            if self._is_heard:
                self._packets(_SUM, np.empty(0, BYTE), n_bytes)
            np.concatenate(arrays, axis=None, out=self._outbox.room(n_bytes).view(dtype))
            if dtype.kind == "f" or (self.size - 2) * n_bytes < _SURPLUS_BYTES:  # floats are added in order of rank
                rows = self._outbox.gathered(n_bytes)
            else:
                rows = self._outbox.summed(n_bytes, dtype)
        rows, start = rows.view(dtype), 0
        for array in arrays:
            np.add.reduce(rows[:, start : start + array.size].reshape(len(rows), *array.shape), out=array)
            start += array.size
        self._is_heard = not more

    def gather(self, value: Any) -> list[Any]:
        message = np.frombuffer(cloudpickle.dumps(value), BYTE)
        rows, lengths = self._packets(_GATHER, message, len(message))
        if max(lengths) > rows.shape[1]:
            self._outbox.room(max(lengths))[: len(message)] = message
            rows = self._outbox.gathered(max(lengths))
        self._is_heard = True
        return [cloudpickle.loads(row[:length].tobytes()) for row, length in zip(rows, lengths, strict=True)]

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        with self._interrupts_wait():
            try:
                yield
            except BaseException as error:
                if self._is_heard:
                    self._report(error)
                raise
            self._packets(_END, np.empty(0, BYTE), 0)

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

    def _packets(self, kind: int, body: np.ndarray, length: int) -> tuple[np.ndarray, list[int]]:
        """As much of each process's body as fits, and their lengths. Raises what a process reports instead."""
        if self._is_interrupted:
            self._report(interrupt := KeyboardInterrupt())
            raise interrupt
        rows, kinds, lengths = self._send(kind, body, length)
        if _FAILURE in kinds:
            rank = kinds.index(_FAILURE)
            text = rows[rank, 1 : lengths[rank]].tobytes().decode(errors="replace")
            raise _PORTABLE_ERRORS[rows[rank, 0]](f"Process {rank} of {self.size} failed with {text}")
        if len(set(kinds)) > 1 or (kind == _SUM and len(set(lengths)) > 1):
            raise RuntimeError("The processes are out of step. Give them all the same loss, and the same libraries.")
        return rows, lengths

    def _report(self, error: BaseException) -> None:
        portable = next((i for i, kind in enumerate(_PORTABLE_ERRORS) if isinstance(error, kind)), -1)
        text = f"{type(error).__name__}: {error}".removesuffix(": ").encode(errors="replace")
        body = np.frombuffer(bytes([portable % len(_PORTABLE_ERRORS)]) + text, BYTE)
        self._send(_FAILURE, body, len(body))

    def _send(self, kind: int, body: np.ndarray, length: int) -> tuple[np.ndarray, list[int], list[int]]:
        self._is_heard, packet, body = False, self._outbox.room(_PACKET), body[: _PACKET - _HEAD]
        packet[:_HEAD].view(np.int64)[:], packet[_HEAD : _HEAD + len(body)] = (kind, length), body
        rows = self._outbox.gathered(_PACKET)
        kinds, lengths = rows[:, :_HEAD].view(np.int64).T.tolist()
        return rows[:, _HEAD:], kinds, lengths


def join(distributed: Any) -> Cluster:
    """The cluster that the setting ``distributed`` asks for."""
    if not distributed:
        return Cluster()
    if not jax.distributed.is_initialized():
        raise RuntimeError("distributed=True needs jax.distributed.initialize(...) at the start of every process.")
    return Processes() if jax.process_count() > 1 else Cluster()
