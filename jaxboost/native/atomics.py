"""The instructions by which threads inside kernels talk to each other. All pointers are to int64."""

# mypy: allow-untyped-defs

import ctypes
import sys

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_yield = ctypes.CDLL("kernel32").SwitchToThread if sys.platform == "win32" else ctypes.CDLL(None).sched_yield
SCHED_YIELD = ctypes.cast(_yield, ctypes.c_void_p).value


@intrinsic
def atomic_read(typing_context, pointer):
    def generate(context, builder, signature, args):
        return builder.load_atomic(args[0], "acquire", 8)

    return pointer.item(pointer), generate


@intrinsic
def atomic_write(typing_context, pointer, value):
    def generate(context, builder, signature, args):
        builder.store_atomic(args[1], args[0], "release", 8)

    return types.none(pointer, pointer.item), generate


@intrinsic
def atomic_add(typing_context, pointer, value):
    """Add to an int64, and return what it was."""

    def generate(context, builder, signature, args):
        return builder.atomic_rmw("add", args[0], args[1], "acq_rel")

    return types.int64(pointer, types.int64), generate


@intrinsic
def atomic_swap(typing_context, pointer, value):
    """Replace an int64, and return what it was."""

    def generate(context, builder, signature, args):
        return builder.atomic_rmw("xchg", args[0], args[1], "acq_rel")

    return types.int64(pointer, types.int64), generate


@intrinsic
def pause(typing_context):
    """Tell an x86 core that this thread only waits, so that its twin thread gets the core's resources."""

    def generate(context, builder, signature, args):
        if builder.module.triple.startswith("x86_64"):
            kind = ir.FunctionType(ir.VoidType(), [])
            builder.call(cgutils.get_or_insert_function(builder.module, kind, "llvm.x86.sse2.pause"), [])

    return types.none(), generate


@intrinsic
def yield_core(typing_context, address):
    """Let other threads run. ``address`` is `SCHED_YIELD`, which cached code cannot hold as a constant."""

    def generate(context, builder, signature, args):
        builder.call(builder.inttoptr(args[0], ir.FunctionType(cgutils.int32_t, []).as_pointer()), [])

    return types.none(types.int64), generate
