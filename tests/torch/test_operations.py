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
