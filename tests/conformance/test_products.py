"""Products of every width and layout: on a GPU, by each tensor-core instruction."""

import numpy as np
import pytest
from support import kernels, schedules
from support.kernels import normal

import lumora as lm

INSTRUCTIONS = ["group_mma 8x1", "group_mma 4x2", "warp_mma 2x4", "warp_mma 8x1"]
LAYOUTS = {
    "rows by columns": lambda a, b: a @ b,
    "rows by rows": lambda a, b: a @ b.mT,
    "columns by columns": lambda a, b: a.mT @ b,
}


def operands(layout, m, k, n, dtype):
    a = normal(*((k, m) if layout == "columns by columns" else (m, k)))
    b = normal(*((n, k) if layout == "rows by rows" else (k, n)))
    return a.astype(dtype), b.astype(dtype)


def widened(product):
    return lambda a, b: product(a.astype(lm.float32), b.astype(lm.float32))


def assert_product(found, product, a, b):
    """The factors are exact, so only the float32 sum rounds."""
    expected = product(a.astype(float), b.astype(float))
    assert np.linalg.norm(np.asarray(found) - expected) <= 2e-6 * np.linalg.norm(expected)


def force(monkeypatch, instruction, **more):
    schedule = {"tile a0": 128, "tile a1": 128, "block1 size": 64, "sum1 instruction": instruction}
    schedules.force(monkeypatch, lambda space: space(schedule | more))


@pytest.mark.parametrize("kind", ["floats", "narrow"])
def test_every_kind_of_kernel(kind, device):
    narrow = [case for case in kernels.ALL if case not in kernels.FLOATS]
    kernels.check_together(kernels.FLOATS if kind == "floats" else narrow, device=device)


@pytest.mark.parametrize("instruction", INSTRUCTIONS)
def test_tensor_cores(monkeypatch, cuda, instruction):
    """In each layout every edge is ragged, and the sum has more blocks than the ring has slots."""
    force(monkeypatch, instruction)
    dtypes = dict.fromkeys(LAYOUTS, lm.bfloat16) | {"rows by rows": lm.float16}
    cases = [(widened(LAYOUTS[x]), operands(x, 136, 344, 152, dtypes[x])) for x in LAYOUTS]
    compiled, pairs = kernels.together(cases, device=cuda)
    for found, product, pair in zip(compiled(pairs), LAYOUTS.values(), pairs, strict=True):
        assert_product(found, product, *pair)
    report = compiled.report(pairs)
    is_offered = (
        "group" not in instruction or "sm_" not in report.device or "sm_90" in report.device
    )
    assert len(report.kernels) == len(LAYOUTS)
    for kernel in report.kernels:
        assert (kernel.schedule["sum1 instruction"] == instruction) == is_offered
        assert "copy_ahead<16>" in kernel.source or "copy_tensor" in kernel.source


@pytest.mark.parametrize("instruction", INSTRUCTIONS[::2])
def test_tensor_cores_at_any_size(monkeypatch, cuda, instruction):
    """Rows that are not aligned cannot be copied ahead."""
    force(monkeypatch, instruction)
    m, k, n = (lm.Dim(name, 150, buckets=()) for name in "mkn")
    product = LAYOUTS["rows by columns"]
    compiled = lm.compile(widened(product), device=cuda, dynamic=[{0: m, 1: k}, {0: k, 1: n}])
    for sizes in [(1, 1, 1), (3, 65, 129), (150, 7, 9)]:
        a, b = operands("", *sizes, lm.bfloat16)
        assert_product(compiled(a, b), product, a, b)
    assert "_mma<" in compiled.report(a, b).kernels[0].source


@pytest.mark.parametrize("by_row", [True, False])
def test_an_epilogue_may_store_row_by_row(monkeypatch, cuda, by_row):
    force(monkeypatch, "warp_mma 2x4", **{"out stored by row": by_row})
    (a, b), residual = operands("", 136, 64, 152, lm.bfloat16), normal(136, 152)
    compiled = lm.compile(lambda a, b, c: widened(lm.matmul)(a, b) + c, device=cuda)
    assert_product(compiled(a, b, residual), lambda a, b: a @ b + residual, a, b)
    assert compiled.report(a, b, residual).kernels[0].schedule["out stored by row"] == by_row


@pytest.mark.parametrize("layout", LAYOUTS)
def test_float32_is_never_rounded_for_tensor_cores(device, layout):
    a, b = operands(layout, 70, 200, 90, lm.float32)
    assert_product(lm.compile(LAYOUTS[layout], device=device)(a, b), LAYOUTS[layout], a, b)


@pytest.mark.everywhere
def test_what_lies_past_an_edge_is_not_seen(device):
    """The slices end beside infinities, which a product with zero padding would turn into NaN."""
    a, b = operands("", 72, 104, 72, lm.bfloat16)
    a[:, 88:], b[88:] = np.inf, np.inf

    def product(a, b):
        return a[:, :88] @ b[:88]

    assert_product(lm.compile(widened(product), device=device)(a, b), product, a, b)


def test_a_sum_of_millions(device):
    x = np.abs(normal(3_000_001))
    found = lm.compile(lm.sum, device=device)(x)
    assert abs(float(found) / x.sum(dtype=float) - 1) < 1e-6
