"""Pointers, structs and indirect calls for Numba kernels.

A kernel that takes one struct of pointers compiles several times faster than one that takes dozens of arrays, and a
kernel that is called by address is compiled only when a fit needs it. Nothing here checks bounds.
"""

# mypy: allow-untyped-defs

import ctypes
import functools
import inspect
import operator
import typing
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AttributeTemplate, infer_getattr
from numba.extending import (
    intrinsic,
    lower_builtin,
    lower_getattr_generic,
    lower_setattr_generic,
    models,
    register_model,
    type_callable,
)

from jaxboost.compiling import kernel, subkernel
from jaxboost.memory import aligned_zeros, data_address


class Pointer(types.Type):
    """The address of an array's items. ``p + i`` moves it, and ``p[i]`` reads any number as int64 or float64."""

    def __init__(self, item: types.Type) -> None:
        self.item = item
        self.wide = {types.Integer: types.int64, types.Float: types.float64}.get(type(item), item)
        super().__init__(f"Pointer({item})")


U8 = Annotated[Any, Pointer(types.uint8)]
I8 = Annotated[Any, Pointer(types.int8)]
U16 = Annotated[Any, Pointer(types.uint16)]
I32 = Annotated[Any, Pointer(types.int32)]
U32 = Annotated[Any, Pointer(types.uint32)]
I64 = Annotated[Any, Pointer(types.int64)]
F32 = Annotated[Any, Pointer(types.float32)]
F64 = Annotated[Any, Pointer(types.float64)]


@register_model(Pointer)
class _PointerModel(models.PrimitiveModel):
    def __init__(self, manager, pointer):
        super().__init__(manager, pointer, manager.lookup(pointer.item).get_value_type().as_pointer())


@type_callable(operator.add)
def _type_move(context):
    return lambda pointer, index: pointer if isinstance(pointer, Pointer) else None


@type_callable(operator.getitem)
def _type_read(context):
    return lambda pointer, index: pointer.wide if isinstance(pointer, Pointer) else None


@type_callable(operator.setitem)
def _type_write(context):
    return lambda pointer, index, value: types.none if isinstance(pointer, Pointer) else None


@lower_builtin(operator.add, Pointer, types.Integer)
def _move(context, builder, signature, args):
    return builder.gep(args[0], [context.cast(builder, args[1], signature.args[1], types.int64)], inbounds=True)


@lower_builtin(operator.getitem, Pointer, types.Integer)
def _read(context, builder, signature, args):
    pointer = signature.args[0]
    return context.cast(builder, builder.load(_move(context, builder, signature, args)), pointer.item, pointer.wide)


@lower_builtin(operator.setitem, Pointer, types.Integer, types.Any)
def _write(context, builder, signature, args):
    value = context.cast(builder, args[2], signature.args[2], signature.args[0].item)
    builder.store(value, _move(context, builder, signature, args))


def _numba_type(annotation: Any) -> types.Type:
    if typing.get_origin(annotation) is Annotated:
        return annotation.__metadata__[0]
    return {int: types.int64, float: types.float64}.get(annotation) or annotation._numba_type_


class _StructType(types.Type):
    def __init__(self, name: str, fields: dict[str, types.Type]) -> None:
        self.fields = fields
        super().__init__(name)


class Struct:
    """Fields that Python and kernels share, declared by annotations: ``int``, ``float``, a struct, or such as `I32`.

    Python assigns a C-ordered array of the declared type (or None) to a pointer field, which keeps it alive.
    """

    _numba_type_: ClassVar[_StructType]
    _layout: ClassVar[type[ctypes.Structure]]
    _dtypes: ClassVar[dict[str, np.dtype]]
    _memory: ctypes.Structure
    address: int

    def __init_subclass__(cls) -> None:
        fields = {name: _numba_type(annotation) for name, annotation in inspect.get_annotations(cls).items()}
        layout = [(name, ctypes.c_double if kind == types.float64 else ctypes.c_int64) for name, kind in fields.items()]
        # The name is in the signature of every kernel that takes the struct, so an edit retires their cached code.
        digest = zlib.crc32(Path(inspect.getfile(cls)).read_bytes())
        cls._numba_type_ = _StructType(f"{cls.__name__}{digest}", fields)
        cls._layout = type("Layout", (ctypes.Structure,), {"_fields_": layout, "__slots__": ()})
        items = {name: kind.item for name, kind in fields.items() if isinstance(kind, Pointer)}
        for name, kind in fields.items():
            if isinstance(kind, types.Number):
                setattr(cls, name, property(operator.attrgetter(f"_memory.{name}")))
        cls._dtypes = {name: np.dtype(str(getattr(item, "scalar", item))) for name, item in items.items()}

    def __init__(self, **values: Any) -> None:
        memory = self._layout()
        self.__dict__.update(dict.fromkeys(self._dtypes), _memory=memory, address=ctypes.addressof(memory))
        self.update(**values)

    def update(self, **values: Any) -> None:
        """Set fields. An array of another type or order is copied."""
        arrays, dtypes, memory = self.__dict__, self._dtypes, self._memory
        for name, value in values.items():
            if name in dtypes:
                array = arrays[name] = None if value is None else np.ascontiguousarray(value, dtypes[name])
                value = 0 if array is None else data_address(array)
            elif isinstance(value, Struct):
                arrays[name], value = value, value.address
            setattr(memory, name, value)

    def point_to_each(self, name: str, structs: Sequence["Struct"]) -> None:
        """Give a field the addresses of structs, which it keeps alive."""
        self.update(**{name: [each.address for each in structs]})
        self.__dict__[f"_{name}"] = structs

    def allocate(self, **sizes: int) -> None:
        """Point fields at new arrays of zeros."""
        self.update(**{name: aligned_zeros((size,), self._dtypes[name]) for name, size in sizes.items()})

    def __setattr__(self, name: str, value: Any) -> None:
        self.update(**{name: value})


register_model(_StructType)(models.OpaqueModel)


@infer_getattr
class _StructFields(AttributeTemplate):
    key = _StructType

    def generic_resolve(self, struct, name):
        return struct.fields.get(name)


def _field(context, builder, struct, address, name):
    offset = cgutils.intp_t(8 * list(struct.fields).index(name))
    return builder.bitcast(builder.gep(address, [offset]), context.get_value_type(struct.fields[name]).as_pointer())


@lower_getattr_generic(_StructType)
def _get_field(context, builder, struct, address, name):
    return builder.load(_field(context, builder, struct, address, name))


@lower_setattr_generic(_StructType)
def _set_field(context, builder, signature, args, name):
    struct, given = signature.args
    value = context.cast(builder, args[1], given, struct.fields[name])
    builder.store(value, _field(context, builder, struct, args[0], name))


def callee(function: Callable[..., Any], *variant: int) -> Any:
    """A `kernel` whose arguments are typed by their annotations."""
    return kernel(function, *variant, _nrt=False, no_cpython_wrapper=True)


def helper(function: Callable[..., Any]) -> Any:
    """A function that kernels inline. It is compiled once, not once for each constant that it is called with."""
    compiled = subkernel(function, _nrt=False, forceinline=True)
    template_for = compiled.get_call_template
    compiled.get_call_template = lambda args, keywords: template_for(tuple(map(types.unliteral, args)), keywords)
    return compiled


@functools.cache
def address_of(compiled: Any) -> int:
    """Compile a `callee`, or load it from the cache, and give the address that `call` takes."""
    annotations = compiled.py_func.__annotations__
    signature = tuple(_numba_type(annotation) for name, annotation in annotations.items() if name != "return")
    if signature not in compiled.overloads:
        compiled.compile(signature)
    result = compiled.overloads[signature]
    return result.library.get_pointer_to_function(result.fndesc.llvm_func_name)


def _caller(returns: types.Type) -> Any:
    def call(typing_context, address, *args):
        kinds = [types.unliteral(arg) for arg in args]

        def generate(context, builder, signature, values):
            function = builder.inttoptr(values[0], context.call_conv.get_function_type(returns, kinds).as_pointer())
            arguments = cgutils.unpack_tuple(builder, values[1])
            return context.call_conv.call_function(builder, function, returns, kinds, arguments)[1]

        return returns(types.int64, types.StarArgTuple.from_types(kinds)), generate

    return intrinsic(call)


# call(address, *args): the arguments must have exactly the types that the callee declares.
call = _caller(types.none)
call_for_float = _caller(types.float64)


@intrinsic
def call_rows(typing_context, function, n_rows, table):
    """Call the machine code of a row program, at its address, and give whether it got to the end."""

    def generate(context, builder, signature, args):
        kind = ir.FunctionType(cgutils.int32_t, [arg.type for arg in args[1:]])
        return cgutils.is_not_null(builder, builder.call(builder.inttoptr(args[0], kind.as_pointer()), args[1:]))

    return types.boolean(types.int64, types.int64, table), generate


@intrinsic
def address(typing_context, pointer):
    """That of a struct or a pointer, as an integer. `call` may pass it for the struct."""

    def generate(context, builder, signature, args):
        return builder.ptrtoint(args[0], cgutils.intp_t)

    return types.int64(pointer), generate


def caster(annotation: Any) -> Any:
    """The inverse of `address`, for one kind of struct or pointer."""
    result = _numba_type(annotation)

    def cast(typing_context, address):
        def generate(context, builder, signature, args):
            return builder.inttoptr(args[0], context.get_value_type(result))

        return result(types.int64), generate

    return intrinsic(cast)


@intrinsic
def copy_bytes(typing_context, target, source, count):
    """From one address to another."""

    def generate(context, builder, signature, args):
        cgutils.raw_memcpy(builder, *(builder.inttoptr(arg, cgutils.voidptr_t) for arg in args[:2]), args[2], 1)

    return types.none(types.int64, types.int64, types.int64), generate


@intrinsic
def as_integers(typing_context, pointer, bits):
    """The same address as a pointer to unsigned integers of a constant number of ``bits``."""
    if not isinstance(bits, types.IntegerLiteral):
        return None
    result = Pointer(types.Integer.from_bitwidth(bits.literal_value, signed=False))

    def generate(context, builder, signature, args):
        return builder.bitcast(args[0], context.get_value_type(result))

    return result(pointer, bits), generate


@intrinsic
def clear(typing_context, pointer, count):
    """Set ``count`` items to zero."""

    def generate(context, builder, signature, args):
        size = builder.mul(args[1], cgutils.intp_t(pointer.item.bitwidth // 8))
        cgutils.memset(builder, builder.bitcast(args[0], cgutils.voidptr_t), size, 0)

    return types.none(pointer, types.int64), generate


def emit_prefetch(builder, pointer):
    kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t] + 3 * [cgutils.int32_t])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    for_reading, into_all_caches, data = map(cgutils.int32_t, (0, 3, 1))
    builder.call(function, [builder.bitcast(pointer, cgutils.voidptr_t), for_reading, into_all_caches, data])


@intrinsic
def prefetch(typing_context, pointer):
    """Start to load a cache line. Any address is safe."""

    def generate(context, builder, signature, args):
        emit_prefetch(builder, args[0])

    return types.none(pointer), generate
