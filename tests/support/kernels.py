"""Small programs that between them reach every part of lowering, with NumPy's results."""

import ml_dtypes
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import lumora as lm


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, dtype=np.float32)


def whole_range(dtype, *shape):
    """Random integers. The first rows hold nothing but the extremes."""
    limits = np.iinfo(dtype)
    values = np.random.default_rng(shape).integers(limits.min, limits.max + 1, shape).astype(dtype)
    values[0], values[1] = limits.min, limits.max
    return values


def softmax(x):
    e = np.exp(x - x.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


def gated_product():
    x, gate, up = normal(29, 75), normal(53, 75).astype(ml_dtypes.bfloat16), normal(75, 53)
    up = up.astype(np.float16)
    a, b = x.astype(float) @ gate.astype(float).T, x.astype(float) @ up.astype(float)
    return lambda x: lm.silu(x @ lm.asarray(gate).mT) * (x @ up), [x], a / (1 + np.exp(-a)) * b


def masked_attention():
    q, k, v = normal(2, 3, 37, 24), normal(2, 1, 300, 24), normal(2, 1, 300, 17)

    def attend(q, k, v, xp=lm, softmax=lm.softmax):
        visible = xp.arange(300) <= 4 * xp.arange(37)[:, None]
        return softmax(xp.where(visible, q @ k.mT, -np.inf)) @ v

    return attend, [q, k, v], attend(q.astype(float), k, v, np, softmax)


def convolution():
    image, filters = normal(3, 21, 19), normal(18, 3, 3, 3)
    windows = sliding_window_view(np.pad(image, [(0, 0), (1, 1), (1, 1)]), (3, 3), (1, 2))

    def convolve(x):
        x = lm.sliding_window(lm.sliding_window(lm.pad(x, [(0, 0), (1, 1), (1, 1)]), 3, 1), 3, 2)
        return lm.sum(x * lm.asarray(filters)[:, :, None, None], axis=(1, 4, 5))

    return convolve, [image], np.einsum("chwij,ocij->ohw", windows.astype(float), filters)


def maths():
    x = normal(5, 43) * 4

    def mixture(x, xp=lm):
        return xp.sin(x) + xp.log2(xp.abs(x)) + xp.sqrt(xp.exp2(x)) - xp.max(x, axis=1)[:, None]

    return mixture, [x], mixture(x.astype(float), np)


def _blocks(activation, weight, nibbles):
    x, w = whole_range(activation, 7, 3, 32), whole_range(weight, 43, 3, 16 if nibbles else 32)

    def product(x, w=w, xp=lm):
        x, w = x.astype(np.int32)[:, None], xp.asarray(w)
        if nibbles:
            low, high = (w & 15).astype(np.int32), (w >> 4).astype(np.int32)
            terms = low * x[..., :16] + high * x[..., 16:]
        else:
            terms = x * w.astype(np.int32)
        return xp.sum(xp.sum(terms, axis=-1, dtype=np.int32) * 3, axis=-1, dtype=np.int32)

    return product, [x], product(x, xp=np)


def nibbles_by_bytes():
    return _blocks(np.int8, np.uint8, nibbles=True)


def bytes_by_bytes():
    return _blocks(np.int8, np.int8, nibbles=False)


def unsigned_bytes_by_bytes():
    return _blocks(np.int8, np.uint8, nibbles=False)


def bytes_by_unsigned_bytes():
    return _blocks(np.uint8, np.int8, nibbles=False)


def bytes_by_halves():
    return _blocks(np.int16, np.int8, nibbles=False)


def long_byte_product():
    x, w = whole_range(np.int8, 5, 96), whole_range(np.int8, 40, 96)

    def product(x, xp=lm):
        return x.astype(np.int32) @ xp.asarray(w).astype(np.int32).mT

    return product, [x], product(x, np)


def bfloat16_product():
    x, w = (normal(n, 64).astype(ml_dtypes.bfloat16) for n in (5, 40))
    expected = x.astype(float) @ w.astype(float).T
    return lambda x: x.astype(lm.float32) @ lm.asarray(w).astype(lm.float32).mT, [x], expected


FLOATS = [gated_product, masked_attention, convolution, maths]
DOTS = [nibbles_by_bytes, bytes_by_bytes, bytes_by_halves, long_byte_product]
DOTS += [unsigned_bytes_by_bytes, bytes_by_unsigned_bytes]
ALL = [*FLOATS, *DOTS, bfloat16_product]


def assert_right(found, expected):
    if expected.dtype.kind == "i":
        np.testing.assert_array_equal(found, expected)
    else:
        assert np.linalg.norm(np.asarray(found) - expected) <= 2e-6 * np.linalg.norm(expected)


def check(case, **options):
    """Compiles and runs a case, compares it with NumPy's result, and gives its kernels' source."""
    function, arguments, expected = case()
    compiled = lm.compile(lambda *arguments: function(*arguments), search=0, **options)
    assert_right(compiled(*arguments), expected)
    return "\n".join(kernel.source for kernel in compiled.report(*arguments).kernels)


def together(cases, **options):
    """One compiled function for several `(function, arguments, ...)`, and its one argument."""

    def run_all(operands):
        return [case[0](*arguments) for case, arguments in zip(cases, operands, strict=True)]

    return lm.compile(run_all, search=0, **options), [case[1] for case in cases]


def check_together(cases, **options):
    """One program is quicker to build and to launch than one for each case."""
    made = [case() for case in cases]
    compiled, operands = together(made, **options)
    for found, (_, _, expected) in zip(compiled(operands), made, strict=True):
        assert_right(found, expected)
