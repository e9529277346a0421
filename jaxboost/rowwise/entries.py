"""JAX's elementwise primitives on one entry of a row, which is an LLVM vector with a lane for each of several rows."""

import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
from jax.lax import RoundingMethod
from llvmlite import ir

from jaxboost.simd import call

Entry = Any  # an `ir.Value`

_TYPES = {
    np.dtype(bool): ir.IntType(1),
    np.dtype(np.float32): ir.FloatType(),
    np.dtype(np.float64): ir.DoubleType(),
    **{np.dtype(f"{kind}{size}"): ir.IntType(8 * size) for kind in "iu" for size in (1, 2, 4, 8)},
}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_FLOAT_INSTRUCTIONS = {"add": "fadd", "add_any": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv", "rem": "frem"}
_INTEGER_INSTRUCTIONS = {"add": "add", "add_any": "add", "sub": "sub", "mul": "mul", "neg": "neg"}
_INTEGER_INSTRUCTIONS |= {"and": "and_", "or": "or_", "xor": "xor", "not": "not_"}
_INTRINSICS = {"abs": "fabs"} | {name: name for name in ("sqrt", "floor", "ceil", "sin", "cos")}
_LIBRARY = ("erf", "erfc", "lgamma", "tan", "atan", "asinh", "atanh")
_SHIFTS = {"shift_left": "shl", "shift_right_logical": "lshr", "shift_right_arithmetic": "ashr"}


class Unsupported(Exception):
    """The function has a part that only XLA compiles, or is too long to be worth unrolling."""


def item_type(dtype: Any) -> ir.Type:
    if dtype not in _TYPES:
        raise Unsupported(dtype)
    return _TYPES[dtype]


def constant_of(entry: Entry) -> Any:
    """The number in every lane, or None if it is not known before the program runs."""
    return entry.constant[0].constant if isinstance(entry, ir.Constant) else None


class Entries:
    """Emits the instructions, up to a ``budget``. A ``dtype`` tells if an integer has a sign; LLVM's types do not."""

    def __init__(self, builder: ir.IRBuilder, lanes: int, budget: int, hopeful: bool) -> None:
        self.builder, self._lanes, self._budget = builder, lanes, budget
        self.flags: tuple[str, ...] = ()  # for float arithmetic
        self._constants: dict[tuple[ir.Type, str], Entry] = {}
        self._hopeful, self.hopes_hold = hopeful, self.constant(True, bool)

    def spend(self, n_instructions: int) -> None:
        self._budget -= n_instructions
        if self._budget < 0:
            raise Unsupported("too long")

    def constant(self, value: Any, dtype: Any) -> Entry:
        return self._repeated(value, item_type(np.dtype(dtype)))

    def rule(self, name: str, dtype: np.dtype, result: np.dtype, params: dict[str, Any]) -> Callable[..., Entry]:
        """The primitive ``name`` as a function of entries, the last of which has the type ``dtype``."""
        builder, is_float = self.builder, dtype.kind == "f"
        if name in _COMPARISONS:
            return partial(self.compare, _COMPARISONS[name], dtype)
        if name == "convert_element_type":
            return partial(self.convert, dtype, result)
        if name == "select_n":
            return self.select
        if name == "bitcast_convert_type" and dtype.itemsize == result.itemsize:
            return lambda x: builder.bitcast(x, ir.VectorType(item_type(result), self._lanes))
        if dtype != result and name != "is_finite":
            raise Unsupported(name)
        if is_float and name in _FLOAT_INSTRUCTIONS:
            return partial(
                self._arithmetic, _FLOAT_INSTRUCTIONS[name], self.constant(0, dtype), self.constant(1, dtype)
            )
        if is_float and name in _INTRINSICS:
            return partial(call, builder, f"llvm.{_INTRINSICS[name]}")
        if name == "round":
            return partial(
                call,
                builder,
                "llvm.rint" if params["rounding_method"] == RoundingMethod.TO_NEAREST_EVEN else "llvm.round",
            )
        if dtype == np.float64 and name in _LIBRARY:
            return partial(self._by_lane, name)
        if not is_float and name in _INTEGER_INSTRUCTIONS:
            return getattr(builder, _INTEGER_INSTRUCTIONS[name])
        if name in _SHIFTS:
            return partial(self._shift, getattr(builder, _SHIFTS[name]), dtype)
        composed = self._composed(dtype, params) | (self._composed_of_floats(dtype) if is_float else {})
        if name not in composed:
            raise Unsupported(name)
        return composed[name]

    def compare(self, symbol: str, dtype: np.dtype, a: Entry, b: Entry) -> Entry:
        builder = self.builder
        if dtype.kind == "f":
            return (builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered)(symbol, a, b)
        return (builder.icmp_signed if dtype.kind == "i" else builder.icmp_unsigned)(symbol, a, b)

    def select(self, which: Entry, *cases: Entry) -> Entry:
        chosen = cases[0]
        if all(case is chosen for case in cases):
            return chosen
        if which is self.constant(True, bool):
            return cases[1]
        for i, case in enumerate(cases[1:], 1):
            is_this = self.builder.icmp_unsigned("==", which, self._repeated(i, which.type.element))
            chosen = self.builder.select(is_this, case, chosen)
        return chosen

    def extreme(self, symbol: str, dtype: np.dtype, a: Entry, b: Entry) -> Entry:
        """The larger for ">" and the smaller for "<", and NaN if either is."""
        a, b = (b, a) if constant_of(b) is not None else (a, b)  # so that the test for NaN is folded away
        result = self.builder.select(self.compare(symbol, dtype, a, b), a, b)
        return self.builder.select(self.compare("!=", dtype, a, a), a, result)

    def position(self, symbol: str, dtype: np.dtype, result: np.dtype, items: Sequence[Entry]) -> Entry:
        """That of the first `extreme` item."""
        self.spend(5 * len(items))
        builder, best, position = (
            self.builder,
            reduce(partial(self.extreme, symbol, dtype), items),
            self.constant(0, result),
        )
        for i, item in reversed(list(enumerate(items))):
            is_best = builder.or_(self.compare("==", dtype, item, best), self.compare("!=", dtype, item, item))
            position = builder.select(is_best, self.constant(i, result), position)
        return position

    def clamp(self, dtype: np.dtype, low: Entry, x: Entry, high: Entry) -> Entry:
        return self.extreme("<", dtype, high, self.extreme(">", dtype, low, x))

    def convert(self, dtype: np.dtype, result: np.dtype, x: Entry) -> Entry:
        builder, kind = self.builder, ir.VectorType(item_type(result), self._lanes)
        if result.kind == "b":
            return self.compare("!=", dtype, x, self.constant(0, dtype))
        if dtype.kind == "f" and result.kind != "f":
            return call(builder, f"llvm.fpto{'s' if result.kind == 'i' else 'u'}i.sat", x, result=kind)
        if dtype.kind != "f" and result.kind == "f":
            return (builder.sitofp if dtype.kind == "i" else builder.uitofp)(x, kind)
        if kind == x.type:
            return x
        if result.itemsize < dtype.itemsize:
            return (builder.fptrunc if dtype.kind == "f" else builder.trunc)(x, kind)
        return {"f": builder.fpext, "i": builder.sext}.get(dtype.kind, builder.zext)(x, kind)

    def _composed(self, dtype: np.dtype, params: dict[str, Any]) -> dict[str, Callable[..., Entry]]:
        builder, zero, one = self.builder, self.constant(0, dtype), self.constant(1, dtype)
        multiply = builder.fmul if dtype.kind == "f" else builder.mul

        def sign(x: Entry) -> Entry:
            negative = builder.select(self.compare("<", dtype, x, zero), self._repeated(-1, x.type.element), x)
            return builder.select(self.compare(">", dtype, x, zero), one, negative)

        def power(x: Entry, n: int) -> Entry:
            if n < 0:
                return builder.fdiv(one, power(x, -n))
            if n < 2:
                return x if n else one
            return multiply(x, power(x, n - 1)) if n % 2 else power(multiply(x, x), n // 2)

        def remainder(x: Entry, by: Entry) -> Entry:  # LLVM leaves a divisor of 0 or -1 undefined
            is_zero, size = self.compare("==", dtype, by, zero), multiply(by, sign(by))
            rest = (builder.srem if dtype.kind == "i" else builder.urem)(x, builder.select(is_zero, one, size))
            return builder.select(is_zero, x, rest)

        return {
            "rem": remainder,
            "max": partial(self.extreme, ">", dtype),
            "min": partial(self.extreme, "<", dtype),
            "clamp": partial(self.clamp, dtype),
            "sign": sign,
            "abs": lambda x: multiply(x, sign(x)),
            "square": lambda x: multiply(x, x),
            "integer_pow": lambda x: power(x, operator.index(params["y"])),
        }

    def _composed_of_floats(self, dtype: np.dtype) -> dict[str, Callable[..., Entry]]:
        builder, one = self.builder, self.constant(1, dtype)
        return {
            "polynomial": lambda x, *terms: reduce(
                lambda total, c: builder.fadd(builder.fmul(total, x), c), terms[::-1]
            ),
            "one_minus_square": lambda x: builder.fmul(builder.fadd(one, x), builder.fsub(one, x)),
            "neg": lambda x: x if x is self.constant(0, dtype) else builder.fneg(x),
            "rsqrt": lambda x: builder.fdiv(one, call(builder, "llvm.sqrt", x)),
            "is_finite": partial(self._is_finite, dtype),
        }

    def _is_finite(self, dtype: np.dtype, x: Entry) -> Entry:
        answer = self.compare("<", dtype, call(self.builder, "llvm.fabs", x), self.constant(np.inf, dtype))
        if not self._hopeful:
            return answer
        self.hopes_hold = self.builder.and_(self.hopes_hold, answer)
        return self.constant(True, bool)

    def _arithmetic(self, instruction: str, zero: Entry, one: Entry, a: Entry, b: Entry) -> Entry:
        """Derivatives are full of constant zeros. Their product with anything is 0, even with infinity."""
        if instruction == "fsub" and None not in (constant_of(a), constant_of(b)):  # as in the derivative of a power
            return self._repeated(constant_of(a) - constant_of(b), a.type.element)
        if instruction in ("fadd", "fmul") and (a is zero or a is one):
            a, b = b, a
        if b is {"fadd": zero, "fsub": zero, "fmul": one, "fdiv": one}.get(instruction):
            return a
        if instruction == "fmul" and (a is zero or b is zero):
            return zero
        return getattr(self.builder, instruction)(a, b, flags=self.flags)

    def _shift(self, instruction: Callable[..., Entry], dtype: np.dtype, x: Entry, by: Entry) -> Entry:
        """LLVM leaves a shift by the whole width undefined, so that is done in two."""
        most = self.constant(8 * dtype.itemsize - 1, dtype)
        beyond = instruction(instruction(x, most), self.constant(1, dtype))
        return self.builder.select(self.builder.icmp_unsigned(">", by, most), beyond, instruction(x, by))

    def _by_lane(self, name: str, x: Entry) -> Entry:
        """A function of the C library."""
        self.spend(self._lanes)
        result = x
        for lane in map(ir.IntType(32), range(self._lanes)):
            value = call(self.builder, name, self.builder.extract_element(x, lane))
            result = self.builder.insert_element(result, value, lane)
        return result

    def _repeated(self, value: Any, item: ir.Type) -> Entry:
        value = int(value) if isinstance(item, ir.IntType) else float(value)
        key = item, repr(value)
        if key not in self._constants:
            self._constants[key] = ir.VectorType(item, self._lanes)([item(value)] * self._lanes)
        return self._constants[key]
