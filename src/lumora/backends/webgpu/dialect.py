"""Lumora's data types and scalar operations in WGSL, using the helpers in the `.wgsl` files.

Narrow integers are held in 32 bits, and half floats as their bit patterns. So is a float64 if the
adapter has none: it can then still be copied and narrowed, as a Python float argument needs.
"""

import math
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from string import Template
from typing import Any, NamedTuple

import numpy as np

from lumora.errors import DTypeError
from lumora.graph import dtypes
from lumora.graph.dtypes import DType

_FOLDER = Path(__file__).parent
_OPERATORS = {"add": "+", "mul": "*"}
_FUNCTIONS = {"div": "divide", "mod": "modulo", "max": "larger", "less": "less"}


class WgslDialect(NamedTuple):
    """An adapter's features and limits, and the WGSL that follows from them."""

    adapter: str  # Its name, for errors.
    subgroup_size: int
    has_doubles: bool
    binding_bytes: int  # The most in one storage binding.
    bindings: int  # The most in one kernel.
    truncates_loops: bool  # Some releases of lavapipe end them after 65,535 iterations.

    def value_type(self, dtype: DType) -> str:
        if dtype == dtypes.bool_:
            return "bool"
        is_bits = dtype in dtypes.HALVES or (dtype == dtypes.float64 and not self.has_doubles)
        return f"{'u' if is_bits else dtype.kind}{max(8 * dtype.itemsize, 32)}"

    def from_bits(self, bits: str, dtype: DType) -> str:
        """Any bits above a narrow type's own are ignored."""
        if dtype == dtypes.bool_:
            return f"(({bits} & 255u) != 0u)"
        return _wrap(f"bitcast<{self.value_type(dtype)}>({bits})", dtype)

    def to_bits(self, x: str, dtype: DType) -> str:
        if dtype == dtypes.bool_:
            return f"u32({x})"
        bits = f"bitcast<u{max(8 * dtype.itemsize, 32)}>({x})"
        return f"({bits} & {256**dtype.itemsize - 1}u)" if dtype.itemsize < 4 else bits

    def constant(self, value: Any, dtype: DType) -> str:
        """A float is XORed with a run-time zero, or the driver would fold `x * 0` to 0."""
        if dtype == dtypes.bool_:
            return str(bool(value)).lower()
        if dtype in dtypes.FLOATS and value == np.finfo(dtype).smallest_subnormal:
            value = np.finfo(dtype).tiny  # It keeps a divisor from 0, and a GPU would flush it.
        if dtype.kind == "i" and dtype.itemsize < 4:
            return f"{int(value)}i"
        bits = int(np.array(value, dtype).view(f"u{dtype.itemsize}"))
        text = f"wide({bits % 2**32}u, {bits >> 32}u)" if dtype.itemsize == 8 else f"{bits}u"
        if dtype.kind == "f":
            text += " ^ u64(zero)" if dtype.itemsize == 8 else " ^ zero"
        return f"bitcast<{self.value_type(dtype)}>({text})"

    def operation(self, op: str, args: Sequence[str], dtype: DType) -> str:
        """`dtype` is that of the operands."""
        kind = self._arithmetic_type(dtype)
        if op == "bitand":
            return f"({args[0]} & {args[1]})"
        if op == "fma" and dtype.kind == "f":
            return f"fma({args[1]}, {args[2]}, {args[0]})"
        if op == "fma":
            return _wrap(f"({args[0]} + {args[1]} * {args[2]})", dtype)
        if op in _OPERATORS:
            text = f"{args[0]} {_OPERATORS[op]} {args[1]}"
            return self.opaque(text, dtype) if dtype.kind == "f" else _wrap(f"({text})", dtype)
        text = f"{_FUNCTIONS.get(op, op)}_{kind}({', '.join(args)})"
        return text if op == "less" else _wrap(text, dtype)

    def opaque(self, x: str, dtype: DType) -> str:
        """The float `x`, behind an optimisation barrier that stops the driver's fast maths."""
        return f"kept_{self._arithmetic_type(dtype)}({x})"

    def cast(self, x: str, old: DType, new: DType) -> str:
        if old in dtypes.HALVES:
            return f"from_{old.name}({x})"
        if new in dtypes.HALVES:
            return f"to_{new.name}({x})"
        if old == dtypes.float64 and new == dtypes.float32 and not self.has_doubles:
            return f"from_double({x})"
        source, target = self._arithmetic_type(old), self._arithmetic_type(new)
        if old == dtypes.bool_:
            return f"{target}(u32({x}))"
        if new == dtypes.bool_:
            bits = self.to_bits(x, old)  # A float's sign is shifted out, since -0.0 is false.
            return f"(({bits} << 1u) != 0)" if old.kind == "f" else f"(({bits}) != 0)"
        if new.kind == "f":
            return f"kept_{target}({target}({x}))"
        if old.kind == "f":
            through = "i32" if new.itemsize < 4 else target
            return _wrap(f"bitcast<{target}>({through}({x}))", new)
        resized = convert(x, source[0] + target[1:], is_signed=source == "i32")
        return _wrap(f"bitcast<{target}>({resized})", new)

    def _arithmetic_type(self, dtype: DType) -> str:
        if dtype == dtypes.float64 and not self.has_doubles:
            remedy = "cast to float32, and pass np.float32 for a float that is computed with"
            raise DTypeError(f"{self.adapter} cannot compute in float64: {remedy}")
        return self.value_type(dtype)


def convert(x: str, kind: str, is_signed: bool) -> str:
    """An integer as `kind`. Mesa 22 compares a negative number wrongly if it sees it widened."""
    return f"(i64({x}) ^ i64(zero))" if kind == "i64" and is_signed else f"{kind}({x})"


def _wrap(x: str, dtype: DType) -> str:
    """Wraps a 32-bit integer into the range of a narrower type."""
    if (unused_bits := 32 - 8 * dtype.itemsize) <= 0:
        return x
    return f"(({x} << {unused_bits}u) >> {unused_bits}u)"


@cache
def prelude(has_doubles: bool) -> str:
    """The helper functions that are appended to every kernel."""

    def instantiate(name: str, **values: Any) -> str:
        return Template((_FOLDER / f"{name}.wgsl").read_text("utf-8")).substitute(values)

    parts = [instantiate("bits", INVERSE_TWO_PI=_inverse_two_pi_bits())]
    parts += [instantiate("integers", T=f"{kind}{bits}") for kind in "iu" for bits in (32, 64)]
    floats = [dtypes.float32, dtypes.float64] if has_doubles else [dtypes.float32]
    parts += [instantiate("floats", **_float_substitutions(dtype)) for dtype in floats]
    return "\n".join(parts)


def _float_substitutions(dtype: DType) -> dict[str, Any]:
    """The format of a float, and Taylor series with enough terms for its precision."""
    bits, mantissa, is_double = 8 * dtype.itemsize, np.finfo(dtype).nmant, dtype.itemsize == 8

    def horner(x: str, coefficients: Sequence[float]) -> str:
        text = repr(coefficients[-1])
        for coefficient in coefficients[-2::-1]:
            text = f"kept_f{bits}({text} * {x} + {coefficient!r})"
        return text

    terms = range(8 if is_double else 4)
    powers = [math.log(2) ** k / math.factorial(k) for k in range(14 if is_double else 8)]
    return {
        "T": f"f{bits}",
        "U": f"u{bits}",
        "SIGN": f"{bits - 1}u",
        "MANTISSA": mantissa,
        "BIAS": 2 ** (bits - mantissa - 2) - 1,
        "EXP2": horner("f", powers),
        "LOG": horner("z", [2 / (2 * k + 3) for k in range(11 if is_double else 5)]),
        "SIN": horner("z", [(-1) ** (k + 1) / math.factorial(2 * k + 3) for k in terms]),
        "COS": horner("z", [(-1) ** k / math.factorial(2 * k + 4) for k in terms]),
    }


def _inverse_two_pi_bits(words: int = 22) -> str:
    """64 zeros and then the bits of 1 / (2 pi), by Machin's formula, for `sin` to reduce angles.

    That many 64-bit `words` cover the largest float64.
    """
    one = 1 << 64 * (words + 1)

    def arc_cotangent(x: int) -> int:
        return sum((-1) ** k * (one // x ** (2 * k + 1) // (2 * k + 1)) for k in range(16 * words))

    bits = (one << 64 * (words - 1)) // (32 * arc_cotangent(5) - 8 * arc_cotangent(239))
    return ", ".join(f"{bits >> 32 * i & 2**32 - 1}u" for i in reversed(range(2 * words)))
