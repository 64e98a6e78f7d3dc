import numpy as np
import pytest
import torch
from support.cases import sample
from support.twins import assert_close, from_torch
from torch.nn import functional

import lumora as lm
from lumora import nn, train

KEY = lm.random.key(0)


def same(name, shape, *args, **settings):
    first = {"batch_first": True} if name in ("LSTM", "GRU") else {}
    ours, theirs = getattr(nn, name), getattr(torch.nn, name)
    return pytest.param(ours(*args, **settings), theirs(*args, **settings, **first), shape, id=name)


LAYERS = [
    same("Linear", (2, 5, 3), 3, 4),
    same("Linear", (3,), 3, 3, bias=False),
    same("Conv1d", (2, 4, 9), 4, 6, 3, stride=2, padding=1, groups=2),
    same("Conv2d", (2, 5, 4), 2, 3, (3, 1), padding="same", dilation=2, bias=False),
    same("Conv3d", (1, 2, 3, 4, 3), 2, 3, 2),
    same("ConvTranspose1d", (2, 4, 5), 4, 6, 3, stride=2, padding=1, output_padding=1, groups=2),
    same("ConvTranspose2d", (1, 2, 3, 4), 2, 3, (2, 3), stride=(2, 1)),
    same("ConvTranspose3d", (1, 2, 2, 3, 2), 2, 1, 2, bias=False),
    same("LayerNorm", (2, 3, 4), (3, 4)),
    same("LayerNorm", (2, 4), 4, bias=False, eps=0.1),
    same("RMSNorm", (2, 4), 4, eps=1e-3),
    same("GroupNorm", (2, 6, 3), 2, 6),
    same("LSTM", (2, 4, 3), 3, 2, 2, bidirectional=True),
    same("GRU", (4, 3), 3, 5),
    same("GRU", (2, 1, 3), 3, 3, bias=False),
]


def shuffled(module):
    """Norms start at one and zero, which would hide a parameter that is not used."""
    for seed, parameter in enumerate(module.parameters()):
        parameter.data = torch.from_numpy(sample(parameter.shape, seed=seed + 1) / 2)
    return from_torch(module.named_parameters())


def check_with_gradients(function, module, call, x):
    params, given = shuffled(module), torch.from_numpy(x).requires_grad_(x.dtype.kind == "f")
    result, pullback = train.vjp(lambda params: function(params, x), params)
    expected = call(given)
    assert_close(result, expected)
    weights = train.map_tree(lambda y: sample(y.shape, seed=9), result)
    outputs, seeds = (list(train.named_leaves(tree).values()) for tree in (expected, weights))
    torch.autograd.backward(outputs, [torch.from_numpy(seed) for seed in seeds])
    assert_close(pullback(weights)[0], {name: p.grad for name, p in module.named_parameters()})


@pytest.mark.parametrize(("layer", "module", "shape"), LAYERS)
def test_a_layer_and_its_gradients_match_pytorch(layer, module, shape):
    shapes = {name: x.shape for name, x in train.named_leaves(layer.init(KEY)).items()}
    assert shapes == {name: x.shape for name, x in module.named_parameters()}
    check_with_gradients(layer, module, module, sample(shape))


def test_repeated_rows_of_an_embedding_add_their_gradients():
    module = torch.nn.Embedding(5, 3)
    check_with_gradients(nn.Embedding(5, 3), module, module, np.array([[0, 4, 4], [2, 0, 4]]))


@pytest.mark.parametrize("dtype", [np.int8, np.int64])
def test_a_negative_id_is_not_counted_from_the_end(dtype):
    table = nn.Embedding(200, 3)
    with pytest.raises(IndexError):
        lm.compile(table)(table.init(KEY), np.array([0, -1], dtype))


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("Linear", (30, 500)),
        ("Embedding", (50, 60)),
        ("Conv2d", (4, 500, 2)),
        ("ConvTranspose1d", (4, 500, 2)),
        ("MultiheadAttention", (48, 2)),
        ("GRU", (8, 160)),
        ("LayerNorm", (5,)),
    ],
)
def test_parameters_start_as_in_pytorch(name, args):
    torch.manual_seed(0)
    ours = train.named_leaves(getattr(nn, name)(*args).init(KEY))
    for label, theirs in getattr(torch.nn, name)(*args).state_dict().items():
        x, spread = np.asarray(ours[label]), float(theirs.std())
        assert x.std() == pytest.approx(spread, rel=0.1), label
        assert x.mean() == pytest.approx(float(theirs.mean()), abs=spread / 4), label


def test_an_lstm_goes_on_from_its_state():
    layer, x = nn.LSTM(3, 4), sample((2, 5, 3))
    params = layer.init(KEY)
    outputs, state = layer(params, x)
    assert_close(layer(params, x[:, 2:], layer(params, x[:, :2])[1]), (outputs[:, 2:], state))


def test_attention_to_a_padded_memory_matches_pytorch():
    layer, module = nn.MultiheadAttention(6, 2), torch.nn.MultiheadAttention(6, 2, batch_first=True)
    memory, is_real = sample((2, 4, 6), seed=7), np.arange(4) < np.array([[4], [2]])
    keys, padding = torch.from_numpy(memory), torch.from_numpy(~is_real)
    check_with_gradients(
        lambda params, x: layer(params, x, memory, mask=is_real[:, None, None]),
        module,
        lambda x: module(x, keys, keys, key_padding_mask=padding)[0],
        sample((2, 3, 6)),
    )


@pytest.mark.parametrize("is_additive", [False, True])
def test_a_query_that_may_look_nowhere_gives_zeros_and_finite_gradients(is_additive):
    arrays = [sample((2, 3, 3), seed=seed) for seed in range(3)]
    mask = np.array([[1, 0, 1], [0, 0, 0], [1, 1, 0]], bool)
    mask = np.where(mask, sample((3, 3)), -np.inf) if is_additive else mask
    result, pullback = train.vjp(lambda *qkv: nn.attention(*qkv, mask=mask, scale=0.7), *arrays)
    given = [torch.from_numpy(x).requires_grad_() for x in arrays]
    expected = functional.scaled_dot_product_attention(*given, torch.from_numpy(mask), scale=0.7)
    gradients = torch.autograd.grad(expected.sum(), given)
    assert_close((result, pullback(lm.ones_like(result))), (expected, gradients))


@pytest.mark.parametrize("momentum", [0.1, None])
def test_batch_norm_keeps_statistics_as_pytorch_does(momentum):
    layer = nn.Sequential(lm.tanh, nn.BatchNorm(3, momentum=momentum))
    module = torch.nn.Sequential(torch.nn.Tanh(), torch.nn.BatchNorm1d(3, momentum=momentum))
    x, params, statistics = sample((4, 3, 2)), shuffled(module), layer.init_statistics()
    for batch in (x, x + 1):
        y, statistics = layer.train(params, batch, statistics=statistics)
        assert_close(y, module(torch.from_numpy(batch)))
    assert_close(statistics, dict(module.named_buffers()))
    assert_close(layer(params, x, statistics=statistics), module.eval()(torch.from_numpy(x)))


def test_keys_and_statistics_pass_through_vmap():
    model = nn.Sequential(nn.Linear(3, 4), nn.Residual(nn.BatchNorm(4), nn.Dropout(0.5)))
    keys, x = lm.random.split(KEY, 2), sample((5, 3))

    def run(key):
        return model.train(model.init(key), x, key=key, statistics=model.init_statistics())

    assert_close(train.map_tree(lambda y: y[1], lm.vmap(run)(keys)), run(keys[1]))


def test_dropout_keeps_the_mean_and_each_layer_draws_its_own_mask():
    model, x = nn.Sequential(nn.Dropout(0.5), nn.Dropout(0.2)), np.ones(10_000, np.float32)
    y = np.asarray(model.train({}, x, key=KEY)[0])
    assert set(y) == {0, 2.5}
    assert (y > 0).mean() == pytest.approx(0.4, abs=0.02)
    assert_close(model({}, x), x)
    assert_close(train.value_and_grad(lambda x: nn.dropout(KEY, x, 1).sum())(x), (x[0] * 0, x * 0))


@pytest.mark.parametrize(
    "layer", [nn.MultiheadAttention(4, 2, dropout=1), nn.GRU(4, 4, 2, dropout=1)]
)
def test_layers_drop_out_only_while_training(layer):
    params, inputs = layer.init(KEY), (sample((3, 4)), sample((3, 4), seed=1))

    def sees_its_input(run):
        first, second = (next(iter(train.named_leaves(run(x)).values())) for x in inputs)
        return not np.array_equal(first, second)

    assert sees_its_input(lambda x: layer(params, x))
    assert not sees_its_input(lambda x: layer.train(params, x, key=KEY))


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: nn.Linear(0, 3), "in_features must be a positive integer"),
        (lambda: nn.Linear(2, 3)({}, sample(2)), "needs 'weight'"),
        (lambda: nn.Conv2d(3, 4, 3, groups=2), "into 2 groups"),
        (lambda: nn.Conv2d(3, 4, (3,)), "not for 2 axes"),
        (lambda: nn.MultiheadAttention(6, 4), "into 4 heads"),
        (lambda: nn.Dropout(1.5), "from 0 to 1"),
        (lambda: nn.Dropout().train({}, sample(2)), "needs key="),
        (lambda: nn.BatchNorm(2)({}, sample((3, 2))), "pass statistics="),
        (lambda: nn.BatchNorm(2).train({}, sample((1, 2))), "several values"),
        (lambda: nn.LayerNorm(3, affine=False)({}, sample(2)), r"ends in \(3,\)"),
        (lambda: nn.GRU(2, 3)({}, sample((4, 2)), sample(3)), "needs a state"),
        (lambda: nn.Sequential(nn.Dropout), "not a layer or a function"),
        (lambda: nn.attention(*[sample((2, 2))] * 3, mask=np.ones(2, int)), "not int64"),
    ],
)
def test_mistakes_are_named(mistake, words):
    with pytest.raises(lm.LumoraError, match=words):
        mistake()


def test_attention_averages_integer_values_as_floats():
    queries, values = sample((3, 4)), np.arange(6).reshape(3, 2)
    given = (torch.tensor(x, dtype=torch.float32) for x in (queries, queries, values))
    expected = functional.scaled_dot_product_attention(*given)
    np.testing.assert_allclose(nn.attention(queries, queries, values), expected, rtol=1e-5)


def test_suppression_takes_float16_boxes_whose_areas_exceed_its_range():
    boxes = np.float16([[0, 0, 300, 300], [0, 0, 300, 310]])  # They overlap by 300 / 310.
    assert nn.non_max_suppression(boxes, np.float16([2, 1]), 0.5)[0].tolist() == [0]
