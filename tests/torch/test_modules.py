"""The modules of `torch.nn` that take other paths in inference, or that PyTorch traces oddly."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import lumora as lm

PADDING = torch.arange(5) >= torch.tensor([[5], [3]])
CAUSAL = nn.Transformer.generate_square_subsequent_mask(5)
layer = partial(nn.TransformerEncoderLayer, 8, 2, 16, batch_first=True)
attention = partial(nn.MultiheadAttention, 8, 2, batch_first=True)


def encoder(**settings):
    return nn.TransformerEncoder(layer(), 2, **settings)


def compiled(model, device="reference", **settings):
    options = {"device": device}
    return torch.compile(model, backend="lumora", fullgraph=True, options=options, **settings)


def randomised(model):
    """Biases start at zero and norms at one, which would hide a mix-up of them."""
    for parameter in model.parameters():
        parameter.uniform_(-0.5, 0.5)
    return model.eval()


# Each has a constructor, the number of times that it takes the input, and its other arguments.
TRANSFORMERS = {
    "layer": (layer, 1, {}),
    "pre-norm layer": (
        partial(layer, norm_first=True, activation="gelu"),
        1,
        {"src_key_padding_mask": PADDING},
    ),
    "both masks": (layer, 1, {"src_mask": CAUSAL.isinf(), "src_key_padding_mask": PADDING}),
    "encoder with a mask and no hint": (encoder, 1, {"mask": CAUSAL}),
    "padded encoder": (
        partial(encoder, enable_nested_tensor=False),
        1,
        {"src_key_padding_mask": PADDING},
    ),
    "transformer": (
        partial(nn.Transformer, 8, 2, 1, 1, 16, batch_first=True),
        2,
        {"tgt_mask": CAUSAL},
    ),
    "attention": (attention, 3, {"key_padding_mask": PADDING}),
}


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_transformers_in_inference(name, tmp_path):
    build, count, masks = TRANSFORMERS[name]
    model, args = randomised(build()), [torch.randn(2, 5, 8)] * count
    expected = model(*args, **masks)
    assert_close(compiled(model)(*args, **masks), expected)
    lm.export(model, tmp_path / "m.lumora", *args, **masks)
    found = lm.load(tmp_path / "m.lumora", device="reference")(*args, **masks)
    assert_close(torch.utils._pytree.tree_map(torch.from_dlpack, found), expected)


def test_an_encoder_with_dynamic_sizes_and_padding():
    """Eager PyTorch drops the padded positions, and gives zeros there."""
    model = randomised(encoder())
    ours = compiled(model, "cpu", dynamic=True)
    for length in (5, 4):
        x, padding = torch.randn(2, length, 8), PADDING[:, :length].clone()
        found, expected = (run(x, src_key_padding_mask=padding) for run in (ours, model))
        assert_close(found[~padding], expected[~padding])


@pytest.mark.parametrize(("weights", "average"), [(False, True), (True, True), (True, False)])
def test_the_fast_path_of_attention(weights, average):
    model, (q, k, v) = randomised(attention()), torch.randn(3, 2, 5, 8)

    def function(q, k, v):
        projections = model.in_proj_weight, model.in_proj_bias, *model.out_proj.parameters()
        found = torch._native_multi_head_attention(
            q, k, v, 8, 2, *projections, PADDING, weights, average, 1
        )
        return found if weights else found[0]

    assert_close(compiled(function)(q, k, v), function(q, k, v))


def assert_same_gradients(model, *args):
    found = []
    for run in (compiled(model), model):
        with torch.enable_grad():
            results = torch.utils._pytree.tree_leaves(run(*args))
            loss = sum(y.sin().sum() for y in results)
            leaves = [x for x in (*model.parameters(), *args) if x.requires_grad]
            found.append((results, torch.autograd.grad(loss, leaves)))
    assert_close(*found)


@pytest.mark.parametrize("bias", [False, True])
def test_an_lstm_whose_input_needs_no_gradient(bias):
    model = nn.LSTM(3, 4, 2, bias=bias, batch_first=True, bidirectional=True)
    with torch._dynamo.config.patch(allow_rnn=True):
        assert_same_gradients(model, torch.randn(2, 5, 3))


def test_a_cell_without_a_batch():
    """Its result is a view of a tensor that was updated in place."""
    assert_same_gradients(nn.GRUCell(3, 4), torch.randn(3))


@pytest.mark.parametrize("rows", [0, slice(None)])
def test_labels_end_at_the_first_negative_one(rows):
    labels = torch.tensor([[1, -1, 0, 2], [3, 3, 0, -1]])[rows]
    scores = (torch.rand(labels.shape) / 2).requires_grad_()
    assert_same_gradients(nn.MultiLabelMarginLoss(reduction="none"), scores, labels)


def test_random_slopes_are_repeated_in_the_gradient():
    x = torch.linspace(-2, 1, 400).requires_grad_()
    with torch.enable_grad():
        y = compiled(nn.RReLU(0.2, 0.4))(x)
        (slopes,) = torch.autograd.grad(y.sum(), x)
    assert_close(y, x * slopes)
    assert (slopes[x > 0] == 1).all()
    assert 0.2 <= slopes[x < 0].min() < 0.22 and 0.38 < slopes[x < 0].max() <= 0.4


@pytest.mark.parametrize("dim", [0, 2])
def test_weight_norm(dim):
    model = nn.utils.parametrizations.weight_norm(nn.Conv1d(2, 3, 4), dim=dim)
    assert_same_gradients(model, torch.randn(2, 2, 6))
