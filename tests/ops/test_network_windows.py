"""Convolutions and pools, against PyTorch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from support.cases import HALVES, Case, assert_matches, check_compiled, check_eagerly, sample

import lumora as lm
from lumora.graph import trace
from lumora.graph.index import count


def like_torch(function, reference, *arrays, **settings):
    expected = reference(*map(torch.from_numpy, arrays), **settings)
    expected = (expected[1] if isinstance(expected, tuple) else expected).numpy()
    name = f"{function.__name__} {[x.shape for x in arrays]} {settings}"
    return Case(name, lambda *given: function(*given, **settings), arrays, expected, 64, 1)


def convolution(seed, transposed):
    rng = np.random.default_rng(seed)
    rank, groups, channels, outputs = map(int, rng.integers(1, 4, 4))
    window, stride, dilation, padding = rng.integers(1, 5, (4, rank))
    padding -= 1
    settings = {"stride": stride, "dilation": dilation, "padding": padding}
    if transposed:
        settings["output_padding"] = rng.integers(0, stride)
        space = rng.integers(1, 4, rank) + -(-2 * padding // stride)
        weight = sample((groups * channels, outputs, *window), seed=1)
    else:
        space = (window - 1) * dilation + rng.integers(1, 6, rank)
        weight = sample((groups * outputs, channels, *window), seed=1)
    arrays = sample((2, groups * channels, *space)), weight, sample(groups * outputs, seed=2)
    settings = {name: values.tolist() for name, values in settings.items()}
    function = lm.conv_transpose if transposed else lm.conv
    reference = getattr(F, f"{function.__name__}{rank}d")
    return like_torch(function, reference, *arrays, groups=groups, **settings)


def pools(seed):
    rng = np.random.default_rng(seed)
    rank = int(rng.integers(1, 4))
    size, stride, dilation = rng.integers(1, 4, (3, rank))
    x = sample((2, 2, *(size - 1) * dilation + rng.integers(1, 6, rank)), seed=seed)
    ties = np.where(x > 1.5, np.nan, np.where(x < -0.5, -np.inf, x.round()))
    padding = rng.integers(0, size // 2, endpoint=True).tolist()
    common = {"stride": stride.tolist(), "padding": padding, "ceil_mode": bool(seed % 2)}
    dilated = {"dilation": dilation.tolist(), **common}
    target = rng.integers(1, 7, rank).tolist()
    for function, name, data, shape, settings in [
        (lm.max_pool, "max_pool{}d", ties, size, dilated),
        (lm.max_pool_indices, "max_pool{}d_with_indices", ties, size, dilated),
        (lm.avg_pool, "avg_pool{}d", x, size, {"count_include_pad": seed % 4 < 2, **common}),
        (lm.adaptive_avg_pool, "adaptive_avg_pool{}d", x, target, {}),
        (lm.adaptive_max_pool, "adaptive_max_pool{}d", ties, target, {}),
        (lm.adaptive_max_pool_indices, "adaptive_max_pool{}d_with_indices", ties, target, {}),
    ]:
        yield pool(function, getattr(F, name.format(rank)), data, list(map(int, shape)), **settings)


def pool(function, reference, x, size, **settings):
    case = like_torch(function, lambda x, **given: reference(x, size, **given), x, **settings)
    return case._replace(function=lambda x: function(x, size, **settings))


@pytest.mark.parametrize("transposed", [False, True])
def test_convolutions(transposed):
    for seed in range(60):
        check_eagerly(convolution(seed, transposed))


def test_pools():
    for seed in range(40):
        for case in pools(seed):
            check_eagerly(case)


def test_compiled(device):
    cases = [convolution(11, False), convolution(11, True), *list(pools(11))[1:4]]
    check_compiled(cases, device)


def test_named_and_uneven_padding():
    x, weight = sample((1, 2, 7, 8)), sample((3, 2, 4, 3))
    for settings, widths in [
        ({"padding": "same"}, (1, 1, 1, 2)),
        ({"padding": "same", "stride": 2}, (0, 1, 1, 2)),
        ({"padding": "valid"}, (0, 0, 0, 0)),
        ({"padding": [(3, 0), 1]}, (1, 1, 3, 0)),
    ]:
        wide, stride = F.pad(torch.from_numpy(x), widths), settings.get("stride", 1)
        expected = F.conv2d(wide, torch.from_numpy(weight), stride=stride)
        assert_matches(lm.conv(x, weight, **settings), expected, 32, 1)


def test_a_transposed_convolution_is_cut_unevenly_or_widened():
    x, weight = sample((1, 2, 5)), sample((2, 3, 3))
    for dilation in (1, 3):
        settings = {"stride": 2, "dilation": dilation}
        whole = F.conv_transpose1d(*map(torch.from_numpy, (x, weight)), **settings)
        for before, after in [(2, 0), (-1, 3), (0, -4)]:
            actual = lm.conv_transpose(x, weight, padding=[(before, after)], **settings)
            assert_matches(actual, F.pad(whole, (-before, -after)), 16, 1)


def test_a_transposed_convolution_multiplies_no_inserted_zeros():
    x, weight = sample((1, 2, 64, 64)), sample((2, 3, 8, 8))
    graph = trace(lambda x: lm.conv_transpose(x, weight, stride=4), x)
    products = sum(count(node.shape) for node in graph.leaves("mul"))
    assert products < 1.1 * 64 * 64 * weight.size


def test_integers():
    x, weight = sample((1, 2, 5, 6), lm.int8).astype(np.int64), sample((2, 2, 2, 3), lm.int8)
    weight = weight.astype(np.int64)
    check_eagerly(like_torch(lm.conv, F.conv2d, x, weight, padding=1))
    check_eagerly(like_torch(lm.conv_transpose, F.conv_transpose2d, x, weight, stride=2))
    check_eagerly(pool(lm.max_pool, F.max_pool2d, x.astype(np.int8), 3, padding=1))
    check_eagerly(pool(lm.avg_pool, F.avg_pool2d, x, 3, padding=1, count_include_pad=False))
    check_eagerly(pool(lm.max_pool_indices, F.max_pool2d_with_indices, x, 2, padding=1))
    assert lm.max_pool([[[False, True, False, False]]], 2, padding=1).tolist() == [[[0, 1, 0]]]


@pytest.mark.parametrize("dtype", HALVES)
def test_halves_are_summed_in_float32(dtype):
    ones = np.ones((1, 1, 4096), dtype)
    assert_matches(lm.conv(ones, ones, np.zeros(1, dtype)), np.full((1, 1, 1), 4096, dtype))
    assert_matches(lm.avg_pool(ones * 32, 4096), np.full((1, 1, 1), 32, dtype))


def test_an_empty_batch():
    x, weight = sample((0, 2, 6)), sample((2, 2, 3))
    assert lm.conv(x, weight).shape == (0, 2, 4)
    assert lm.conv_transpose(x, weight, stride=2).shape == (0, 2, 13)
    assert lm.adaptive_avg_pool(x, 4).shape == lm.max_pool_indices(x, 3, stride=1).shape


def symbolic_cases(x, weight):
    yield like_torch(lm.conv, F.conv1d, x, weight, stride=2, padding=1)
    yield like_torch(lm.conv, F.conv1d, x, weight, padding="same")
    yield like_torch(lm.conv_transpose, F.conv_transpose1d, x, weight, stride=2, padding=1)
    yield like_torch(lm.conv_transpose, F.conv_transpose1d, x, weight, stride=2, dilation=3)
    yield pool(lm.max_pool_indices, F.max_pool1d_with_indices, x, 2, padding=1, ceil_mode=True)
    yield pool(lm.avg_pool, F.avg_pool1d, x, 3, padding=1, ceil_mode=True)
    yield pool(lm.adaptive_avg_pool, F.adaptive_avg_pool1d, x, 1)
    yield pool(lm.adaptive_avg_pool, F.adaptive_avg_pool1d, x, 4)


def test_symbolic_batch_and_space():
    weight = sample((2, 2, 3))
    cases = list(symbolic_cases(sample((1, 2, 3)), weight))
    dynamic = {"x": {0: lm.Dim("batch", 4, buckets=()), 2: lm.Dim("length", 20, buckets=())}}

    @lm.compile(device="reference", dynamic=dynamic)
    def program(x):
        return [case.function(*(x, weight)[: len(case.arrays)]) for case in cases]

    for batch, length in [(1, 1), (3, 8), (2, 13)]:
        x = sample((batch, 2, length))
        for actual, case in zip(program(x), symbolic_cases(x, weight), strict=True):
            assert_matches(actual, case.expected, 16, 1, case.name)


X, WEIGHT = sample((1, 4, 5, 5)), sample((6, 2, 3, 3))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: lm.conv(X, WEIGHT), "needs 2 channels"),
        (lambda: lm.conv(X, WEIGHT, groups=4), "into 4 groups"),
        (lambda: lm.conv(X[0], WEIGHT), "ranks"),
        (lambda: lm.conv(X, WEIGHT, sample(5), groups=2), r"bias of shape \(6,\)"),
        (lambda: lm.conv(X, WEIGHT, groups=2, dilation=3), "spans 7"),
        (lambda: lm.conv(X, WEIGHT, groups=2, stride=0), "stride must be at least 1"),
        (lambda: lm.conv(X, WEIGHT, groups=2, padding="full"), "same, valid"),
        (lambda: lm.conv(X, WEIGHT, groups=2, padding=-1), "is negative"),
        (lambda: lm.conv_transpose(X, WEIGHT), "needs 6 channels"),
        (lambda: lm.conv_transpose(X, WEIGHT[:4], padding=4), "leaves nothing"),
        (lambda: lm.max_pool(X, (2, 2, 2)), "does not fit 2 spatial axes"),
        (lambda: lm.avg_pool(X[0, 0], 2), "needs .batch, channels"),
        (lambda: lm.adaptive_avg_pool(X, 0), "empty"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(lm.LumoraError, match=message):
        call()
