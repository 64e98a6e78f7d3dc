"""Each device's form of a product of signed bytes, against NumPy."""

import numpy as np
import pytest
from support import kernels

import lumora as lm
from lumora.backends.cpu import CpuBackend, backend, targets

MACROS = {
    "dot_u8(": {"__AVX2__", "__AVXVNNI__"},
    "dot_i16(": {"__AVX2__"},
    "dot_i8(": {"__aarch64__"},
}
X, W = kernels.whole_range(np.int8, 7, 3, 32), kernels.whole_range(np.int8, 64, 3, 32)
X[0], W[0], W[1] = -128, -128, 127


def use_dots_of(macros, monkeypatch):
    *facts, _ = targets.instruction_set(CpuBackend()._toolchain.has)
    *_, dots = targets.instruction_set(macros.__contains__)
    monkeypatch.setattr(backend, "instruction_set", lambda _: (*facts, dots))


def run(product):
    compiled = lm.compile(product)
    np.testing.assert_array_equal(compiled(X), product(X, np))
    return [kernel.source for kernel in compiled.report(X).kernels]


@pytest.mark.parametrize("instruction", MACROS)
def test_every_form_gives_the_same_integers(instruction, monkeypatch):
    def product(x, xp=lm):
        terms = x.astype(np.int32)[:, None] * xp.asarray(W).astype(np.int32)
        return xp.sum(terms, axis=-1, dtype=np.int32)

    use_dots_of(MACROS[instruction], monkeypatch)
    source = "".join(run(product))
    assert [name for name in MACROS if name in source] == [instruction]


def test_a_factor_that_no_outputs_share_gets_no_offset(monkeypatch):
    def product(x, xp=lm):
        terms = x.astype(np.int32) * xp.asarray(W[:7]).astype(np.int32)
        return xp.sum(terms, axis=-1, dtype=np.int32)

    use_dots_of(MACROS["dot_u8("], monkeypatch)
    (source,) = run(product)
    assert "dot_u8(" not in source
