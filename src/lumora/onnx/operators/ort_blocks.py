"""ONNX Runtime's weights of 2, 4 and 8 bits, in blocks that each have a scale and a zero point.

A byte holds neighbouring weights, the first in its lowest bits. Bytes are unpacked only in
registers: the activations are reordered to meet each bit field of a run of bytes.
"""

import math
from typing import Literal, TypeAlias

import lumora as lm
from lumora import Tensor
from lumora.onnx import values
from lumora.onnx.dtypes import NARROW_DTYPES
from lumora.onnx.operators.casts import decode
from lumora.onnx.operators.quantized import round_small
from lumora.onnx.ort_table import ort_operator
from lumora.onnx.table import Refused, along_axis, index_axis, normalise_axis, require
from lumora.onnx.values import Value

Bits: TypeAlias = Literal[2, 4, 8]
_INT8_ACCURACY = 4  # The `accuracy_level` that allows activations to be rounded to int8.
_DOT_WEIGHTS = 32  # The compiler computes a sum this long inline, with dot instructions.
_SMALLEST_NORMAL = 2.0**-126


def _fields(packed: Tensor, bits: int) -> list[Tensor]:
    """Each bit field of the bytes, from the lowest."""
    shifted = [packed >> shift if shift else packed for shift in range(0, 8, bits)]
    return [x & (2**bits - 1) for x in shifted[:-1]] + shifted[-1:]


def _unpacked(packed: Tensor, bits: int, axis: int) -> Tensor:
    """The bit fields along a new `axis`."""
    fields = [lm.expand_dims(x, axis) for x in _fields(packed, bits)]
    positions = along_axis(lm.arange(len(fields)), axis, packed.ndim + 1)
    result = fields[0]
    for i, field in enumerate(fields[1:], 1):
        result = lm.where(positions < i, result, field)
    return result


def _unpacked_rows(packed: Tensor, bits: int) -> Tensor:
    return _unpacked(packed, bits, -1).reshape(*packed.shape[:-1], packed.shape[-1] * 8 // bits)


def _by_field(x: Tensor, bits: int) -> Tensor:
    """Runs of activations as `[..., fields, bytes]`, in the order of the weights that they meet."""
    return x.reshape(*x.shape[:-1], x.shape[-1] * bits // 8, 8 // bits).mT


def _check_block_size(size: int) -> None:
    require(size >= 16 and size.bit_count() == 1, f"block_size {size} is not a power of 2 from 16")


def _int8_product(
    x: Tensor, codes: Tensor, scales: Tensor, zeros: Tensor | int, bits: int
) -> Tensor:
    """Rounds each run of activations to int8. See `matmul_nbits` for the shapes."""
    step = lm.max(lm.abs(x), axis=-1) / 127
    # A subnormal step is too coarse to keep the quotients in range, so such a run gives zeros.
    divisor = lm.where(step < _SMALLEST_NORMAL, 1.0, step)
    rounded = round_small(x / divisor[..., None]).astype(lm.int8)
    totals = lm.sum(rounded, axis=-1, dtype=lm.int32)
    rounded = _by_field(rounded, bits).astype(lm.int32)
    fields = enumerate(_fields(codes, bits))
    first, *others = (field.astype(lm.int32) * rounded[:, None, :, :, i] for i, field in fields)
    dots = lm.sum(sum(others, first), axis=-1, dtype=lm.int32)
    # The codes stay unsigned, and their zero point multiplies the sum of the activations.
    if isinstance(zeros, int):
        centred = (dots + (-zeros * totals)[:, None]).astype(lm.float32)
    else:
        centred = dots.astype(lm.float32) - zeros[..., None] * totals.astype(lm.float32)[:, None]
    return lm.sum(centred * (step[:, None] * scales[..., None]), axis=(-2, -1))


def _float_product(
    x: Tensor, codes: Tensor, scales: Tensor, zeros: Tensor | int, bits: int
) -> Tensor:
    offsets = zeros if isinstance(zeros, int) else zeros[..., None, None, None]
    weights = (_unpacked(codes, bits, -2).astype(lm.float32) - offsets) * scales[
        ..., None, None, None
    ]
    return lm.sum(_by_field(x, bits)[:, None] * weights, axis=(2, 3, 4, 5))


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
    """`a @ ((b - zero_points) * scales).T`, with each block cut into runs that suit one dot.

    The codes become `[N, blocks, runs, bytes]`, and `a` `[rows, blocks, runs, run]`.
    """
    _check_block_size(block_size)
    blocks, fields, run = -(-K // block_size), 8 // bits, min(block_size, _DOT_WEIGHTS)
    require(a.shape[-1:] == (K,), f"K={K} does not fit an input of shape {a.shape}")
    fits = b.size * fields == N * blocks * block_size and scales.size == N * blocks
    require(fits, f"N={N} rows of {blocks} blocks do not fit {b.shape} with scales {scales.shape}")
    codes = b.reshape(N, blocks, block_size // run, run // fields)
    zeros: Tensor | int = 2 ** (bits - 1)
    if zero_points is not None:
        given = zero_points.reshape(N, -1)
        if given.dtype == lm.uint8:  # Each row is packed as the weights are, into whole bytes.
            given = values.precompute(_unpacked_rows(given, bits)[:, :blocks])
        require(given.shape == (N, blocks), f"zero points of {zero_points.shape} do not fit")
        zeros = given.astype(lm.float32)
    rows = math.prod(a.shape[:-1])
    x = lm.pad(a.reshape(rows, K), [(0, 0), (0, -K % block_size)])
    x = x.reshape(rows, blocks, block_size // run, run)
    product = _int8_product if accuracy_level == _INT8_ACCURACY else _float_product
    y = product(x, codes, scales.reshape(N, blocks), zeros, bits).reshape(*a.shape[:-1], N)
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
    codes = _unpacked_rows(decode(data), bits) if is_packed else decode(data)
    shape = [-(-n // block_size) if axis == blocked else n for axis, n in enumerate(codes.shape)]
    require(list(scales.shape) == shape, f"needs scales of {shape}, not {scales.shape}")

    def per_element(x: Tensor) -> Tensor:
        return index_axis(
            lm.repeat(x, block_size, axis=blocked), blocked, slice(codes.shape[blocked])
        )

    zeros: Tensor | int = 2 ** (bits - 1) if is_packed else 0
    if zero_points is not None:
        given = decode(zero_points)
        zeros = per_element(_unpacked_rows(given, bits) if is_packed else given).astype(lm.float32)
    table, size = (codes.astype(lm.float32) - zeros) * per_element(scales), codes.shape[gathered]
    is_inside = (indices >= -size) & (indices < size)
    rows = lm.take(table, lm.where(is_inside, indices, 0), axis=gathered)
    return lm.where(is_inside.reshape(*indices.shape, *[1] * (rank - gathered - 1)), rows, 0)
