"""The linear algebra extension, against NumPy."""

import numpy as np
import pytest
import torch
from support.cases import assert_matches, check_eagerly, like_numpy, sample

import lumora as lm
from lumora import linalg

PRECISIONS = [lm.float32, lm.float64]


def awkward(rows, columns, dtype):
    """A batch: plain, of low rank, of rank one, zero, tiny, huge, graded, and with equal values."""
    plain = sample((rows, columns), lm.float64)
    low = sample((rows, 2), lm.float64, 1) @ sample((2, columns), lm.float64, 2)
    extreme = float(np.finfo(dtype).max) ** 0.9
    graded = plain * np.geomspace(1e-9, 1e9, rows)[:, None]
    u, _, vh = np.linalg.svd(plain, full_matrices=False)
    kinds = [plain, low, plain * 0 + 1, plain * 0, plain / extreme, plain * extreme, graded, u @ vh]
    return np.stack(kinds).astype(dtype)


def assert_close(actual, expected, x, ulps=32):
    """Within `ulps` of the largest element of each matrix of `x`."""
    scale = np.abs(x).max((-2, -1), initial=np.finfo(x.dtype).tiny).astype(float)
    errors = np.abs(np.asarray(actual, float) - expected)
    assert np.shape(actual) == np.shape(expected)
    assert (ulps * np.finfo(x.dtype).eps >= errors.T / scale.T).all()


def assert_orthonormal(columns):
    q = np.asarray(columns)
    products = q.mT.astype(float) @ q
    assert_matches(
        products.astype(q.dtype), np.eye(q.shape[-1], dtype=q.dtype) + 0 * q.mT @ q, 16, 1
    )


@pytest.mark.parametrize("dtype", PRECISIONS)
@pytest.mark.parametrize("shape", [(1, 1), (7, 5), (3, 6)])
def test_qr_and_svd(shape, dtype):
    x, size = awkward(*shape, dtype), min(shape)
    for mode in ("reduced", "complete"):
        q, r = linalg.qr(x, mode=mode)
        assert_orthonormal(q)
        assert_close(q @ r, x, x)
        assert_close(r[0], np.linalg.qr(x[0], mode).R, x[0])
    u, values, vh = linalg.svd(x)
    assert (u.shape[-1], vh.shape[-2]) == shape
    assert_orthonormal(u)
    assert_orthonormal(vh)
    assert_close(u[..., :size] * values[:, None] @ vh[:, :size], x, x)
    assert_close(values, np.linalg.svdvals(x), x, 64)


@pytest.mark.parametrize("dtype", PRECISIONS)
@pytest.mark.parametrize("size", [1, 2, 6])
def test_eigh(size, dtype):
    x = awkward(size, size, dtype)
    x[1], x[7] = x[1] @ x[1].T, x[7] * (-1) ** np.arange(size) @ x[7].T
    values, vectors = linalg.eigh(x)
    assert_orthonormal(vectors)
    assert_close(lm.tril(vectors * values[:, None] @ vectors.mT), np.tril(x), np.tril(x))
    assert_close(values, np.linalg.eigvalsh(x), x, 64)
    assert_matches(linalg.eigvalsh(x), values)


def test_repeated_eigenvalues_converge():
    basis = np.linalg.qr(sample((15, 15), lm.float64)).Q
    x = basis * (np.arange(15) % 3 - 1) @ basis.T
    values, vectors = linalg.eigh(x)
    assert_close(vectors * values @ vectors.T, x, x, 12)


def test_rank_and_pseudo_inverse():
    x = awkward(3, 5, lm.float64)
    assert_matches(linalg.matrix_rank(x), np.linalg.matrix_rank(x))
    rtol = np.geomspace(0.5, 1e-3, len(x))
    assert_matches(linalg.matrix_rank(x, rtol=rtol), np.linalg.matrix_rank(x, rtol=rtol))
    for given in (None, rtol):
        expected = np.linalg.pinv(x, rtol=given)
        assert_close(linalg.pinv(x, rtol=given)[:6], expected[:6], expected[:6])


@pytest.mark.parametrize("dtype", PRECISIONS)
def test_elimination(dtype):
    x = awkward(6, 6, dtype)[[0, 4, 5, 7]]
    x[:, 0, 0] = 0
    inverse = np.linalg.inv(x)
    assert_close(linalg.inv(x), inverse, inverse, 128)
    for right in (sample(6, dtype), sample((2, 1, 6, 3), dtype)):
        assert_matches(linalg.solve(x[::3], right), np.linalg.solve(x[::3], right), 256, 1)
    for actual, expected in zip(linalg.slogdet(x), np.linalg.slogdet(x), strict=True):
        assert_matches(actual, expected, 32, 1)
    assert_matches(linalg.det(x[::3]), np.linalg.det(x[::3]), 32)
    definite = x[::3] @ x[::3].mT + np.eye(6, dtype=dtype)
    factor = np.linalg.cholesky(definite)
    assert_close(linalg.cholesky(np.tril(definite)), factor, factor)
    assert_close(linalg.cholesky(np.triu(definite), upper=True), factor.mT, factor)


def test_singular_and_extreme_matrices():
    singular = [[0, 1, 2], [0, 2, 4], [0, 5, 1]]
    assert_matches(linalg.det(singular), np.float32(0))
    assert [x.item() for x in linalg.slogdet(singular)] == [0, -np.inf]
    assert not lm.isfinite(linalg.inv(singular)).all()
    assert lm.isnan(linalg.cholesky([[1, 2], [2, 1]])).any()
    assert lm.isnan(linalg.svdvals([[1, np.nan], [2, 1]])).all()
    graded = np.diag(np.float32([1e30, -1e30, 1e-30, 3e-30]))
    assert linalg.det(graded).item() == pytest.approx(-3, rel=1e-4)
    assert linalg.vector_norm([3e30, 4e30]).item() == pytest.approx(5e30)
    assert linalg.vector_norm([3e-30, 4e-30], ord=3).item() == pytest.approx(
        91 ** (1 / 3) * 1e-30, abs=0, rel=1e-5
    )
    assert linalg.vector_norm([np.inf, 1]).item() == np.inf


@pytest.mark.parametrize("shape", [(0, 0), (2, 0, 0), (0, 2, 2), (3, 0), (0, 3)])
def test_empty_matrices(shape):
    names = ["qr", "svd", "svdvals", "pinv", "diagonal", "trace", "matrix_norm"]
    if shape[-1] == shape[-2]:
        names += ["cholesky", "det", "slogdet", "inv", "eigh"]
    for name in names:
        results = [getattr(xp, name)(np.zeros(shape)) for xp in (linalg, np.linalg)]
        for actual, expected in zip(
            *(r if isinstance(r, tuple) else [r] for r in results), strict=True
        ):
            assert_matches(actual, expected, name=name)


def check(name, *arrays, ulps=0, **settings):
    def formula(xp, *given):
        return getattr(xp.linalg, name)(*given, **settings)

    check_eagerly(like_numpy(f"{name} {settings}", formula, *arrays, ulps=ulps, scale=1))


def test_norms():
    x = sample((2, 3, 4)).round(1)
    for order in (0, 1, 2, 3, 0.5, -1, -2, np.inf, -np.inf):
        for settings in ({}, {"axis": 1, "keepdims": True}, {"axis": (2, 0)}):
            check("vector_norm", x, ulps=16, ord=order, **settings)
    for order in ("fro", "nuc", 1, 2, np.inf, -1, -2, -np.inf):
        check("matrix_norm", x, ulps=16, ord=order, keepdims=order == 1)


def test_elements_and_powers():
    x = sample((2, 3, 4), lm.int8)
    for offset in range(-4, 6):
        check("diagonal", x, offset=offset)
        check("trace", x, offset=offset)
    check("outer", x[0, 0], sample(5))
    check("cross", x, sample((3, 1)), ulps=64, axis=-2)
    whole = x[..., :3].astype(np.int64)
    for n in (0, 1, 2, 5):
        assert_matches(linalg.matrix_power(whole, n), np.linalg.matrix_power(whole, n))
    assert_matches(
        linalg.matrix_power(whole / 99, -3), np.linalg.matrix_power(whole / 99, -3), 4096
    )


def test_halves_are_computed_in_float32():
    x = (np.eye(3) * 300 + 100).astype(np.float16)
    assert_matches(linalg.svdvals(x), np.float16([600, 300, 300]))
    assert_matches(linalg.inv(x), np.linalg.inv(x.astype(float)).astype(np.float16), 1)


def test_compiled():
    x = sample((2, 5, 5))
    assert_matches(lm.compile(linalg.det)(x), np.linalg.det(x), 64)


def test_a_symbolic_batch():
    @lm.compile(device="reference", dynamic={"x": {0: lm.Dim("batch", 8, buckets=())}})
    def program(x):
        return linalg.slogdet(x).logabsdet, linalg.svdvals(x)

    for batch in (1, 3):
        x = sample((batch, 4, 4))
        logarithms, values = program(x)
        assert_matches(logarithms, np.linalg.slogdet(x).logabsdet, 64, 1)
        assert_close(values, np.linalg.svdvals(x), x)


X = sample((2, 3))
DYNAMIC = {"device": "reference", "dynamic": {0: {0: lm.Dim("n", 8, buckets=())}}}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: linalg.inv(X), "needs square matrices"),
        (lambda: linalg.svd(X[0]), "needs matrices"),
        (lambda: linalg.solve(X[:, :2], X[0]), "does not fit"),
        (lambda: linalg.qr(X, mode="raw"), "reduced or complete"),
        (lambda: linalg.cross(X, X, axis=0), "3 elements"),
        (lambda: linalg.outer(X, X), "two vectors"),
        (lambda: linalg.matrix_norm(X, ord=3), "ord is one of"),
        (lambda: linalg.vector_norm(X, ord="fro"), "ord cannot be"),
        (lambda: linalg.matrix_power(X[:, :2], 0.5), "needs an integer"),
        (lambda: lm.compile(linalg.qr, **DYNAMIC)(X), "only the leading axes"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(lm.LumoraError, match=message):
        call()


@pytest.mark.parametrize("shape", [(2, 4, 4), (5, 3), (3, 5)])
def test_packed_factors_are_lapacks(shape):
    x, y = sample(shape, lm.float64), sample((*shape[:-1], 2), lm.float64, 1)
    lu, pivots = torch.linalg.lu_factor(torch.tensor(x))
    packed = torch.geqrf(torch.tensor(x))
    product = torch.ormqr(*packed, torch.tensor(y), transpose=True)
    ours = linalg.geqrf(x)
    found = *linalg.lu_factor(x), *ours, linalg.ormqr(*ours, y, transpose=True)
    for actual, expected in zip(found, (lu, pivots - 1, *packed, product), strict=True):
        np.testing.assert_allclose(actual, expected.numpy(), rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("upper", [False, True])
def test_a_triangular_solve_reads_one_triangle(upper):
    x, b = sample((4, 4), lm.float64), sample((2, 4, 3), lm.float64, 1)
    strict = np.triu(x, 1) if upper else np.tril(x, -1)
    for unit, diagonal in ((False, np.diag(np.diag(x))), (True, np.eye(4))):
        found = linalg.solve_triangular(x, b, upper=upper, unit_diagonal=unit)
        np.testing.assert_allclose(found, np.linalg.solve(strict + diagonal, b), rtol=1e-11)
