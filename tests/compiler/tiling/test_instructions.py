import re

import numpy as np
import pytest
from support import kernels

import lumora as lm
from lumora.backends.cpu import CpuBackend, backend, targets


@pytest.mark.parametrize("case", kernels.DOTS)
def test_narrow_products_use_an_instruction_and_are_exact(case):
    assert "dot_" in kernels.check(case)


def test_sums_that_could_saturate_do_not_use_the_saturating_instruction():
    assert "dot_u8_pairs" not in kernels.check(kernels.unsigned_bytes_by_bytes)


def test_a_long_sum_has_one_set_of_accumulators():
    x, w = kernels.whole_range(np.uint8, 6, 256), kernels.whole_range(np.int8, 64, 256)

    def product(x, xp=lm):
        return x.astype(np.int32) @ xp.asarray(w).astype(np.int32).mT

    source = kernels.check(lambda: (product, [x], product(x, np)))
    assert "dot_i8_u8(" in source and not re.search(r"(v\d+) = \1 \+ v\d+;", source)


def test_a_bfloat16_product_uses_the_instruction_where_the_table_has_it(monkeypatch):
    *facts, dots = targets.instruction_set(CpuBackend()._toolchain.has)
    monkeypatch.setattr(backend, "instruction_set", lambda _: (*facts, (*dots, targets.BF16)))
    assert "dot_bf16" in kernels.check(kernels.bfloat16_product)
    # Float32 inputs are never rounded to reach an instruction.
    assert "dot_bf16" not in kernels.check(kernels.gated_product)


def test_experts_are_gathered_inside_the_instruction():
    experts, x = kernels.whole_range(np.int8, 4, 32, 64), kernels.whole_range(np.int16, 5, 64)
    chosen = np.array([3, 0, -1, 1, 1])

    def product(x, chosen, xp=lm):
        weights = xp.asarray(experts)[chosen].astype(np.int32)
        return xp.sum(weights * x.astype(np.int32)[:, None], axis=-1, dtype=np.int32)

    assert "dot_" in kernels.check(lambda: (product, [x, chosen], product(x, chosen, np)))
