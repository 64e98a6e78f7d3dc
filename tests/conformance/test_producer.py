"""A producer warp's ring: weights and tensors that arrive by bulk copies, across kernels."""

import ml_dtypes
import numpy as np
import pytest
from support import kernels, schedules
from support.kernels import normal, softmax

import lumora as lm
from lumora.backends.cuda import tuning
from lumora.backends.gpu import tuning as gpu_tuning
from lumora.models.layers.loops import while_loop
from lumora.models.layers.quantized import Quantized

WIDTH = 264  # Whole vectors, and ragged in tiles and blocks of any size.


@pytest.fixture(autouse=True)
def small_weights_are_streamed(monkeypatch):
    monkeypatch.setattr(gpu_tuning, "MIN_STREAMED_BYTES", 1)


def halves(*shape):
    return (normal(*shape) / shape[-1] ** 0.5).astype(ml_dtypes.bfloat16)


def wide(xp, x):
    return xp.asarray(x).astype(np.float64 if xp is np else lm.float32)


def sources(compiled, *arguments):
    """None on a GPU that has no bulk copies."""
    report = compiled.report(*arguments)
    has_them = "sm_" not in report.device or "sm_90" in report.device
    return "\n".join(kernel.source for kernel in report.kernels) if has_them else None


def assert_close(found, expected, tolerance=1e-5):
    assert np.linalg.norm(np.asarray(found) - expected) <= tolerance * np.linalg.norm(expected)


GAIN, UP, GATE, DOWN = halves(WIDTH), halves(600, WIDTH), halves(601, WIDTH)[1:], halves(WIDTH, 600)


def layer(xp, x):
    normed = x / xp.sqrt(xp.mean(x * x) + 1e-6) * wide(xp, GAIN) * 16
    return x + wide(xp, DOWN) @ (xp.tanh(wide(xp, GATE) @ normed) * (wide(xp, UP) @ normed))


def layers(xp, x):
    """Its weights go round the ring several times."""
    return layer(xp, layer(xp, x))


@pytest.mark.parametrize("mode", tuning.LAUNCH_MODES, ids=str)
def test_weights_are_streamed_in_every_launch_mode(monkeypatch, cuda, mode):
    monkeypatch.setattr(tuning, "LAUNCH_MODES", [mode])
    schedules.force(monkeypatch, lambda space: space({"tile a0": 16}))
    compiled = lm.compile(lambda x: layers(lm, x), device=cuda)
    for x in normal(2, WIDTH):
        assert_close(compiled(x), layers(np, x.astype(float)))
    source = sources(compiled, x)
    assert source is None or "copy_rows" in source


def quantised(x):
    codes, scales = kernels.whole_range(np.uint8, 75, 8, 16), normal(75, 8).astype(np.float16)
    matrix = Quantized(codes, scales)
    steps = np.concatenate([codes & 15, codes >> 4], axis=-1).astype(float) - 8
    expected = x[:, :256] @ (steps * scales[..., None]).reshape(75, 256).T
    return lambda x: matrix.product(x[:, :256]), [x], expected


def mixed_cases():
    """Kernels with and without a producer follow one another, and some borrow from the ring."""
    a, b, x = halves(136, WIDTH), halves(WIDTH, 152), normal(WIDTH)
    q, k, v = halves(2, 136, 64) * 4, halves(2, 304, 64) * 4, halves(2, 304, 40)
    q, k = q.astype(v.dtype), k.astype(v.dtype)
    rounded = (wide(np, a) @ wide(np, b)).astype(a.dtype)
    is_visible = np.arange(304) <= 2 * np.arange(136)[:, None]
    c, d = normal(70, 200), normal(200, 90)

    def attend(q, k, v):
        scores = wide(lm, q) @ wide(lm, k).mT
        scores = lm.where(lm.arange(304) <= 2 * lm.arange(136)[:, None], scores, -np.inf)
        return wide(lm, lm.softmax(scores).astype(v.dtype)) @ wide(lm, v)

    weights = softmax(np.where(is_visible, wide(np, q) @ wide(np, k).mT, -np.inf))
    # Whole numbers whose largest in each block is 127 are quantised exactly.
    whole = np.round(normal(1, WIDTH) * 20).astype(np.float32)
    whole[:, ::32] = 127
    return [
        (lambda x: layer(lm, x), [x], layer(np, x.astype(float)), 1e-5),
        (
            lambda a, b: wide(lm, a @ b) @ wide(lm, b).mT,
            [a, b],
            wide(np, rounded) @ wide(np, b).T,
            1e-3,
        ),
        (attend, [q, k, v], weights @ wide(np, v), 2.0**-8),
        (lm.matmul, [c, d], c.astype(float) @ d, 1e-5),
        (*quantised(whole), 1e-5),
    ]


@pytest.mark.parametrize("seed", [None, 1])
def test_kernels_of_every_kind_share_the_ring(monkeypatch, cuda, seed):
    def pick(space):
        with_producer = lambda asked: space(asked | {"producer warp": True})  # noqa: E731
        return schedules.at_random(seed)(with_producer) if seed else space({"block1 size": 64})

    schedules.force(monkeypatch, pick)
    cases = mixed_cases()
    compiled, operands = kernels.together(cases, device=cuda)
    for found, (_, _, expected, tolerance) in zip(compiled(operands), cases, strict=True):
        assert_close(found, expected, tolerance)
    if seed is None and (source := sources(compiled, operands)):
        for call in ("copy_rows", "copy_tensor", "take_turn", "gather_in_quad"):
            assert call in source


def test_the_producer_leaves_a_loop_with_the_workers(cuda):
    def run(x, steps):
        def step(carry):
            x, done = carry
            return done + 1 < steps, (layer(lm, x), done + 1)

        return layer(lm, while_loop(step, steps > 0, (x, lm.zeros((), dtype=lm.int32)), 5)[0])

    compiled, x = lm.compile(run, device=cuda), normal(WIDTH)
    expected = [layer(np, x.astype(float))]
    for _ in range(2):
        expected.append(layer(np, expected[-1]))
    for steps in (2, 0, 1):
        assert_close(compiled(x, np.int32(steps)), expected[steps])
    source = sources(compiled, x, np.int32(1))
    assert source is None or "copy_rows" in source


def test_tensor_maps_are_written_again_and_again(monkeypatch, cuda):
    """There are more than a block has room for, and each product waits for the one before."""
    schedules.force(monkeypatch, lambda space: space({}))
    x = halves(40, 64)
    orders = [np.random.default_rng(i).permutation(64) for i in range(20)]
    matrices = [np.eye(64)[order].astype(x.dtype) for order in orders]

    def chain(x, matrices):
        for matrix in matrices:
            x = x @ matrix
        return x

    compiled = lm.compile(chain, device=cuda)
    np.testing.assert_array_equal(
        compiled(x, matrices), chain(x.astype(float), [m.astype(float) for m in matrices])
    )


def test_a_dynamic_tensor_ends_where_its_size_says(monkeypatch, cuda):
    """The sum runs over the dynamic axis, so what lies past it must arrive as zeros."""
    schedules.force(monkeypatch, lambda space: space({"block1 size": 64}))
    rows = lm.Dim("rows", 200, buckets=())
    product = lambda a, b: wide(lm, a).mT @ wide(lm, b)  # noqa: E731
    compiled = lm.compile(product, device=cuda, dynamic=[{0: rows}, {0: rows}])
    for count in (200, 1, 65):
        a, b = halves(count, 72), halves(count, 40)
        assert_close(compiled(a, b), wide(np, a).T @ wide(np, b), 2e-6)
    source = sources(compiled, a, b)
    assert source is None or "copy_tensor" in source
