"""The LLVM vector instructions that llvmlite has no short way to write."""

from collections.abc import Iterable
from typing import Any

from llvmlite import ir

_I32 = ir.IntType(32)


def shuffle(builder: ir.IRBuilder, first: Any, second: Any, positions: Iterable[int]) -> Any:
    """The items at ``positions`` of two vectors laid end to end."""
    mask = [_I32(position) for position in positions]
    return builder.shuffle_vector(first, second, ir.VectorType(_I32, len(mask))(mask))


def splat(builder: ir.IRBuilder, number: Any, size: int) -> Any:
    """A vector that has ``number`` in every place."""
    first = builder.insert_element(ir.VectorType(number.type, size)(None), number, _I32(0))
    return shuffle(builder, first, first, [0] * size)


def call(builder: ir.IRBuilder, name: str, *operands: Any, result: ir.Type | None = None) -> Any:
    """Call a function whose operands have one type, as does its result by default.

    The name of one of LLVM's own, such as "llvm.fabs", gets the suffixes for those types.
    """
    kind, module = operands[0].type, builder.module
    for each in ([kind] if result is None else [result, kind]) if name.startswith("llvm.") else []:
        is_vector = isinstance(each, ir.VectorType)
        name += f".v{each.count}{each.element.intrinsic_name}" if is_vector else f".{each.intrinsic_name}"
    if name not in module.globals:
        ir.Function(module, ir.FunctionType(result or kind, [kind] * len(operands)), name)
    return builder.call(module.globals[name], operands)
