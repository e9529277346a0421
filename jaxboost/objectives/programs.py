"""Compiled XLA programs, kept across fits under a fingerprint of what they compute."""

import contextlib
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax

_CAPACITY = 256
_compiled: OrderedDict[Hashable, Any] = OrderedDict()
_lock = threading.Lock()


def host() -> Any:
    return jax.local_devices(backend="cpu")[0]


@contextlib.contextmanager
def precise(device: Any = None) -> Iterator[None]:
    """Use float64 and ``device``, the CPU by default, in this thread and this block alone."""
    with jax.enable_x64(True), jax.default_device(device or host()):
        yield


def compiled(key: Hashable, fn: Callable[..., Any], *arguments: Any, serial: bool = False) -> Any:
    """``fn`` compiled for arguments like these. ``key`` must differ whenever what ``fn`` computes does.

    A ``serial`` program keeps to one thread, because the caller runs several at once.
    """
    leaves, structure = jax.tree.flatten(arguments)
    key = (key, serial, structure, tuple(map(jax.typeof, leaves)))
    with _lock:
        program = _compiled.get(key)
    if program is None:
        options = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"} if serial else None
        # JAX caches traces by function, so only a new function sees the current captured values.
        program = jax.jit(lambda *values: fn(*values)).lower(*arguments).compile(options)
    with _lock:
        _compiled[key] = program
        _compiled.move_to_end(key)
        if len(_compiled) > _CAPACITY:
            _compiled.popitem(last=False)
    return program


def padded_size(n: int) -> int:
    """Round a row count up, by at most a quarter, so that fits of similar size share their programs."""
    step = max(256, 1 << max(0, n.bit_length() - 3))
    return max(1, -(-n // step)) * step
