"""The emulator shows the faults that a GPU would hide, and both modes to launch agree."""

import re

import numpy as np
import pytest
from support import plans, schedules
from support.kernels import normal

import lumora as lm
from lumora.backends.cuda import CudaBackend, emulator, tuning

SEEDS = range(5)


def change_source(monkeypatch, pattern, replacement=""):
    plain = CudaBackend.print

    def changed(backend, kernel):
        source, count = re.subn(pattern, replacement, plain(backend, kernel), count=1)
        assert count
        return source

    monkeypatch.setattr(CudaBackend, "print", changed)


def wrong_runs(monkeypatch, function, arrays, expected):
    count = 0
    for seed in SEEDS:
        monkeypatch.setenv("LUMORA_EMULATOR_SEED", str(seed))
        scale = np.float32(1 + seed)  # Or what the last run left would be right.
        count += not np.allclose(function(*(scale * x for x in arrays)), expected(scale), atol=1e-2)
    return count


def product(monkeypatch):
    schedule = {"tile a0": 128, "tile a1": 64, "block1 size": 64}
    schedules.force(monkeypatch, lambda space: space(schedule))
    a, b = normal(128, 512), normal(512, 64)
    return lm.compile(lm.matmul, device="cuda-emulator"), (a, b), lambda scale: a @ b * scale**2


@pytest.mark.parametrize("removed", [None, r"barrier\(\);", r"await_copies<\d>\(\);"])
def test_a_removed_barrier_or_wait_for_copies_is_caught(monkeypatch, removed):
    if removed:
        change_source(monkeypatch, removed)
    assert wrong_runs(monkeypatch, *product(monkeypatch)) == (len(SEEDS) if removed else 0)


@pytest.mark.parametrize("change", [None, "early release", "no wait for operands"])
def test_a_producers_faults_are_caught(monkeypatch, change):
    """The second product's operand is the first one's result, and the ring goes round."""
    plain = CudaBackend.print
    pattern, replacement = {
        None: ("^", ""),
        "early release": (r"release_previous\(", "release<0>("),
        "no wait for operands": ("COPIES_RESULTS = 1", "COPIES_RESULTS = 0"),
    }[change]
    monkeypatch.setattr(CudaBackend, "print", lambda *x: re.sub(pattern, replacement, plain(*x)))
    schedules.force(monkeypatch, lambda space: space({"tile a0": 128, "block1 size": 64}))
    x = np.round(normal(128, 512) * 4)
    first, second = (np.eye(512)[::step].astype(lm.bfloat16) for step in (-1, 1))
    function = lm.compile(lambda x: x.astype(lm.bfloat16) @ first @ second, device="cuda-emulator")

    def run(x):
        return np.asarray(function(x.astype(lm.bfloat16))).astype(float)

    wrong = wrong_runs(monkeypatch, run, [x], lambda scale: scale * x[:, ::-1])
    assert bool(wrong) == bool(change)


@pytest.mark.parametrize("removed", [None, "banded", "whole"])
def test_a_removed_dependency_is_caught(monkeypatch, removed):
    def without(run):
        kept = [wait for wait in run.waits if ("banded" if wait.width else "whole") != removed]
        return run._replace(waits=kept)

    plans.small_tiles(monkeypatch)
    plans.change_plans(monkeypatch, without, CudaBackend)
    function = lm.compile(lambda x: plans.neighbours(lm, x), device="cuda-emulator")
    x = normal(plans.ROWS, plans.WIDTH)
    wrong = wrong_runs(monkeypatch, function, [x], lambda scale: plans.neighbours(np, scale * x))
    assert wrong == (len(SEEDS) if removed else 0)


def test_a_barrier_that_some_threads_miss_is_a_deadlock(monkeypatch):
    change_source(monkeypatch, r"barrier\(\);", "if (thread < 200) barrier();")
    function, arrays, _ = product(monkeypatch)
    with pytest.raises(lm.LumoraError, match=r"deadlock: .* 200 at a barrier"):
        function(*arrays)


def test_a_wait_that_cannot_end_is_a_deadlock(monkeypatch):
    def for_itself(run):
        return run._replace(waits=[wait._replace(back=0) for wait in run.waits])

    plans.small_tiles(monkeypatch)
    plans.change_plans(monkeypatch, for_itself, CudaBackend)
    function = lm.compile(lambda x: plans.layers(lm, x), device="cuda-emulator")
    with pytest.raises(lm.LumoraError, match=r"deadlock: [1-9]\d* threads wait for a counter"):
        function(normal(plans.ROWS, plans.WIDTH))


def test_a_misaligned_vector_is_reported(monkeypatch):
    change_source(monkeypatch, r", in1 \+ \(", ", in1 + (1 + ")
    function, arrays, _ = product(monkeypatch)
    with pytest.raises(lm.LumoraError, match="misaligned"):
        function(*arrays)


@pytest.mark.parametrize("program", [plans.layers, plans.sometimes_empty])
def test_a_graph_of_kernels_gives_the_same(monkeypatch, cuda, program):
    plans.small_tiles(monkeypatch)
    monkeypatch.setattr(tuning, "LAUNCH_MODES", [tuning.LaunchMode(True, 1 << 20)])
    marks = {"x": {0: lm.Dim("rows", plans.ROWS, buckets=())}}
    function = lm.compile(lambda x: program(lm, x), device=cuda, dynamic=marks)
    for seed, rows in enumerate([plans.ROWS, 1, 37]):
        monkeypatch.setenv("LUMORA_EMULATOR_SEED", str(seed))
        plans.check(function, program, rows, seed)


@pytest.mark.parametrize("quickest", [0, 1])
def test_the_faster_launch_mode_is_kept_and_timing_leaves_states_alone(
    monkeypatch, cuda, tmp_path, quickest
):
    modes, timed, load = (
        [tuning.LaunchMode(False, 0), tuning.LaunchMode(True, 0)],
        [],
        CudaBackend.load,
    )
    launchers = []

    def seconds(launches):
        launches()
        timed.append(len(timed) % 2)
        return 1 + (timed[-1] != quickest)

    def rehearsing(backend, *args, rehearse):
        monkeypatch.setattr(backend.device, "seconds", seconds)
        launchers.append(load(backend, *args, rehearse=True))
        return launchers[-1]

    monkeypatch.setenv("LUMORA_CACHE", str(tmp_path))
    monkeypatch.setattr(tuning, "LAUNCH_MODES", modes)
    monkeypatch.setattr(CudaBackend, "load", rehearsing)
    state = lm.State(np.ones((300, 4), np.float32))

    def step(x):
        state.value = state.value + lm.sum(x, axis=0)
        return state.value[0] * 2

    for turn in (1, 2):
        np.testing.assert_array_equal(
            lm.compile(step, device=cuda)(np.ones((5, 4), "f")), [2 + 10 * turn] * 4
        )
        assert launchers[-1]._uploaded.mode == modes[quickest]
        assert len(timed) == 14


# A row of factors, a column of factors, and their sum of products on an H100. The rule is that
# of Microsoft's MMA-Sim, which was compared bit for bit with the hardware.
HOPPER_SUMS = [
    # Terms keep 25 bits below the largest exponent, and the sum is rounded towards zero.
    ([1] + [2**-12] * 15, [1] + [2**-13] * 15, 1 + 3 * 2**-23),
    # Smaller terms are lost one by one, whatever their sign.
    ([1] + [2**-13] * 15, [1] + [2**-13] * 15, 1),
    ([1] + [2**-13] * 15, [1] + [-(2**-13)] * 15, 1),
    # A product is not normalised, so 1.5 * 1.5 keeps one bit more of the others than 2.25 * 1.
    ([1.5] + [2**-12] * 15, [1.5] + [2**-13] * 15, 2.25 + 2**-22),
    ([2.25] + [2**-12] * 15, [1] + [2**-13] * 15, 2.25),
    ([np.inf] + [1] * 15, [-1] * 16, -np.inf),
    ([0] * 16, [1] * 16, 0),
]


@pytest.mark.parametrize(
    ("instruction", "dtype"), [("warp_mma 8x1", lm.float16), ("group_mma 8x1", lm.bfloat16)]
)
def test_tensor_cores_cut_each_term_as_an_h100_does(monkeypatch, cuda, instruction, dtype):
    if cuda == "cuda" and "sm_90" not in lm.devices()[cuda].description:
        pytest.skip("other GPUs keep another number of bits")
    schedule = {"tile a0": 64, "tile a1": 64, "split": 0, "sum1 instruction": instruction}
    schedules.force(monkeypatch, lambda space: space(schedule))
    rows, columns, expected = zip(*HOPPER_SUMS, strict=True)
    a, b = (np.resize(np.array(x, dtype), (64, 16)) for x in (rows, columns))
    compiled = lm.compile(lambda a, b: a.astype(lm.float32) @ b.astype(lm.float32).mT, device=cuda)
    assert compiled.report(a, b).kernels[0].schedule["sum1 instruction"] == instruction
    np.testing.assert_array_equal(np.diag(compiled(a, b)), np.resize(expected, 64))


def test_casts_clamp_and_zeros_are_ordered_as_ptx_says(cuda):
    """Lumora promises neither, but a program that relied on the host's way must fail here too."""

    def function(x, zeros):
        return x.astype(lm.int32), x.astype(lm.uint32), x.astype(lm.int64), zeros.max(axis=1)

    x, zeros = np.float32([-1e30, -2.5, 1e30, np.nan]), np.float32([[-0.0, 0.0], [0.0, -0.0]])
    *integers, largest = lm.compile(function, device=cuda)(x, zeros)
    assert [y.tolist() for y in integers] == [
        [-(2**31), -2, 2**31 - 1, 0],
        [0, 0, 2**32 - 1, 0],
        [-(2**63), -2, 2**63 - 1, -(2**63)],
    ]
    assert not np.signbit(np.asarray(largest)).any()


@pytest.fixture
def no_records(cuda, tmp_path_factory, monkeypatch):
    """The tests that search have different programs, so they can share one new cache."""
    monkeypatch.setenv("LUMORA_CACHE", str(tmp_path_factory.getbasetemp() / "searching"))
    if cuda == "cuda-emulator":  # This process may have its scheduler from the earlier cache.
        emulator._build_scheduler(emulator.open_h100_emulator()._cxx)


def test_the_search_allows_for_tensor_cores_rounding_towards_zero(cuda, no_records, monkeypatch):
    schedule = {"tile a0": 16, "tile a1": 16, "split": 0, "sum1 instruction": "warp_mma 8x1"}
    schedules.force(monkeypatch, lambda space: space(schedule))
    a, b = (normal(16, n).astype(lm.bfloat16)[:, :16384] for n in (16384, 16385))
    compiled = lm.compile(
        lambda a, b: a.astype(lm.float32) @ b.astype(lm.float32).mT, device=cuda, search=1e-3
    )
    (kernel,) = compiled.report(a, b).kernels
    assert kernel.measured and "warp_mma" in kernel.source
    assert 16 * kernel.error_as_written < kernel.error < 1024 * 2.0**-24


def test_the_search_allows_for_terms_that_are_all_cut_the_same_way(cuda, no_records, monkeypatch):
    schedule = {"tile a0": 16, "tile a1": 16, "split": 0, "sum1 instruction": "warp_mma 8x1"}
    schedules.force(monkeypatch, lambda space: space(schedule))

    def product(a, b):
        a, b = (abs(x).astype(lm.float16).astype(lm.float32) for x in (a, b))
        return a @ b.mT

    a, b = normal(2, 16, 4096)
    (kernel,) = lm.compile(product, device=cuda, search=1e-3).report(a, b).kernels
    assert kernel.measured and "warp_mma" in kernel.source


def test_the_search_checks_and_times_candidates(cuda, no_records):
    x, w = normal(3, 500), normal(40, 500)
    compiled = lm.compile(lambda x: x @ w.T, device=cuda, search=1, threads=1)
    np.testing.assert_allclose(compiled(x), x.astype(float) @ w.T, atol=1e-4)
    (kernel,) = compiled.report(x).kernels
    assert kernel.measured and kernel.error < 1e-6
