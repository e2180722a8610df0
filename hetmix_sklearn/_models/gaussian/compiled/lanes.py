"""Arithmetic on several rows at once, which writes machine code instead of computing.

A `vectorised` function is plain Python. It runs once, when numba compiles its caller, and each of
its operations on `Lanes` leaves one vector instruction. So its loops over the features are gone
from the result, and so is every product with a literal 0 or 1.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numpy.polynomial.polynomial import polyval

from ...._engine.core.matrices import TINY
from .form import Form

_INDEX = ir.IntType(64)
_MANTISSA_BITS = np.finfo(float).nmant
_BIAS = np.finfo(float).maxexp - 1
# Adding this rounds to a whole number, and leaves that number in the lowest bits.
_ROUNDER = 1.5 * 2.0**_MANTISSA_BITS
# log 2 in two parts, of which the first has an exact product with any exponent.
_LOG_2_HIGH = 0.6931471803691238
_LOG_2_LOW = 1.9082149292705877e-10
# The exponential of less than this is no normal number.
_UNDERFLOW = math.log(TINY)


def _bits_of(value: float) -> int:
    return int(np.float64(value).view(np.int64))


def _is(value: Any, literal: float) -> bool:
    return not isinstance(value, Lanes) and value == literal


class Lanes:
    """A float64 for each of a few rows."""

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder = builder
        self.value = value

    def _code(self, other: Any) -> Any:
        if isinstance(other, Lanes):
            return other.value
        return self.value.type([float(other)] * self.value.type.count)

    def _integers(self, value: int) -> Any:
        n_lanes = self.value.type.count
        return ir.VectorType(_INDEX, n_lanes)([value] * n_lanes)

    def _apply(self, name: str, left: Any, right: Any) -> Any:
        if isinstance(right, np.ndarray):
            return NotImplemented
        # A product may be fused with a sum. Nothing is reordered, and NaN and inf keep their rules.
        write = getattr(self.builder, name)
        return Lanes(self.builder, write(self._code(left), self._code(right), flags=["contract"]))

    def __add__(self, other: Any) -> Any:
        return self if _is(other, 0) else self._apply("fadd", self, other)

    def __sub__(self, other: Any) -> Any:
        return self if _is(other, 0) else self._apply("fsub", self, other)

    def __rsub__(self, other: float) -> Any:
        return self._apply("fsub", other or -0.0, self)

    def __mul__(self, other: Any) -> Any:
        return 0 if _is(other, 0) else self if _is(other, 1) else self._apply("fmul", self, other)

    def __rtruediv__(self, other: Any) -> Any:
        return self._apply("fdiv", other, self)

    __radd__ = __add__
    __rmul__ = __mul__

    def choose(self, comparison: str, other: Any, if_so: Any, if_not: Any) -> "Lanes":
        """``if_so`` in the lanes where the comparison with ``other`` holds. With NaN none does."""
        holds = self.builder.fcmp_ordered(comparison, self.value, self._code(other))
        return Lanes(self.builder, self.builder.select(holds, *map(self._code, (if_so, if_not))))

    def at_least(self, floor: Any) -> "Lanes":
        return self.choose("<", floor, floor, self)

    def sqrt(self) -> "Lanes":
        module = self.builder.module
        kind = self.value.type
        name = f"llvm.sqrt.v{kind.count}f64"
        root = module.globals.get(name) or ir.Function(module, ir.FunctionType(kind, [kind]), name)
        return Lanes(self.builder, self.builder.call(root, [self.value]))

    @property
    def _bits(self) -> Any:
        return self.builder.bitcast(self.value, self._integers(0).type)

    def _from_bits(self, bits: Any) -> "Lanes":
        return Lanes(self.builder, self.builder.bitcast(bits, self.value.type))

    def _split(self) -> tuple["Lanes", Any]:
        """m from √½ to √2, and the bits of e + `_BIAS`, for a positive number m 2^e."""
        build = self.builder
        least = _bits_of(0.5**0.5)
        moved = build.add(self._bits, self._integers(_bits_of(1) - least))
        rest = build.and_(moved, self._integers(2**_MANTISSA_BITS - 1))
        mantissa = self._from_bits(build.add(rest, self._integers(least)))
        return mantissa, build.lshr(moved, self._integers(_MANTISSA_BITS))

    def exp(self) -> "Lanes":
        """The exponential of numbers up to 0: 2^k exp(r), by Taylor's series in |r| < 0.35."""
        rounded = self * math.log2(math.e) + _ROUNDER
        k = rounded - _ROUNDER
        r = self - k * _LOG_2_HIGH - k * _LOG_2_LOW
        series = _polynomial(r, [1 / math.factorial(n) for n in range(13)])
        exponent = self.builder.add(rounded._bits, self._integers(_BIAS))
        power = self._from_bits(self.builder.shl(exponent, self._integers(_MANTISSA_BITS)))
        return self.choose("<", _UNDERFLOW, 0, series * power)


def _polynomial(x: Any, coefficients: list[float]) -> Lanes:
    """Evaluate the even and the odd terms in two chains, which a processor can overlap."""
    square = x * x
    return x * polyval(square, coefficients[1::2]) + polyval(square, coefficients[::2])


def log_product(factors: list[Lanes]) -> Lanes:
    """The log of a product of positive, finite factors. Exponents add apart, so none overflows."""
    first = factors[0]
    product, exponents = first._split()
    for factor in factors[1:]:
        mantissa, exponent = factor._split()
        product = product * mantissa
        exponents = first.builder.add(exponents, exponent)
    n_biases = len(factors)
    if n_biases > 1:
        product, exponent = product._split()
        exponents = first.builder.add(exponents, exponent)
        n_biases += 1
    whole = first._from_bits(first.builder.add(exponents, first._integers(_bits_of(_ROUNDER))))
    # log m = 2 artanh s, with |s| < 0.172.
    s = (product + 1).__rtruediv__(product - 1)
    series = _polynomial(s * s, [2 / (2 * n + 1) for n in range(10)])
    return s * series + (whole - (_ROUNDER + n_biases * _BIAS)) * math.log(2)


class Memory:
    """An array (entries, lanes), or one of numbers (entries,) that all lanes share."""

    def __init__(self, blank: Lanes, context: Any, kind: Any, value: Any) -> None:
        self.blank = blank
        self.builder = blank.builder
        array = context.make_array(kind)(context, self.builder, value)
        self.first = array.data
        self.is_shared = kind.ndim == 1
        self.stride = _INDEX(1 if self.is_shared else blank.value.type.count)
        if kind.layout != "C":
            self.stride = self.builder.ashr(self.builder.extract_value(array.strides, 0), _INDEX(3))

    def _address(self, entry: int) -> Any:
        address = self.builder.gep(self.first, [self.builder.mul(self.stride, _INDEX(int(entry)))])
        if self.is_shared:
            return address
        return self.builder.bitcast(address, self.blank.value.type.as_pointer())

    def __getitem__(self, entry: int) -> Lanes:
        value = self.builder.load(self._address(entry), align=8)
        empty = self.blank.value
        if self.is_shared:
            everywhere = ir.VectorType(ir.IntType(32), empty.type.count)([0] * empty.type.count)
            value = self.builder.insert_element(empty, value, _INDEX(0))
            value = self.builder.shuffle_vector(value, empty, everywhere)
        return Lanes(self.builder, value)

    def __setitem__(self, entry: int, lanes: Any) -> None:
        self.builder.store(self.blank._code(lanes), self._address(entry), align=8)


def vectorised(function: Callable[..., None]) -> Any:
    """``function(form, *memories)`` for compiled code, to call with ``(form.code, arrays)``."""

    @intrinsic(prefer_literal=True)
    def compiled(typing_context: Any, code: Any, arrays: Any) -> Any:
        def write(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            form = Form.of(code.literal_value)
            blank = Lanes(builder, ir.VectorType(ir.DoubleType(), form.n_lanes)(ir.Undefined))
            values = (builder.extract_value(arguments[1], place) for place in range(len(arrays)))
            function(form, *map(partial(Memory, blank, context), arrays, values))
            return context.get_dummy_value()

        return types.none(code, arrays), write

    return compiled
