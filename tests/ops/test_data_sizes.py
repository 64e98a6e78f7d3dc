"""Sizes that depend on data. NumPy gives the expected values, with `np` in place of `lm`."""

import numpy as np
import pytest

import lumora as lm
from lumora import nn, train
from lumora.errors import ShapeError
from lumora.runtime import staged

FUNCTIONS = {
    "nonzero": lambda xp, x: xp.nonzero(x > 0),
    "mask": lambda xp, x: x[x > 0] * 2,
    "mask_beside_index": lambda xp, x: x[x[:, 0] > 0, 1],
    "mask_after_ellipsis": lambda xp, x: x[..., x[0] > 0],
    "reductions": lambda xp, x: (xp.sum(x[x > 0]), xp.prod(x[x > 1]), xp.any(x[x > 0] > 1)),
    "largest": lambda xp, x: (xp.max(x[x > 0], initial=-1), xp.min(x[x > 0], initial=0.3)),
    "product": lambda xp, x: x[x[:, 0] > 0].T @ x[x[:, 0] > 0],
    "equal_counts": lambda xp, x: xp.stack([x[x > 0], x[-x < 0]]) + x[2 * x > 0],
    "joined": lambda xp, x: xp.concat([x[x > 0], x[0], x[x < 0]]),
    "slices": lambda xp, x: [x[x > 0][s] for s in np.s_[:3, 1:, -2:, ::-1, 5:2:-1, ::2, 2:-2]],
    "twice": lambda xp, x: (y := x[x > 0])[y < 1],
    "sorted_sums": lambda xp, x: xp.cumulative_sum(xp.sort(x[x > 0])),
    "differences": lambda xp, x: xp.diff(x[x > 0], n=2),
    "searched": lambda xp, x: xp.searchsorted(xp.sort(x[x > 0]), x[0]),
    "padded": lambda xp, x: xp.pad(x[x > 0], (1, 2)),
    "unique": lambda xp, x: tuple(xp.unique_all(xp.round(x))),
    "unique_of_some": lambda xp, x: xp.unique_values(xp.round(x[x > 0])).sum(),
    "repeat": lambda xp, x: xp.repeat(x, xp.sum(x > 0, axis=1), axis=0),
    "repeat_all": lambda xp, x: xp.repeat(x[0], xp.sum(x[0] > 0)),
}


def inputs(rows=5):
    """Random ones, and then those that select nothing, one element and everything."""
    x = np.random.default_rng(0).standard_normal((2, rows, 3)).astype(np.float32)
    one = -np.abs(x[0])
    one[0, 0] = 0.5
    return [*x, -np.abs(x[0]), one, np.abs(x[0])]


def assert_same(found, expected):
    if isinstance(expected, tuple | list):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    else:
        assert found.shape == expected.shape
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_match_numpy(name):
    def function(x):
        return FUNCTIONS[name](lm, x)

    rows = {"x": {0: lm.Dim("rows", 200, buckets=())}}
    compiled = lm.compile(function, device="reference", dynamic=rows)
    for x in [*inputs(), *inputs(120)]:
        assert_same(compiled(x), FUNCTIONS[name](np, x))
        assert_same(function(lm.asarray(x)), FUNCTIONS[name](np, x))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_compiled_functions_match_numpy(name):
    compiled = lm.compile(lambda x: FUNCTIONS[name](lm, x))
    for x in inputs():
        assert_same(compiled(x), FUNCTIONS[name](np, x))


def test_a_new_value_compiles_nothing_within_a_bucket_and_is_never_cut(monkeypatch):
    built, build = [], staged.build_program
    monkeypatch.setattr(staged, "build_program", lambda *x: built.append(x) or build(*x))
    compiled = lm.compile(lambda x: lm.arange(lm.read_size(lm.sum(x))) * 2)
    for total, programs in ((17, 2), (256, 2), (100, 2), (100_000, 3), (70_000, 3)):
        assert_same(compiled(np.array([total - 3, 3])), np.arange(total) * 2)
        assert len(built) == programs


def test_sizes_that_differ_or_are_out_of_range_are_errors_that_change_no_state():
    calls = lm.State(np.zeros((), np.int32))

    @lm.compile
    def add(x, limit):
        calls.value += 1
        return (x[x > 0] + x[x < 0])[: lm.read_size(limit, max=9)]

    assert_same(add(np.float32([1, -3, 2, -5]), np.int64(9)), np.float32([-2, -3]))
    with pytest.raises(ShapeError, match=r"cannot broadcast.*test_data_sizes\.py"):
        add(np.float32([1, -3, 2, 5]), np.int64(9))
    for limit in (-1, 10):
        with pytest.raises(ShapeError, match=f"is {limit}, outside 0 to 9"):
            add(np.float32([1, -3, 2, -5]), np.int64(limit))
    assert int(calls.value) == 1


def test_bad_counts_and_masks_are_refused():
    compiled = lm.compile(lm.repeat, device="reference")
    for counts in ([2, -1], [2**62, 2**62]):
        with pytest.raises(ShapeError, match="outside 0 to"):
            compiled(np.ones(2), np.array(counts))
    with pytest.raises(IndexError, match="an empty axis is indexed"):
        lm.compile(lambda x, i: x[x > 0][i])(-np.ones(2), np.array([0]))
    with pytest.raises(ShapeError, match="a mask of shape"):
        lm.ones((3, 2))[np.array([True, False])]
    with pytest.raises(ShapeError, match="one example of a vmap"):
        lm.vmap(lambda x: x[x > 0].sum())(np.ones((2, 3)))


def test_python_cannot_test_a_size():
    for test in (lambda n: n == 0, lambda n: n != 2, lambda n: n > 0, lambda n: (n,) == (1,)):
        with pytest.raises(ShapeError, match="Python cannot test it"):
            lm.compile(lambda x, test=test: x * test(x[x > 0].size))(np.ones(3))


def test_gradients_pass_through_a_stepped_slice_that_may_be_empty():
    gradient = lm.compile(train.grad(lambda x: x[x > 0][1::2].sum()), device="reference")
    for x in inputs():
        expected = np.zeros(x.size)
        expected[np.flatnonzero(x > 0)[1::2]] = 1
        assert_same(gradient(x), expected.reshape(x.shape))


def test_writing_one_value_through_a_mask_needs_no_size():
    x = inputs()[0]
    assert not lm.graph.trace(lambda x: x.at[x > 0].set(1), x).data_sizes
    assert_same(lm.asarray(x).at[x > 0].set(1), np.where(x > 0, 1, x))
    doubled = lm.compile(lambda x: x.at[x > 0].add(x[x > 0]), device="reference")
    assert_same(doubled(x), np.where(x > 0, 2 * x, x))


def test_gradients_pass_through_a_mask():
    gradient = train.grad(lambda x: lm.sum(x[x > 0] ** 2))
    for x in inputs():
        assert_same(lm.compile(gradient, device="reference")(x), 2 * np.maximum(x, 0))
        assert_same(gradient(x), 2 * np.maximum(x, 0))


def test_a_report_a_timeline_and_a_search_cover_every_stage():
    compiled, x = lm.compile(lambda x: lm.exp(x[x > 0])), inputs()[0]
    compiled.tune(0.05, x)
    report = compiled.report(x)
    assert "data_size0 = " in str(report.graph)
    assert "exp" in report.html()
    last = max(span.kernel for span in compiled.timeline(x))
    assert last == sum(kernel.phases for kernel in report.kernels) - 1


def test_a_file_keeps_data_sizes_and_other_formats_refuse_them(tmp_path):
    compiled = lm.compile(lambda x: FUNCTIONS["twice"](lm, x), dynamic={0: {0: lm.Dim("n", 99)}})
    lm.export(compiled, tmp_path / "f.lumora", inputs()[0])
    loaded = lm.load(tmp_path / "f.lumora", device="reference")
    assert loaded.outputs["output"].shape == (None,)
    for x in inputs(40):
        assert_same(loaded(x), FUNCTIONS["twice"](np, x))
    with pytest.raises(ShapeError, match="cannot hold a size that depends on the data"):
        lm.export(compiled, tmp_path / "f.mlir", inputs()[0])
    with pytest.raises(ShapeError, match="depends on the data of all rows"):
        lm.export(compiled, tmp_path / "g.lumora", inputs()[0], batch="n")


def test_suppression_keeps_the_best_of_overlapping_boxes():
    boxes = np.float32([[0, 0, 10, 10], [1, 1, 11, 11], [20, 20, 30, 30], [10, 10, 0, 0]])
    scores = np.float32([0.5, 0.9, 0.7, 0.1])
    # The first two have an intersection over union of 81 / 119.
    for threshold, expected in ((0.6, [1, 2]), (0.7, [1, 2, 0])):
        assert nn.non_max_suppression(boxes, scores, threshold)[0].tolist() == expected
