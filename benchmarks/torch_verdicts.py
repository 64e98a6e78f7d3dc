"""Holds a sample's results against eager PyTorch's.

A sample passes within the tolerance that PyTorch's table declares for float32 on the CPU, or else
that of `assert_close`. It also passes, and is counted apart, if its distance from eager's float64
result is within that tolerance plus three times eager's own largest error in float32. SVDs and
eigenvectors are compared by their values, their product and their orthogonality. Random samples
are held only to shapes, types, finiteness and their distribution's bounds.
"""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.testing import assert_close

from torch_samples import Sample

UNINITIALISED = re.compile(r"(new_)?empty.*")
# For each random operation with bounds: the least and the greatest value, from its arguments.
# The table's `rand_like` is missing, since it calls `randn_like`.
RANGES: dict[str, Callable[..., tuple[Any, Any]]] = {
    "bernoulli": lambda p: (p.floor(), p.ceil()),
    "exponential": lambda *_: (0, torch.inf),
    "geometric": lambda *_: (1, torch.inf),
    "log_normal": lambda *_: (0, torch.inf),
    "multinomial": lambda x, *_, **__: (0, x.shape[-1] - 1),
    "randint": lambda *args, **_: ([0, *args][-3], args[-2] - 1),
    "randint_like": lambda x, *args, **_: ([0, *args][-2], args[-1] - 1),
    "uniform": lambda x, low=0, high=1: (low, high),
}
# As in PyTorch's benchmarks of compilers, the error from float64 may be this many times eager's.
ERROR_RATIO = 3


class OutOfScopeError(Exception):
    """The sample is not one that is counted."""


class Expected(NamedTuple):
    values: list[Any]
    is_random: bool


def _require_real_and_dense(values: list[Any]) -> None:
    for x in filter(torch.is_tensor, values):
        if x.is_complex() or x.layout != torch.strided:
            raise OutOfScopeError("a complex or sparse argument or result")


def eager_result(sample: Sample) -> Expected:
    _require_real_and_dense(sample.tensors)
    state = torch.get_rng_state()
    try:
        values = sample.evaluate(sample.function)
    except Exception as error:
        raise OutOfScopeError(f"eager PyTorch raises in {sample.entry}") from error
    _require_real_and_dense(values)
    return Expected(values, not torch.equal(state, torch.get_rng_state()))


def judge(sample: Sample, found: list[Any], expected: Expected) -> str:
    """Says how the results passed, or raises an `AssertionError`."""
    assert [*map(_form, found)] == [*map(_form, expected.values)], "shapes or types differ"
    if UNINITIALISED.fullmatch(sample.entry):
        return "uninitialised: by shape and type"
    canonical = FACTORISATIONS.get(sample.entry)
    if canonical and not (expected.is_random and _varies(sample, expected.values, canonical)):
        return _compare(sample, found, expected.values, canonical) + ", up to signs"
    if expected.is_random:
        _check_range(sample, found, expected.values)
        return "random: by shape, type and range"
    return _compare(sample, found, expected.values, lambda *values: list(values))


def _form(x: Any) -> Any:
    return (x.shape, x.dtype) if torch.is_tensor(x) else type(x)


def _varies(sample: Sample, expected: list[Any], canonical: Any) -> bool:
    """Whether a randomised factorisation depends on its draws, as it does below the full rank."""
    pairs = zip(canonical(*sample.evaluate(sample.function)), canonical(*expected), strict=True)
    return not all(torch.allclose(x, y, *sample.tolerance) for x, y in pairs)


def _check_range(sample: Sample, found: list[Any], expected: list[Any]) -> None:
    for x, y in zip(found, expected, strict=True):
        assert not torch.is_tensor(x) or x.isfinite().all() or not y.isfinite().all(), "not finite"
    if bounds := RANGES.get(sample.entry):
        low, high = bounds(sample.given.input, *sample.given.args, **sample.given.kwargs)
        assert ((low <= found[0]) & (found[0] <= high)).all(), "outside its range"


def _compare(sample: Sample, found: list[Any], expected: list[Any], canonical: Any) -> str:
    how, exact = "within the tolerance of eager", None
    for i, (x, y) in enumerate(zip(canonical(*found), canonical(*expected), strict=True)):
        if x is None:
            continue
        is_float32 = getattr(x, "dtype", None) == torch.float32
        tolerance = dict(zip(("rtol", "atol"), sample.tolerance, strict=True)) if is_float32 else {}
        try:
            assert_close(x, y, equal_nan=True, **tolerance)
        except AssertionError as error:
            exact = exact or canonical(*sample.evaluate(sample.function, torch.float64))
            if not (is_float32 and _is_as_accurate(x, y, exact[i], *sample.tolerance)):
                raise AssertionError(f"result {i}: {error}") from None
            how = "as near to float64 as eager is"
    return how


def _is_as_accurate(x: Any, eager: Any, exact: Any, rtol: float, atol: float) -> bool:
    """Where eager's own rounding exceeds the tolerance, no other order of sums can match it."""
    eager_error = (eager - exact).abs().nan_to_num(0, 0).max().item()
    atol += ERROR_RATIO * eager_error
    return torch.allclose(x.double(), exact.double(), rtol, atol, equal_nan=True)


def _svd(u: Any, values: Any, vh: Any, *rest: Any) -> list[Any]:
    """What every SVD of a matrix has in common: the values, the product, and orthonormal bases."""
    rank = values.shape[-1]
    product = (u[..., :rank] * values[..., None, :]) @ vh[..., :rank, :]
    return [values, product, u.mT @ u, vh @ vh.mT, *rest]


def _eigh(values: Any, vectors: Any, *rest: Any) -> list[Any]:
    return [values, (vectors * values[..., None, :]) @ vectors.mT, vectors.mT @ vectors, *rest]


FACTORISATIONS: dict[str, Callable[..., list[Any]]] = {
    "linalg.eigh": _eigh,
    "linalg.svd": _svd,
    **dict.fromkeys(
        ["svd", "svd_lowrank", "pca_lowrank"], lambda u, s, v, *rest: _svd(u, s, v.mT, *rest)
    ),
}
