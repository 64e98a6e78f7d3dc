"""A report's FLOPs, bytes, bounds and schedules in words, against figures worked out by hand."""

import dataclasses
import re

import numpy as np
import pytest

import lumora as lm
from lumora.backends import CpuBackend
from lumora.compiler.backend import Limits
from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.buffers import Access, Buffer
from lumora.compiler.ir.region import Region
from lumora.compiler.ir.tiles import BlockLoop, Conditional, RegisterTile, Stage, TileProgram
from lumora.graph import dtypes
from lumora.graph.index import Var
from lumora.runtime.reports import roofline, timing, work
from lumora.runtime.reports.schedule_words import schedule_in_words

X = np.ones((16, 24), np.float32)


def at(name, shape, *index, scope="data"):
    return Access(Buffer(name, dtypes.float32, shape, scope), index)


def total(body, *axes):
    return ex.make("sum", (body,), body.dtype, axes)


def region_of(target, value, *axes):
    buffers = {x.attr.buffer for x in ex.walk([value]) if x.op == "load"}
    return Region(axes, (target,), (value,), (target.buffer, *buffers))


@pytest.fixture(scope="module")
def kernel():
    (found,) = lm.compile(lambda x: lm.exp2(x * 3).sum(axis=1), search=0).report(X).kernels
    return found


def test_elementwise_work_and_reductions_count(kernel):
    assert kernel.flops == X.size * (1 + work.TRANSCENDENTAL_FLOPS + 1)
    assert kernel.bytes == X.nbytes + 16 * 4
    assert kernel.buffers == "float32[16] from float32[16 x 24]"


def test_what_overlapping_windows_share_counts_once():
    i, k = ex.Axis("i", 98), ex.Axis("k", 3)
    x, w = ex.load(at("x", (500,), i.index + k.index)), ex.load(at("w", (3,), k.index))
    value = total(ex.compute("mul", ex.compute("sqrt", x), w), k)
    region = region_of(at("out", (98,), i.index), value, i)
    assert work.flops(region, {}) == 100 + 2 * 98 * 3
    assert work.bytes_touched(region, {}).total() == 4 * (100 + 3 + 98)


def blocked_product(condition=None):
    """A product of 576 x 768 by 768 x 256, in tiles of 96 x 64 and blocks of 256."""
    row, column, block = Var("row", 0, 5), Var("column", 0, 3), Var("block", 0, 2)
    i, j, k = ex.Axis("i", 96), ex.Axis("j", 64), ex.Axis("k", 256)
    m, n = row.index * 96 + i.index, column.index * 64 + j.index
    depth = block.index * 256 + k.index
    out, a, b = (
        at("out", (576, 256), m, n),
        at("a", (576, 768), m, depth),
        at("b", (768, 256), depth, n),
    )
    packed = at("packed", (256, 64), k.index, j.index, scope="local")
    sums = at("sums", (96, 64), i.index, j.index, scope="local")
    registers = RegisterTile(j, lanes=8, vectors=2, row_axis=i, rows=6)
    product = ex.compute("mul", ex.load(a), ex.load(packed))
    body = (
        Stage(packed, ex.load(b), (k, j)),
        Stage(sums, product, (i, j), registers, "sum", (k,), ex.load(sums)),
    )
    if condition:
        body = (Conditional(ex.is_nonnegative(condition(block)), body),)
    steps = BlockLoop(block, 3, body), Stage(out, ex.load(sums), (i, j))
    return TileProgram((out.buffer, a.buffer, b.buffer), (), ((row, 6), (column, 4)), steps, ())


def test_a_schedule_in_words():
    assert schedule_in_words([blocked_product()], {}, workers=2) == (
        "24 tiles of 96 x 64 results; the sum runs in 3 blocks of 256; "
        "vectors of 8 along the last axis, 6 rows by 2 vectors in registers; "
        "the second operand is packed"
    )
    assert "results, too few for 32 workers;" in schedule_in_words([blocked_product()], {}, 32)


def test_skipped_blocks_are_named_and_not_counted():
    masked = blocked_product(lambda block: 1 - block.index)
    assert "masked whole are skipped" in schedule_in_words([masked], {}, workers=2)
    assert work.share_of_blocks_run(masked, {}) == pytest.approx(2 / 3, abs=0.02)
    assert work.share_of_blocks_run(blocked_product(), {}) == 1


def test_a_copy_that_a_window_slides_over_has_a_halo():
    i, k, h = ex.Axis("i", 30), ex.Axis("k", 3), ex.Axis("h", 32)
    out, x = at("out", (30,), i.index), at("x", (32,), h.index)
    copy, sums = at("copy", (32,), h.index, scope="local"), at("s", (30,), i.index, scope="local")
    window = ex.load(copy._replace(at=(i.index + k.index,)))
    steps = (
        Stage(copy, ex.load(x), (h,)),
        Stage(sums, window, (i,), kind="sum", reduced=(k,)),
        Stage(out, ex.load(sums), (i,)),
    )
    program = TileProgram((out.buffer, x.buffer), (), (), steps, ())
    assert schedule_in_words([program], {}, 1).endswith("; the operand is packed with a halo")


class Machine:
    """100 GFLOP/s, 10 GB/s from main memory, and 100 GB/s from a cache of 1 MB."""

    limits = Limits(bytes_per_second=1e10, flops_per_second=1e11, threads=1)

    def empty_run_seconds(self):
        return 1e-7

    def streaming_rate(self, nbytes):
        return 1e11 if nbytes <= 1e6 else 1e10


@pytest.mark.parametrize(
    ("flops", "nbytes", "cold", "seconds", "multiple", "bound", "nearness"),
    [
        (1e9, 1e6, 0, 2e-2, 1, "arithmetic", 0.5),
        (1e6, 5e7, 0, 1e-2, 1, "main memory", 0.5),
        (1e5, 1e6, 0, 2e-5, 1, "cache", 0.5),  # Five times as fast as main memory.
        (1e5, 1e6, 1e6, 4e-4, 1, "main memory", 0.25),  # A small weight of a large model.
        (1e5, 1e6, 1e6, 2e-5, 1, "cache", 0.5),
        (10, 100, 0, 2e-7, 1, "launch overhead", 0.5),
        (1e9, 1e6, 0, 5e-3, 4, "arithmetic", 0.5),  # 8-bit dot instructions.
        (1e9, 1e6, 0, 2e-2, None, "arithmetic", None),  # Tensor cores.
        (1e9, 1e6, 0, 5e-3, 1, "arithmetic", None),
        (1e6, 5e7, 0, 1e-3, 1, "cache", None),  # In a cache that the probe did not find.
    ],
)
def test_what_bounds_a_kernel(kernel, flops, nbytes, cold, seconds, multiple, bound, nearness):
    figures = {"flops": flops, "bytes": nbytes, "seconds": seconds, "peak_multiple": multiple}
    found = roofline.with_bound(dataclasses.replace(kernel, **figures), cold, Machine())
    assert (found.bound, found.nearness) == (bound, pytest.approx(nearness))


def test_kernels_are_timed_only_when_shown_and_no_state_changes(monkeypatch, tmp_path):
    timed, time_kernel = [], timing.time_kernel

    def spy(*args):
        timed.append(time_kernel(*args))
        return timed[-1]

    monkeypatch.setattr(roofline, "time_kernel", spy)
    monkeypatch.setattr(roofline._MeasuredRoofs, "_path", lambda _, name: tmp_path / name)
    # The limits that are known are far too low, as if the machine had been busy.
    known, idle = Limits(1.0, 1.0, threads=1), Limits(1e13, 1e14, threads=1)
    monkeypatch.setattr(CpuBackend, "limits", lambda _: idle)
    table = lm.State(np.arange(40, dtype=np.float32).reshape(10, 4))

    def step(rows):
        table.value = table.value + 1
        return table.value[rows].sum()

    compiled, rows = lm.compile(step, search=0), np.array([1, 9, 3])
    compiled(rows)
    report = dataclasses.replace(compiled.report(rows), limits=lambda: known)
    assert not timed
    assert not any(kernel.measured for kernel in report.kernels)
    text, page = str(report), report.html()
    assert all(kernel.seconds in timed for kernel in report.timed().kernels)
    assert all(f"bound by {x.bound}" in text and x.bound in page for x in report.timed().kernels)
    assert "~" not in text
    assert {kernel.bound for kernel in report.timed().kernels} == {"launch overhead"}
    np.testing.assert_array_equal(table.array.ravel(), np.arange(1, 41))


def test_an_emulator_gives_estimates_and_a_gpus_schedule():
    a = np.ones((128, 128), np.float16)
    report = lm.compile(lambda a: a @ a, device="cuda-emulator", search=0).report(a)
    text = str(report)
    assert re.search(r"kernel0 +1 +~.* 4\.19 M +65\.5 kB +- +-\n", text)
    assert "~ marks the cost model's estimate" in text
    assert "tensor cores" in text
    assert "a producer warp copies the operand into shared memory" in text
