"""Splits GGUF's quantised types into planes: one array each of codes, scales and minima.

The file interleaves these in ggml's block structs, whose field names are used here: `d` is a scale,
`m` and `dmin` are minima, `qs` holds the codes, and `qh` their high bits. No precision is lost.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from lumora.models.gguf.blocks import BlockQuantized, pack
from lumora.models.layers.quantized import Planes, Quantized

Bytes: TypeAlias = NDArray[np.uint8]

_IQ4_LEVELS = np.array(
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.int8
)


class QuantizedType(NamedTuple):
    fields: dict[str, int]  # The bytes of each field of its struct, in order.
    bits: int  # Of a code.
    zero: int  # The code that stands for 0.
    split: Callable[..., Planes]  # Takes each field as `[groups, bytes]`.

    @property
    def nbytes(self) -> int:
        return sum(self.fields.values())

    def planes(self, groups: Bytes) -> Planes:
        """The planes of `[groups, nbytes]` structs. The codes come first."""
        fields = np.split(groups, np.cumsum(list(self.fields.values())), axis=1)
        planes = self.split(**dict(zip(self.fields, fields, strict=False)))
        if self.bits < 8:
            planes["codes"] = pack(planes["codes"], self.bits)
        return planes

    def matrix(self, planes: Planes) -> BlockQuantized | Quantized:
        """From planes that are `[outputs, groups, ...]`."""
        if self.bits == 8:
            return Quantized(**planes)
        return BlockQuantized(self.bits, self.zero, **planes)


def _half(field: Bytes) -> NDArray[np.float16]:
    return field.view(np.float16)[:, 0]


def _unpack(field: Bytes, bits: int, run: int, block: int = 32) -> Bytes:
    """Values of `bits` each, as `[groups, -1, block]`.

    Each `run` of bytes gives the values in its lowest bits first, then those in the next bits.
    """
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    runs = field.reshape(len(field), field.shape[1] // run, 1, run)
    return ((runs >> shifts) & (2**bits - 1)).reshape(len(field), -1, block)


def _q8_0(d: Bytes, qs: Bytes) -> Planes:
    return {"codes": qs.view(np.int8), "scales": _half(d)}


def _iq4_nl(d: Bytes, qs: Bytes) -> Planes:
    # No dot instruction looks its operand up in a table, so the levels are stored as bytes.
    return {"codes": _IQ4_LEVELS[_unpack(qs, 4, 16)[:, 0]], "scales": _half(d)}


def _q4_q5(d: Bytes, qs: Bytes, m: Bytes | None = None, qh: Bytes | None = None) -> Planes:
    planes: Planes = {"codes": _unpack(qs, 4, 16), "scales": _half(d)}
    if qh is not None:
        planes["codes"] |= _unpack(qh, 1, 1) << 4
    return planes if m is None else planes | {"minima": _half(m)}


def _q2_k(scales: Bytes, qs: Bytes, d: Bytes, dmin: Bytes) -> Planes:
    return {
        "codes": _unpack(qs, 2, 32, 16),
        "scales": _half(d),
        "minima": -_half(dmin),
        "block_scales": (scales & 15).view(np.int8),
        "block_minima": (scales >> 4).view(np.int8),
    }


def _q3_k(qh: Bytes, qs: Bytes, scales: Bytes, d: Bytes) -> Planes:
    """Sixteen scales have 6 bits each, with 32 added."""
    biased = _unpack(scales[:, :8], 4, 8, 16) | _unpack(scales[:, 8:], 2, 4, 16) << 4
    codes = _unpack(qs, 2, 32) | _unpack(qh, 1, 32) << 2
    return {"codes": codes, "scales": _half(d), "block_scales": biased[:, 0].view(np.int8) - 32}


def _q4_q5_k(d: Bytes, dmin: Bytes, scales: Bytes, qs: Bytes, qh: Bytes | None = None) -> Planes:
    """Eight scales and eight minima have 6 bits each. The first four hold the others' top bits."""
    codes = _unpack(qs, 4, 32)
    scales, minima, last_four = np.split(scales, 3, axis=1)
    return {
        "codes": codes if qh is None else codes | _unpack(qh, 1, 32) << 4,
        "scales": _half(d),
        "minima": -_half(dmin),
        "block_scales": np.hstack([scales & 63, last_four & 15 | scales >> 6 << 4]).view(np.int8),
        "block_minima": np.hstack([minima & 63, last_four >> 4 | minima >> 6 << 4]).view(np.int8),
    }


def _q6_k(qs: Bytes, qh: Bytes, scales: Bytes, d: Bytes) -> Planes:
    codes = _unpack(qs, 4, 64, 16) | _unpack(qh, 2, 32, 16) << 4
    return {"codes": codes, "scales": _half(d), "block_scales": scales.view(np.int8)}


FORMATS = {
    "Q8_0": QuantizedType({"d": 2, "qs": 32}, 8, 0, _q8_0),
    "Q4_0": QuantizedType({"d": 2, "qs": 16}, 4, 8, _q4_q5),
    "Q4_1": QuantizedType({"d": 2, "m": 2, "qs": 16}, 4, 0, _q4_q5),
    "Q5_0": QuantizedType({"d": 2, "qh": 4, "qs": 16}, 5, 16, _q4_q5),
    "Q5_1": QuantizedType({"d": 2, "m": 2, "qh": 4, "qs": 16}, 5, 0, _q4_q5),
    "IQ4_NL": QuantizedType({"d": 2, "qs": 16}, 8, 0, _iq4_nl),
    "Q2_K": QuantizedType({"scales": 16, "qs": 64, "d": 2, "dmin": 2}, 2, 0, _q2_k),
    "Q3_K": QuantizedType({"qh": 32, "qs": 64, "scales": 12, "d": 2}, 3, 4, _q3_k),
    "Q4_K": QuantizedType({"d": 2, "dmin": 2, "scales": 12, "qs": 128}, 4, 0, _q4_q5_k),
    "Q5_K": QuantizedType({"d": 2, "dmin": 2, "scales": 12, "qh": 32, "qs": 128}, 5, 0, _q4_q5_k),
    "Q6_K": QuantizedType({"qs": 128, "qh": 64, "scales": 16, "d": 2}, 6, 32, _q6_k),
}
