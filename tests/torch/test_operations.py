"""The rules for ATen operations that no architecture reaches, against eager PyTorch."""

import pytest
import torch
from torch.nn import functional as F  # noqa: N812
from torch.testing import assert_close

MODES = ("sum", "mean", "max")


def compiled(function):
    options = {"device": "reference"}
    return torch.compile(function, backend="lumora", fullgraph=True, options=options)


def test_indexing_padding_and_order_statistics():
    def function(x, index):
        return {
            "gather": x.gather(1, index),
            "grid": x[None][:, index[0, :, None] % 2 - 1, index[1]],
            "pairs": x[index[0] % 2, index[1]],
            "scatter": x.scatter_reduce(1, index, x, "amax", include_self=False),
            "pad and crop": F.pad(x, (2, -1, -1, 1), value=7),
            "slices": (x[-9:, -3::2] + 1, x[3:1] + 1, x.slice_scatter(x[:, :2], 1, -2)),
            "scatter of booleans": (x > 0).scatter_reduce(1, index, x < 1, "prod"),
            "masked write": x.index_put((x > 0,), x[0, 0]),
            "masked_scatter": x.masked_scatter(x > 0, x.flip(0)),
            "searchsorted": torch.searchsorted(x.sort().values, x, right=True, out_int32=True),
            "bucketize": torch.bucketize(x, torch.arange(-1.0, 2), out_int32=True),
            "kthvalue": tuple(x.kthvalue(2, dim=0)),
            "median": tuple(x.median(dim=-1)),
        }

    inputs = torch.randn(4, 5), torch.tensor([[4, 0], [1, 1], [2, 3]])
    assert_close(compiled(function)(*inputs), function(*inputs), rtol=0, atol=0)


def test_embedding_bags_and_their_gradients():
    index, offsets = torch.tensor([2, 0, 2, 1, 3]), torch.tensor([0, 1, 1])

    def function(table, weights):
        bags = [F.embedding_bag(index, table, offsets, mode=x, padding_idx=3) for x in MODES]
        weighted = F.embedding_bag(index, table, offsets, mode="sum", per_sample_weights=weights)
        return torch.stack([*bags, weighted])

    assert_same_results_and_gradients(function, torch.randn(4, 3), torch.randn(5))


def assert_same_results_and_gradients(function, *inputs):
    inputs, found = [x.requires_grad_() for x in inputs], []
    for run in (compiled(function), function):
        with torch.enable_grad():
            y = run(*inputs)
            cotangent = torch.linspace(-1, 2, y.numel()).reshape(y.shape)
            found.append((y, torch.autograd.grad(y, inputs, cotangent)))
    assert_close(*found)


@pytest.mark.parametrize("has_mask", [False, True])
def test_grouped_query_attention_and_its_gradients(has_mask):
    mask = torch.randn(2, 1, 3, 5).masked_fill(torch.rand(2, 1, 3, 5) < 0.3, -torch.inf)
    mask[0, 0, 1] = -torch.inf
    settings = {"attn_mask": mask} if has_mask else {"is_causal": True}

    def function(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, scale=0.3, enable_gqa=True, **settings)

    assert_same_results_and_gradients(
        function, torch.randn(2, 6, 3, 8), *torch.randn(2, 2, 2, 5, 8)
    )


def test_a_nan_key_shows_through_a_mask():
    q, k, v = torch.randn(3, 1, 1, 4, 8)
    k[:, :, 3], mask = torch.nan, torch.tensor([[True, True, True, False]])
    assert F.scaled_dot_product_attention(q, k, v, mask).isnan().all()
    assert compiled(F.scaled_dot_product_attention)(q, k, v, mask).isnan().all()


def test_shifts():
    def function(x):
        y = x.clone()
        y >>= 1
        return x >> 2, x << 2, x.to(torch.uint8) << 2, 1 << x.abs(), y

    x = torch.arange(-9, 9)
    assert_close(compiled(function)(x), function(x))


LINEAR_ALGEBRA = {
    "solve": lambda a, b: torch.linalg.solve(a, b),
    "solve from the right": lambda a, b: torch.linalg.solve(a, b.mT, left=False),
    "logdet": lambda a, b: torch.logdet(a @ a.mT) + torch.linalg.det(a) * b.sum(),
    "det of a transpose": lambda a, b: torch.linalg.slogdet(a.mT)[1] * a.mT.det() * b.sum(),
    "cholesky": lambda a, b: torch.cholesky_solve(b, torch.linalg.cholesky(a @ a.mT)),
    "qr": lambda a, b: a @ torch.linalg.qr(b).Q,
    "svd": lambda a, b: a @ torch.linalg.svd(b, full_matrices=False).U.square(),
    "eigh": lambda a, b: torch.linalg.eigh(a + a.mT).eigenvectors.square() @ b,
    "pinv": lambda a, b: torch.linalg.pinv(b) @ a,
    "matrix_exp": lambda a, b: torch.linalg.matrix_exp(a) @ b,
}


@pytest.mark.parametrize("name", LINEAR_ALGEBRA)
def test_linear_algebra_and_its_gradients(name):
    a, b = torch.randn(2, 4, 4, dtype=torch.float64), torch.randn(2, 4, 3, dtype=torch.float64)
    assert_same_results_and_gradients(LINEAR_ALGEBRA[name], a, b)


def test_a_singular_matrix_is_reported_as_lapack_does():
    def statuses(x):
        functions = torch.linalg.inv_ex, torch.linalg.cholesky_ex, torch.linalg.lu_factor_ex
        return [function(x).info for function in functions]

    x = torch.diag_embed(torch.tensor([[1.0, 2, 3], [1, 0, 3], [1, 2, 0]]))
    assert_close(compiled(statuses)(x), statuses(x))
    with pytest.raises(RuntimeError, match="singular"):
        compiled(lambda x: torch.linalg.solve(x, x))(x)
    with pytest.raises(RuntimeError, match="singular"):
        compiled(lambda x: torch.linalg.inv_ex(x, check_errors=True))(x)


def test_special_functions_over_a_wide_range():
    def function(x, p):
        special = torch.special
        return {
            "bessel": [f(x) for f in (special.i0, special.i0e, special.i1, special.i1e)],
            "erfcx": special.erfcx(x),
            "ndtri": special.ndtri(p),
            "zeta": special.zeta(x.abs()[:, None] + 1, x.abs()[::7]),
            "polygamma": [special.polygamma(n, x[x.shape[0] // 2 - 20 :]) for n in (2, 3)],
            "frexp": tuple(torch.frexp(torch.cat([x, p]))),
        }

    sizes = torch.logspace(-3, 2.5, 40, dtype=torch.float64)
    x, tails = torch.cat([-sizes.flip(0), sizes]), 10**-sizes
    p = torch.cat([tails, 1 - tails, x.new_tensor([0, 1, -1, 2])])
    assert_close(compiled(function)(x, p), function(x, p), rtol=1e-12, atol=0, equal_nan=True)


@pytest.mark.parametrize("length", [1, 8, 9])
def test_windows(length):
    def function(x):
        windows = torch.bartlett_window, torch.blackman_window, torch.hamming_window
        windows += torch.kaiser_window, lambda *args: torch.hamming_window(*args, 0.6, 0.3)
        return [x * window(length, periodic) for window in windows for periodic in (False, True)]

    assert_close(compiled(function)(torch.ones(length)), function(torch.ones(length)))


def test_whole_tensors_of_truth_values():
    def function(x):
        return [
            y
            for flags in (x > 0, x > 5, x < 5)
            for y in (flags._is_all_true(), flags._is_any_true())
        ]

    assert_close(compiled(function)(torch.arange(3)), function(torch.arange(3)))
