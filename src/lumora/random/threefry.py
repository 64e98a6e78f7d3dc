"""Keys, and the random bits that they generate.

A key is two uint32 words. Element `i` of a draw is the block cipher Threefry-2x32-20 (Salmon et
al., "Parallel random numbers: as easy as 1, 2, 3") of the counter `i`, so elements are independent
of each other and fuse into whatever reads them. Threefry needs one xor a round, where Philox needs
four, and an xor is four primitives.
"""

from typing import Any

from lumora import ops
from lumora.errors import DTypeError
from lumora.graph import dtypes
from lumora.graph.dtypes import DType, uint32, uint64
from lumora.graph.index import Shape, count
from lumora.graph.primitives import check
from lumora.graph.tensor import Tensor
from lumora.ops.axes import as_shape
from lumora.ops.promotion import KINDS, Operand, as_dtype, as_type, cast, tensor

# Threefry's constants, from the paper.
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_KEY_PARITY = 0x1BD11BDA


def key(seed: Operand) -> Tensor:
    """The key for an integer of up to 64 bits, which may be traced."""
    return _as_key(*split_words(_as_uint64("random.key", seed)))


def split(key: Operand, num: Any = 2) -> Tensor:
    """New keys, `num` of them or an array of that shape."""
    return _as_key(*random_words("random.split", key, as_shape("random.split", num)))


def fold_in(key: Operand, data: Operand) -> Tensor:
    """The key that `split` gives at the position `data`, which may be traced."""
    return _as_key(*_threefry("random.fold_in", key, _as_uint64("random.fold_in", data)))


def bits(key: Operand, shape: Any = (), dtype: Any = uint32) -> Tensor:
    """Unsigned integers from the whole range of their type."""
    name = "random.bits"
    shape, dtype = as_shape(name, shape), checked_dtype(name, dtype, "u", "an unsigned")
    return random_bits(name, key, shape, dtype)


def random_words(name: str, key: Operand, shape: Shape) -> tuple[Tensor, Tensor]:
    """Two random uint32 words for each element of `shape`."""
    return _threefry(name, key, cast(ops.arange(count(shape)).reshape(shape), uint64))


def random_bits(name: str, key: Operand, shape: Shape, dtype: DType) -> Tensor:
    """Random unsigned integers. `name` is the function that an error message names."""
    a, b = random_words(name, key, shape)
    return (cast(a, dtype) << 32) + cast(b, dtype) if dtype == uint64 else cast(a ^ b, dtype)


def _threefry(name: str, key: Operand, counters: Tensor) -> tuple[Tensor, Tensor]:
    """The two output words of the cipher for each uint64 counter."""
    key = tensor(name, key)
    advice = "make one with lm.random.key, and map over several with lm.vmap"
    fits = (key.dtype, key.shape) == (uint32, (2,))
    check(fits, f"{name}: {key.dtype}{list(key.shape)} is not a key: {advice}", DTypeError)
    schedule = [key[0], key[1], key[0] ^ key[1] ^ _KEY_PARITY]
    a, b = split_words(counters)
    a, b = a + schedule[0], b + schedule[1]
    for group in range(1, 6):
        for places in _ROTATIONS[(group - 1) % 2]:
            a = a + b
            b = ((b << places) + (b >> (32 - places))) ^ a
        a, b = a + schedule[group % 3], b + (schedule[(group + 1) % 3] + group)
    return a, b


def split_words(x: Tensor) -> tuple[Tensor, Tensor]:
    """The high and the low word of a uint64."""
    return cast(x >> 32, uint32), cast(x, uint32)


def _as_key(a: Tensor, b: Tensor) -> Tensor:
    """Two words as the last axis of a key."""
    return ops.where(ops.arange(2) < 1, a[..., None], b[..., None])


def _as_uint64(name: str, value: Operand) -> Tensor:
    if isinstance(value, int):
        check(-(2**63) <= value < 2**64, f"{name}: {value} does not fit in 64 bits", DTypeError)
        return as_type(name, value % 2**64, uint64)
    value = tensor(name, value)
    fits = value.dtype in dtypes.INTEGERS and value.ndim == 0
    check(fits, f"{name}: needs one integer, not {value.dtype}{list(value.shape)}", DTypeError)
    return cast(value, uint64)


def checked_dtype(name: str, dtype: Any, kinds: str, described: str) -> DType:
    """`dtype`, after checking that it is of one of the NumPy `kinds`."""
    found = as_dtype(name, dtype)
    check(KINDS[found] in kinds, f"{name}: needs {described} type, not {found}", DTypeError)
    return found
