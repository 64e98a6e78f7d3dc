"""ONNX Runtime's weights of 2, 4 and 8 bits, in blocks that each have a scale and a zero point.

A byte holds neighbouring weights, the first in its lowest bits. Bytes are unpacked only inside
the kernels that read them.
"""

from typing import Literal, TypeAlias

import lumora as lm
from lumora import Tensor
from lumora.onnx import values
from lumora.onnx.dtypes import NARROW_DTYPES
from lumora.onnx.operators.casts import decode
from lumora.onnx.operators.int8 import DOT_LENGTH
from lumora.onnx.operators.quantized import round_small
from lumora.onnx.ort_table import ort_operator
from lumora.onnx.table import Refused, index_axis, normalise_axis, require
from lumora.onnx.values import Value

Bits: TypeAlias = Literal[2, 4, 8]
_INT8_ACCURACY = 4  # The `accuracy_level` that allows activations to be rounded to int8.
_SMALLEST_NORMAL = 2.0**-126


def _fields(packed: Tensor, bits: int) -> list[Tensor]:
    """Each bit field of the bytes, from the lowest."""
    shifted = [packed >> shift if shift else packed for shift in range(0, 8, bits)]
    return [x & (2**bits - 1) for x in shifted[:-1]] + shifted[-1:]


def _unpacked(packed: Tensor, bits: int) -> Tensor:
    """The codes that the bytes of the last axis hold, in a byte each."""
    codes, *others = _fields(packed[..., None], bits)
    for i, field in enumerate(others, 1):
        codes = lm.where(lm.arange(8 // bits) < i, codes, field)
    return codes.reshape(*packed.shape[:-1], packed.shape[-1] * 8 // bits)


def _check_block_size(size: int) -> None:
    is_valid = size >= 16 and size.bit_count() == 1
    require(is_valid, f"block_size must be a power of 2 and at least 16, not {size}")


def _int8_product(x: Tensor, b: Tensor, scales: Tensor, zeros: Tensor | int, bits: int) -> Tensor:
    """Splits each block into runs of one dot product, and quantises each run of `x` to int8."""
    (columns, blocks, block_bytes), fields = map(values.static_size, b.shape), 8 // bits
    run_bytes = min(block_bytes, DOT_LENGTH // fields)
    runs = (blocks, block_bytes // run_bytes)
    x = x.reshape(*x.shape[:-1], 1, *runs, run_bytes * fields)
    step = lm.max(lm.abs(x), axis=-1) / 127
    # A subnormal step is too coarse to keep the quotients in range, so such a run gives zeros.
    rounded = round_small(x / lm.where(step < _SMALLEST_NORMAL, 1.0, step)[..., None])
    rounded = rounded.astype(lm.int8)
    # Each bit field is multiplied by every `fields`th activation, so those are made contiguous.
    by_field = rounded.reshape(*step.shape, run_bytes, fields).mT.astype(lm.int32)
    codes = enumerate(_fields(b.reshape(columns, *runs, run_bytes), bits))
    first, *others = (field.astype(lm.int32) * by_field[..., i, :] for i, field in codes)
    dots = lm.sum(sum(others, first), axis=-1, dtype=lm.int32)
    # The codes stay unsigned, and their zero point multiplies the sum of the activations.
    totals = lm.sum(rounded, axis=-1, dtype=lm.int32)
    if isinstance(zeros, int):
        centred = (dots + -zeros * totals).astype(lm.float32)
    else:
        centred = dots.astype(lm.float32) - zeros * totals.astype(lm.float32)
    return lm.sum(centred * (step * scales), axis=(-2, -1))


@ort_operator("MatMulNBits", "T uint8 T Z any T -> T")
def matmul_nbits(
    a: Tensor,
    b: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    g_idx: Refused = None,
    bias: Tensor | None = None,
    *,
    K: int,  # noqa: N803
    N: int,  # noqa: N803
    block_size: int,
    bits: Bits = 4,
    accuracy_level: Literal[0, 1, 2, 3, 4] = 0,
    weight_prepacked: Literal[0] = 0,
) -> Tensor:
    """`a @ ((b - zero_points) * scales).T`. The last block may reach beyond `K`."""
    _check_block_size(block_size)
    blocks = -(-K // block_size)
    require(a.shape[-1:] == (K,), f"K={K} does not fit an input of shape {a.shape}")
    fits = b.size * 8 == N * blocks * block_size * bits and scales.size == N * blocks
    require(fits, f"N={N} rows of {blocks} blocks do not fit {b.shape} with scales {scales.shape}")
    b, scales = b.reshape(N, blocks, block_size * bits // 8), scales.reshape(N, blocks, 1)
    zeros: Tensor | int = 2 ** (bits - 1)
    if zero_points is not None:
        given = zero_points.reshape(N, -1)
        if given.dtype == lm.uint8:  # Each row is packed as the weights are, into whole bytes.
            given = values.precompute(_unpacked(given, bits)[:, :blocks])
        require(given.shape == (N, blocks), f"zero points of {zero_points.shape} do not fit")
        zeros = given[..., None].astype(lm.float32)
    a = lm.pad(a, [(0, 0)] * (a.ndim - 1) + [(0, -K % block_size)])
    if accuracy_level == _INT8_ACCURACY:
        y = _int8_product(a, b, scales, zeros, bits)
    else:
        weights = (_unpacked(b, bits).astype(lm.float32) - zeros) * scales
        y = a @ weights.reshape(N, blocks * block_size).mT
    return y if bias is None else y + bias


@ort_operator("GatherBlockQuantized", "Q I T Q -> T")
def gather_blocks(
    data: Value,
    indices: Tensor,
    scales: Tensor,
    zero_points: Value = None,
    *,
    bits: Bits = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    """Dequantises only what it gathers. An index that is out of range gives zeros."""
    _check_block_size(block_size)
    rank, is_packed = len(data.shape), data.dtype == lm.uint8
    gathered, blocked = normalise_axis(gather_axis, rank), normalise_axis(quantize_axis, rank)
    require(is_packed or data.dtype in NARROW_DTYPES, f"its data cannot be {data.dtype}")
    if is_packed:
        fits = gathered == 0 and (bits == 8 or 0 < blocked == rank - 1)
        require(fits, "needs uint8 data to be gathered by rows, and packed along its blocks")
    codes = _unpacked(decode(data), bits) if is_packed else decode(data)
    shape = [-(-n // block_size) if axis == blocked else n for axis, n in enumerate(codes.shape)]
    require(list(scales.shape) == shape, f"needs scales of {shape}, not {scales.shape}")

    def per_element(x: Tensor) -> Tensor:
        return index_axis(
            lm.repeat(x, block_size, axis=blocked), blocked, slice(codes.shape[blocked])
        )

    zeros: Tensor | int = 2 ** (bits - 1) if is_packed else 0
    if zero_points is not None:
        given = decode(zero_points)
        zeros = per_element(_unpacked(given, bits) if is_packed else given).astype(lm.float32)
    table, size = (codes.astype(lm.float32) - zeros) * per_element(scales), codes.shape[gathered]
    is_inside = (indices >= -size) & (indices < size)
    rows = lm.take(table, lm.where(is_inside, indices, 0), axis=gathered)
    return lm.where(is_inside.reshape(*indices.shape, *[1] * (rank - gathered - 1)), rows, 0)
