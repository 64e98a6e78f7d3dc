"""A call that is like an earlier one skips most checks. It must still give what NumPy does."""

import logging
import resource
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import lumora as lm
from lumora.runtime import compiled as compiled_module

X = np.arange(12, dtype=np.float32).reshape(3, 4)


def test_only_a_new_kind_of_call_works_out_its_signature(monkeypatch):
    bound, arguments = [], compiled_module.CallArguments
    monkeypatch.setattr(
        compiled_module, "CallArguments", lambda *x: bound.append(x) or arguments(*x)
    )
    function = lm.compile(lambda tree, scale: tree["x"][0] * scale)
    y = function({"x": [X]}, 2.0)
    assert_array_equal(function({"x": [y]}, 3.0), X * 6)
    assert len(bound) == 1


def test_a_new_size_within_a_bucket_is_checked_without_a_new_signature(monkeypatch):
    bound, arguments = [], compiled_module.CallArguments
    monkeypatch.setattr(
        compiled_module, "CallArguments", lambda *x: bound.append(x) or arguments(*x)
    )
    n, m = lm.Dim("n", max=9, buckets=(1, 4)), lm.Dim("m", max=9, buckets=())
    dynamic = {"a": {0: n}, "b": {0: n}, "c": {0: m}}
    function = lm.compile(lambda a, b, c: a + b + c[2], dynamic=dynamic, device="reference")
    for rows, length in [(3, 3), (1, 5), (9, 9), (2, 4), (1, 3), (5, 6), (4, 9)]:
        a, c = np.ones((rows, 2)), np.arange(length, dtype=float)
        assert_array_equal(function(a, a, c), a + 3)
    assert len(bound) == 3
    for shapes, phrase in [
        (((2, 2), (3, 2), 3), "both 2 and 3"),
        (((10, 2), (10, 2), 3), "allows 1 to 9"),
        (((2, 2), (2, 2), 2), "with sizes"),
        (((2, 2), (2, 3), 3), "broadcast"),
    ]:
        with pytest.raises(lm.LumoraError, match=phrase):
            function(*map(np.ones, shapes))


def test_a_repeated_call_takes_any_layout():
    function = lm.compile(lambda x: x + 1)
    unaligned = np.frombuffer(b"0" + X.tobytes(), np.float32, offset=1).reshape(3, 4)
    others = X[::-1], np.asfortranarray(X), unaligned, X.astype(">f4"), np.ma.array(X)
    for x in (X, *others, np.broadcast_to(X[0], (3, 4)), lm.asarray(X.T.copy()).T) * 2:
        assert_array_equal(function(x), np.asarray(x) + 1)


def test_calls_that_differ_are_not_confused():
    def function(a, b=0, *rest, c=0, **more):
        return lm.asarray(a[0] if isinstance(a, list) else a) - 2 * b + 4 * c + 8 * more.get("d", 0)

    compiled, y, z = lm.compile(function, device="reference"), X + 20, X * X
    calls = [((X, y), {}), ((), {"b": X, "a": y}), ((), {"a": X, "b": y}), ((X,), {"c": y})]
    calls += [((X,), {"d": y, "c": z}), ((X,), {"c": y, "d": z}), (([X, y],), {}), (([X], y), {})]
    calls += [((X, 1), {}), ((X, 2), {}), ((X.astype(np.int32), 2), {}), ((X.T, 2), {})]
    for args, kwargs in calls * 2:
        found, expected = compiled(*args, **kwargs), function(*args, **kwargs)
        assert_array_equal(np.asarray(found), np.asarray(expected), strict=True)


def test_dynamic_sizes_are_read_at_each_call(monkeypatch):
    monkeypatch.setattr(compiled_module, "MAX_REMEMBERED_CALLS", 3)
    dynamic = {"x": {0: lm.Dim("rows", 8, ())}, "n": lm.Dim("n", 8, ())}
    function = lm.compile(lambda x, n: x[:, :1] + lm.arange(n), dynamic=dynamic)
    for rows, n in [(2, 3), (3, 3), (2, 4), (2, np.int64(5)), (2, np.int64(6)), (1, 2)] * 2:
        assert_array_equal(function(X[:rows], n), X[:rows, :1] + np.arange(n))
    assert len(function._dispatcher._remembered) <= 3


def test_threads_may_call_at_different_sizes():
    function = lm.compile(lambda x: x + 1, dynamic={"x": {0: lm.Dim("n", 64, ())}})

    def call_many_times(n):
        x = np.full(n, n, np.float32)
        return all(np.array_equal(function(x), x + 1) for _ in range(200))

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(call_many_times, (3, 17, 40, 64)))


@pytest.fixture(scope="module")
def fill():
    return lm.compile(lambda value: lm.zeros(10 << 20, dtype=lm.float32) + value)


def test_a_large_result_reuses_freed_pages(fill):
    for value in (0.0, 1.0, 2.0):
        result = fill(value)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    for value in range(10):
        result = fill(float(value))
    # Fresh memory would fault at least 200 times, even on huge pages.
    assert resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before < 100
    assert np.asarray(result)[-1] == 9


@pytest.mark.parametrize(
    "keep",
    [lambda y: y[:4], lambda y: np.asarray(y)[:8][:4], lambda y: np.from_dlpack(y)[:4]],
    ids=["tensor", "view", "dlpack"],
)
def test_pages_are_not_reused_while_anything_refers_to_them(fill, keep):
    kept = keep(fill(1.0))
    fill(2.0), fill(3.0)
    assert_array_equal(kept, np.ones(4))


def test_an_object_whose_attributes_change_is_traced_again():
    class Config:
        __slots__ = ("inner", "scale")

    class Model:
        def __init__(self):
            self.config, self.logger, self.traces = Config(), logging.getLogger(__name__), 0
            self.config.scale, self.config.inner = 2, SimpleNamespace(shifts=[0.5], owner=self)
            self.weight = np.ones(4, np.float32)

        def apply(self, x):
            return x * self.config.scale * self.weight + sum(self.config.inner.shifts)

    def traced(x, model):
        model.traces += 1
        return model.apply(x)

    model, function, method = Model(), lm.compile(traced), lm.compile(lambda x, f: f(x))
    changes = [
        lambda: None,
        lambda: setattr(model.config, "scale", 3),
        lambda: model.config.inner.shifts.append(1),
        lambda: setattr(model, "weight", X[1]),
    ]
    for traces, change in enumerate(changes, 1):
        change()
        for _ in range(3):
            assert_array_equal(function(X, model), model.apply(X))
            assert_array_equal(method(X, model.apply), model.apply(X))
        assert model.traces == traces
