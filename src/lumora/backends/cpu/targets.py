"""The supported instruction sets: their vector registers, and their dot products in `dots.h`."""

from collections.abc import Callable
from typing import Any

from lumora.compiler.target import Dot
from lumora.graph.dtypes import bfloat16, float32, int8, int16, int32, uint8

U8 = Dot("dot_u8", uint8, int8, int32)
U8_PAIRS = Dot("dot_u8_pairs", uint8, int8, int32, limit=2**15 - 1)
I8 = Dot("dot_i8", int8, int8, int32)
I8_U8 = Dot("dot_i8_u8", int8, uint8, int32)
I16 = Dot("dot_i16", int16, int16, int32)
BF16 = Dot("dot_bf16", bfloat16, bfloat16, float32)


def streaming(has: Callable[[str], bool]) -> dict[str, Any]:
    """The fields of `Target` that say how a core best reads main memory.

    Intel's cores need several streams, each prefetched into L2. A Zen 5 decodes 10 to 20% faster
    from one stream that bypasses L2.
    """
    is_zen = any(has(f"__znver{generation}__") for generation in range(1, 10))
    return {"streams": 1, "has_fast_non_temporal": True} if is_zen else {}


def instruction_set(has: Callable[[str], bool]) -> tuple[str, int, int, tuple[Dot, ...]]:
    """The name, vector bytes, register count and dots (best first) for the compiler's macros."""
    vnni = has("__AVXVNNI__") or (has("__AVX512VNNI__") and has("__AVX512VL__"))
    integer_dots = (U8, I8, I8_U8, I16) if vnni else (U8_PAIRS, I16, I8, U8, I8_U8)
    x86 = (*integer_dots, BF16) if has("__AVX512BF16__") else integer_dots
    if has("__AVX512BW__"):
        return "AVX-512", 64, 32, x86
    if has("__AVX2__"):
        return "AVX2", 32, 16, x86
    if has("__aarch64__"):
        return "NEON", 16, 32, (I8, U8, I8_U8, I16)
    return "128-bit vectors", 16, 16, ()
