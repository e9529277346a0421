"""Compiled programs, kept across fits under a fingerprint of what they compute."""

import contextlib
import functools
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jaxlib import xla_client

from jaxboost.rowwise.entries import Unsupported
from jaxboost.rowwise.program import Program

BLOCK_STEP = 256  # padded sizes are multiples of this
_CAPACITY = 256
_SHORT = 700  # instructions: NumPy does no worse on a function that unrolls to more, and needs no compiling
# YNNPACK brings its own threads, and is a third slower on the short rows of a softmax.
_SERIAL: dict[str, Any] = {
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
    "xla_cpu_experimental_ynn_fusion_type": "",
}
_compiled: OrderedDict[Hashable, Any] = OrderedDict()
_lock, _ABSENT = threading.Lock(), object()


@functools.cache
def host() -> Any:
    """A CPU device that computes on the calling thread.

    JAX's own hands each call to another thread, which costs more than a small pass, and loses the cache.
    """
    client: Any = xla_client.make_cpu_client(asynchronous=False, num_devices=1)
    return client.local_devices()[0]


@contextlib.contextmanager
def precise(device: Any = None) -> Iterator[None]:
    """Use float64 and ``device``, the CPU by default, in this thread and this block alone.

    JAX's debugging aids are off, since trial steps meet NaN as a matter of course.
    """
    with (
        jax.enable_x64(True),
        jax.default_device(device or jax.local_devices(backend="cpu")[0]),
        jax.debug_nans(False),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
    ):
        yield


def compiled(key: Hashable, fn: Callable[..., Any], *arguments: Any, serial: bool = False) -> Any:
    """``fn`` compiled for arguments like these. ``key`` must differ whenever what ``fn`` computes does.

    A ``serial`` program keeps to one thread, because the caller runs several at once.
    """
    leaves, structure = jax.tree.flatten(arguments)
    # JAX caches traces by function, so only a new function sees the current captured values.
    return kept(
        (key, serial, structure, tuple(map(jax.typeof, leaves))),
        lambda: jax.jit(lambda *values: fn(*values)).lower(*arguments).compile(_SERIAL if serial else None),
    )


def kept(key: Hashable, build: Callable[[], Any]) -> Any:
    """What ``build`` gives, or gave for an equal ``key``."""
    with _lock:
        program = _compiled.pop(key, _ABSENT)
    program = build() if program is _ABSENT else program
    with _lock:
        _compiled[key] = program
        if len(_compiled) > _CAPACITY:
            _compiled.popitem(last=False)
    return program


def fused(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Run ``fn`` as written if its first argument is a NumPy array, and as one program if it is a JAX array."""
    program = jax.jit(fn)
    return functools.wraps(fn)(lambda first, *rest: (fn if isinstance(first, np.ndarray) else program)(first, *rest))


class ByRow:
    """``fn(rows, shared)``, which `Program` describes, as one program on NumPy or JAX arrays.

    NumPy runs it as written if it unrolls to more than ``budget`` instructions, or has a part that `Program` lacks.
    """

    def __init__(self, fn: Callable[..., Any], budget: int = _SHORT) -> None:
        self._fn, self._budget, self._on_device = fn, budget, jax.jit(fn)
        self._on_host: dict[Hashable, Program | None] = {}

    def __call__(self, rows: Sequence[Any], shared: Sequence[Any]) -> Any:
        if not isinstance(rows[0], np.ndarray):
            return self._on_device(rows, shared)
        if program := self.program(rows, shared):
            return program(rows, shared)
        return self._fn([*map(np.asarray, rows)], [*map(np.asarray, shared)])

    def program(self, rows: Sequence[Any], shared: Sequence[Any]) -> Program | None:
        """It is never freed, so its address stays good."""
        kinds = (*[(array.shape[1:], array.dtype) for array in rows], *[(array.shape, array.dtype) for array in shared])
        if kinds not in self._on_host:
            try:
                self._on_host.setdefault(kinds, Program(self._fn, rows, shared, self._budget))
            except Unsupported:
                self._on_host[kinds] = None
        return self._on_host[kinds]


def padded_size(n: int) -> int:
    """Round a row count up, by at most an eighth, so that fits of similar size share their programs."""
    step = max(BLOCK_STEP, 1 << max(0, n.bit_length() - 4))
    return max(1, -(-n // step)) * step
