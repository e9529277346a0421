"""The decorators that compile a function with Numba, and keep the result on disk."""

import contextlib
import functools
import hashlib
import inspect
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba


@functools.cache
def _digest(module_name: str) -> str:
    """Hash a module's source and that of every jaxboost module that it imports names from."""
    source = Path(inspect.getfile(sys.modules[module_name])).read_bytes()
    imported = re.findall(r"^from (jaxboost\.[\w.]+) import", source.decode(), re.MULTILINE)
    return hashlib.sha256(source + "".join(map(_digest, imported)).encode()).hexdigest()[:12]


def kernel(function: Callable[..., Any] | None = None, *variant: int, **options: Any) -> Any:
    """Compile a serial function that Python calls. It releases the GIL, so `threads.spread` can run many at once.

    ``variant`` names the constants that it closes over.
    """
    if function is None:
        return functools.partial(kernel, **options)
    # Numba's cache watches only the kernel's own file; a digest in the name makes it follow imports too.
    function.__qualname__ += "".join(f"_{part}" for part in (*variant, _digest(function.__module__)))
    compiled = numba.njit(nogil=True, error_model="numpy", no_cfunc_wrapper=True, **options)(function)
    with contextlib.suppress(RuntimeError):  # no folder is writable: compile in each process
        compiled.enable_caching()
    return compiled


def subkernel(function: Callable[..., Any] | None = None, **options: Any) -> Any:
    """Compile a function that only kernels call. It compiles faster for having no Python entry point."""
    if function is None:
        return functools.partial(subkernel, **options)
    return numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, **options)(function)
